"""The query's gradient. It runs first, and leaves each query's statistics for the other backward kernels."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, ProgramMap, Rows
from unattn.kernels.triton.dropout import load_seed
from unattn.kernels.triton.lists import find_list, load_entry, read_entry, steps_of
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    held_value_columns,
    key_columns,
    load_rows,
    paired_products,
    scale_rows,
    store_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.scores import INF, differentiate, pack_statistics
from unattn.kernels.triton.sequences import (
    Queries,
    Sequence,
    find_tile,
    is_edge,
    is_given,
    keys_in_reach,
    load_keys,
    load_per_head,
    open_sequence,
    positions_to_load,
    query_pointers,
    query_tile,
    statistic_index,
)


@triton.jit
def differentiate_query(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_query: Rows,
    grad_sinks: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`grad_lse` and `grad_sinks`, which gets each query's share, may be null."""
    number, head_kv, tile = find_tile(call, call.q, programs, call.group, T.queries, LAST_FIRST=True)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.queries >= sequence.q.room * call.group:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    queries = query_tile(call, sequence, tile, T.queries)
    head, token = queries.head[:, None], queries.token[:, None]
    q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
    do = load_rows(query_pointers(grad_out, sequence, queries), queries.live, held_value_columns(V), dtype)
    row_statistics = record_statistics(statistics, grad_sinks, do, out, lse, grad_lse, call, sequence, queries, V)

    own = find_list(call, call.q, lists, number, head_kv, tile, call.group, T.queries, V)
    steps = steps_of(keys_in_reach(call, lists, sequence, tile, 1, V, T), lists, own, 1, V)
    seed = load_seed(call, V)
    dq = zero_rows(T.queries, key_columns(V))
    entry = load_entry(lists, own, steps.start, V)
    for step in range(steps.start, steps.end):
        visited, is_partial = read_entry(entry, step, V)
        entry = load_entry(lists, own, step + 1, V)
        position = visited * T.keys + tl.arange(0, T.keys)[None, :]
        loaded = positions_to_load(sequence.kv, visited * T.keys, T.keys)
        k = load_keys(key, call, sequence, loaded, dtype, key_columns(V, lazily=True))
        v = load_keys(value, call, sequence, loaded, dtype, value_columns(V, lazily=True))
        _weights, grad_scores, slope = differentiate(
            all_products(q, k, V.splits_float32), all_products(do, v, V.splits_float32), row_statistics[:, None],
            call, sequence, seed, head, token, position, is_partial | is_edge(steps, step), V,
        )  # fmt: skip
        dq = add_weighted(dq, grad_scores * slope, k, V.splits_float32)

    pointers = query_pointers(grad_query, sequence, queries)
    store_rows(pointers, scale_rows(dq, sequence.scale), queries.owned, queries.live, key_columns(V))


@triton.jit
def record_statistics(
    statistics: tl.tensor,
    grad_sinks: tl.tensor,
    do: tl.tuple,
    out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    call: Call,
    sequence: Sequence,
    queries: Queries,
    V: tl.constexpr,
) -> tl.tensor:
    """Stores and returns the queries' statistics, and stores their shares of the sinks' gradient."""
    o = load_rows(query_pointers(out, sequence, queries), queries.live, value_columns(V), out.data.dtype.element_ty)
    index = statistic_index(call, sequence.q.batch, sequence.q.start + queries.token, queries.head)
    row_lse = tl.load(lse + index, queries.live, -INF)
    delta = paired_products(do, o) - tl.load(grad_lse + index, queries.live & is_given(grad_lse), 0.0)
    row_statistics = pack_statistics(row_lse, tl.where(row_lse == -INF, 0.0, delta), V)
    tl.store(statistics + index, row_statistics, queries.live)
    if is_given(grad_sinks):
        sink = load_per_head(call.sinks, sequence.number, queries.head, -INF)
        tl.store(grad_sinks + index, tl.where(row_lse == -INF, 0.0, -tl.exp(sink - row_lse) * delta), queries.owned)
    return row_statistics
