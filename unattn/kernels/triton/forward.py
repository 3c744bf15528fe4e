"""The forward pass: an online softmax over key tiles, and the merge of its splits."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, ProgramMap, Rows
from unattn.kernels.triton.dropout import is_kept, load_seed
from unattn.kernels.triton.lists import find_list, load_entry, read_entry, steps_of
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    key_columns,
    load_rows,
    row_pointers,
    scale_rows,
    store_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.scores import (
    INF,
    LOG2_E,
    advance_softmax,
    finite_or_zero,
    is_visible,
    prefetch_mask,
    score,
    score_unit,
    true_weight,
)
from unattn.kernels.triton.sequences import (
    Queries,
    Sequence,
    clamp,
    find_tile,
    held_band,
    held_positions,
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

MAX_SPLITS = tl.constexpr(64)
MERGED_COLUMNS = tl.constexpr(128)


@triton.jit
def attend(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    lse: tl.tensor,
    max_logits: tl.tensor,
    split_out: Rows,
    split_states: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """`max_logits` and the `split_*` stack the splits along their batch axis. `lse` and `max_logits` may be null."""
    number, head_kv, tile = find_tile(call, call.q, programs, call.group, T.queries, LAST_FIRST=True)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.queries >= sequence.q.room * call.group:
        return
    dtype: tl.constexpr = out.data.dtype.element_ty
    value_dtype: tl.constexpr = tl.float16 if V.fp8 and dtype == tl.bfloat16 else dtype  # the cheapest to widen to
    queries = query_tile(call, sequence, tile, T.queries)
    head, token = queries.head[:, None], queries.token[:, None]
    q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
    own = find_list(call, call.q, lists, number, head_kv, tile, call.group, T.queries, V)
    steps = steps_of(keys_in_reach(call, lists, sequence, tile, programs.splits, V, T), lists, own, programs.splits, V)
    if V.page_size:
        seen = held_band(call, sequence, held_positions(call, sequence, tile, False, T), False)
    seed = load_seed(call, V)
    lazily: tl.constexpr = T.stages == 1  # lazy loads cannot be pipelined
    to_base_2 = tl.full((), LOG2_E, tl.float32) * score_unit(sequence, V)

    peak = tl.full((T.queries,), -INF, tl.float32)
    total = tl.full((T.queries,), 0.0, tl.float32)
    sums = zero_rows(T.queries, value_columns(V))
    entry = load_entry(lists, own, steps.start, V)
    for step in range(steps.start, steps.end):
        visited, is_partial = read_entry(entry, step, V)
        entry = load_entry(lists, own, step + 1, V)
        position = visited * T.keys + tl.arange(0, T.keys)[None, :]
        if V.page_size:  # a page outside the band may hold NaN, like padding
            loaded = clamp(visited * T.keys + tl.arange(0, T.keys), seen.start, seen.end - 1)
        else:
            loaded = positions_to_load(sequence.kv, visited * T.keys, T.keys)
        k = load_keys(key, call, sequence, loaded, dtype, key_columns(V, lazily), V.page_size)
        prefetched = prefetch_mask(call, sequence, head, token, position, is_partial, V)
        scores = score(all_products(q, k, V.splits_float32), call, sequence, head, token, position, is_partial, V)[0]
        if is_partial | is_edge(steps, step):
            scores = tl.where(is_visible(call, sequence, head, token, position, prefetched, V), scores, -INF)
        weights, decay, peak, total = advance_softmax(scores, peak, total, to_base_2, value_dtype, V.batch_invariant)
        if V.dropout:
            weights = tl.where(is_kept(call, sequence, seed, head, token, position), weights, 0.0)
        v = load_keys(value, call, sequence, loaded, value_dtype, value_columns(V, lazily), V.page_size)
        sums = add_weighted(scale_rows(sums, decay[:, None]), weights, v, V.splits_float32)

    results = out, lse, max_logits, split_out, split_states
    store_results(results, sums, peak, total, to_base_2, value_dtype, call, programs, sequence, queries, V)


@triton.jit
def store_results(
    results: tl.tuple,
    sums: tl.tuple,
    peak: tl.tensor,
    total: tl.tensor,
    to_base_2: tl.tensor,
    value_dtype: tl.constexpr,
    call: Call,
    programs: ProgramMap,
    sequence: Sequence,
    queries: Queries,
    V: tl.constexpr,
) -> None:
    """Ends an online softmax."""
    out, lse, max_logits, split_out, split_states = results
    batch = tl.program_id(1) * (programs.lanes // call.heads_kv) + sequence.q.batch
    index = statistic_index(call, batch, sequence.q.start + queries.token, queries.head)
    correction = true_weight(peak, to_base_2, value_dtype)
    peak = tl.where(queries.live, peak * score_unit(sequence, V), -INF)
    if is_given(max_logits):
        tl.store(max_logits + index, peak, queries.owned)

    # A sink is one more key, whose value is zero. It belongs to the first split.
    sink = load_per_head(call.sinks, sequence.number, queries.head, -INF)
    sink = tl.where(queries.live & (tl.program_id(1) == 0), sink, -INF)
    new_peak = tl.maximum(peak, sink)
    decay = tl.exp(peak - finite_or_zero(new_peak)) * correction
    total = tl.where(queries.live, total * decay + tl.exp(sink - finite_or_zero(new_peak)), 0.0)
    factor = decay * call.keep_scale
    if V.fp8:
        factor *= load_per_head(call.v_descale, sequence.number, sequence.head_kv, 1.0)

    if programs.splits == 1:
        total = tl.where(total == 0, 1.0, total)
        tl.store(lse + index, new_peak + tl.log(total), queries.owned & is_given(lse))
        pointers = query_pointers(out, sequence, queries)
        store_rows(pointers, scale_rows(sums, (factor / total)[:, None]), queries.owned, queries.live, value_columns(V))
    else:
        # The peak and the total stay apart, since a huge peak would round the total away.
        tl.store(split_states + 2 * index, new_peak, queries.owned)
        tl.store(split_states + 2 * index + 1, total, queries.owned)
        split_pointers = row_pointers(split_out, batch, sequence.q.start + queries.token, queries.head)
        store_rows(split_pointers, scale_rows(sums, factor[:, None]), queries.owned, queries.live, value_columns(V))


@triton.jit
def merge_splits(
    out: Rows,
    lse: tl.tensor,
    split_out: Rows,
    split_states: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One program for each query and each MERGED_COLUMNS of its output."""
    index = tl.program_id(0)
    row, head, token = index // (heads * tokens), index // tokens % heads, index % tokens
    split = tl.arange(0, MAX_SPLITS)
    exists = split < splits
    split_index = split * batch * heads * tokens + index
    peaks = tl.load(split_states + 2 * split_index, exists, -INF)
    peak = tl.max(peaks)
    decay = tl.exp(peaks - finite_or_zero(peak))
    total = tl.sum(tl.load(split_states + 2 * split_index + 1, exists, 0.0) * decay)
    total = tl.where(total == 0, 1.0, total)
    tl.store(lse + index, peak + tl.log(total), (tl.program_id(1) == 0) & is_given(lse))

    column = tl.program_id(1) * MERGED_COLUMNS + tl.arange(0, MERGED_COLUMNS)
    pointers = row_pointers(split_out, split * batch + row, token, head)
    sums = tl.load(pointers[:, None] + column[None, :], exists[:, None] & (column < DIM)[None, :], 0.0)
    tl.store(row_pointers(out, row, token, head) + column, tl.sum(sums * decay[:, None], 0) / total, column < DIM)
