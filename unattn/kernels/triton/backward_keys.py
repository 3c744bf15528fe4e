"""The gradients of key and value. One program sums over a KV head's queries in order, so they repeat bit for bit.

Its tiles have one head each, so it also adds to the gradients of captured tensors.
"""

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
    row_pointers,
    scale_rows,
    store_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.scores import differentiate
from unattn.kernels.triton.sequences import (
    Sequence,
    find_tile,
    is_edge,
    load_keys,
    load_queries,
    open_sequence,
    positions_to_load,
    queries_in_reach,
    statistic_index,
)

# Registers hold both gradients up to this many columns in all. Beyond it, a program sums one and then the other.
WIDEST_IN_ONE_SWEEP = tl.constexpr(320)
_TENSOR_CORE_ROWS = tl.constexpr(64)


@triton.jit
def differentiate_keys(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    grad_key: Rows,
    grad_value: Rows,
    split_grad_key: Rows,
    split_grad_value: Rows,
    grad_captures: tl.tuple,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The `split_*` have the splits stacked along their batch axis."""
    number, head_kv, tile = find_tile(call, call.kv, programs, 1, T.keys, LAST_FIRST=False)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.keys >= sequence.kv.room:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    position = tile * T.keys + tl.arange(0, T.keys)
    own = find_list(call, call.kv, lists, number, head_kv, tile, 1, T.keys, V)
    steps = steps_of(queries_in_reach(call, sequence, tile, programs.splits, V, T), lists, own, programs.splits, V)
    seed = load_seed(call, V)

    SWEEPS: tl.constexpr = 1 if V.dim + V.dim_v <= WIDEST_IN_ONE_SWEEP else 2
    for SWEEP in tl.static_range(SWEEPS):
        live = position < sequence.kv.length
        # Loaded for each sweep, so that the store between the sweeps can reuse their shared memory.
        k = load_keys(key, call, sequence, position, dtype, key_columns(V), wanted=live)
        v = load_keys(value, call, sequence, position, dtype, held_value_columns(V), wanted=live)
        dk = zero_rows(T.keys, key_columns(V))
        dv = zero_rows(T.keys, value_columns(V))
        # One loop over heads and tiles keeps the pipeline full from each head to the next.
        head, step = head_kv * call.group, steps.start
        entry = load_entry(lists, own, step, V)
        for _turn in range(call.group * (steps.end - steps.start)):
            visited, is_partial = read_entry(entry, step, V)
            token = visited * T.queries + tl.arange(0, T.queries)
            loaded = positions_to_load(sequence.q, visited * T.queries, T.queries)
            q = load_queries(query, sequence, loaded, head, key_columns(V, lazily=True))
            do = load_queries(grad_out, sequence, loaded, head, value_columns(V, lazily=True))
            # Clamping these addresses would take more instructions than the rest of the loads.
            index = statistic_index(call, sequence.q.batch, sequence.q.start + visited * T.queries, head)
            query_statistics = tl.load(statistics + index + tl.arange(0, T.queries))
            is_tested = is_partial | is_edge(steps, step)
            if V.mask == "aligned" and T.queries >= _TENSOR_CORE_ROWS:  # a mask is prefetched only as it lies in memory
                weights, grad_scores, slope = differentiate(
                    all_products(q, k, V.splits_float32), all_products(do, v, V.splits_float32),
                    query_statistics[:, None], call, sequence, seed, head, token[:, None], position[None, :],
                    is_tested, V, grad_captures if V.capture_grad and SWEEP == SWEEPS - 1 else None,
                )  # fmt: skip
                weights, grad_products = tl.trans(weights.to(dtype)), tl.trans((grad_scores * slope).to(dtype))
            else:
                weights, grad_scores, slope = differentiate(
                    all_products(k, q, V.splits_float32), all_products(v, do, V.splits_float32),
                    query_statistics[None, :], call, sequence, seed, head, token[None, :], position[:, None],
                    is_tested, V, grad_captures if V.capture_grad and SWEEP == SWEEPS - 1 else None,
                )  # fmt: skip
                grad_products = grad_scores * slope
            if SWEEP == 0:
                dv = add_weighted(dv, weights, do, V.splits_float32)
            if SWEEP == SWEEPS - 1:
                dk = add_weighted(dk, grad_products, q, V.splits_float32)
            is_last = step + 1 == steps.end
            head, step = head + is_last.to(tl.int32), tl.where(is_last, steps.start, step + 1)
            entry = load_entry(lists, own, step, V)

        if SWEEP == 0:
            dv = scale_rows(dv, call.keep_scale)
            store_gradient(grad_value, split_grad_value, dv, call, programs, sequence, position, value_columns(V))
        if SWEEP == SWEEPS - 1:
            dk = scale_rows(dk, sequence.scale)
            store_gradient(grad_key, split_grad_key, dk, call, programs, sequence, position, key_columns(V))


@triton.jit
def store_gradient(
    whole: Rows,
    split: Rows,
    gradient: tl.tuple,
    call: Call,
    programs: ProgramMap,
    sequence: Sequence,
    position: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    kv = sequence.kv
    batch = tl.program_id(1) * (programs.lanes // call.heads_kv) + kv.batch
    owned, live = position < kv.room, position < kv.length
    if programs.splits == 1:
        store_rows(row_pointers(whole, batch, kv.start + position, sequence.head_kv), gradient, owned, live, COLUMNS)
    else:
        store_rows(row_pointers(split, batch, kv.start + position, sequence.head_kv), gradient, owned, live, COLUMNS)
