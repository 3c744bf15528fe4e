"""The gradients of key and value. One program sums over a KV head's queries in order, so they repeat bit for bit."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Rows, Schedule
from unattn.kernels.triton.dropout import load_seed
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    row_pointers,
    scale_rows,
    store_rows,
    zero_rows,
)
from unattn.kernels.triton.scores import differentiate
from unattn.kernels.triton.sequences import (
    Sequence,
    count_tiles,
    find_tile,
    load_keys,
    load_queries,
    nth_tile,
    open_sequence,
    queries_in_reach,
    statistic_index,
)

# Registers hold both gradients up to this many columns in all. Beyond it, a program sums one and then the other.
WIDEST_IN_ONE_SWEEP = tl.constexpr(320)


@triton.jit
def differentiate_keys(
    call: Call,
    schedule: Schedule,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    grad_key: Rows,
    grad_value: Rows,
    split_grad_key: Rows,
    split_grad_value: Rows,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The `split_*` have the splits stacked along their batch axis."""
    number, head_kv, tile = find_tile(call, call.kv, schedule, 1, T.keys, LAST_FIRST=False)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.keys >= sequence.kv.room:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    position = tile * T.keys + tl.arange(0, T.keys)
    reach = queries_in_reach(call, sequence, tile, schedule.splits, V, T)
    seed = load_seed(call, V)

    SWEEPS: tl.constexpr = 1 if V.dim + V.dim_v <= WIDEST_IN_ONE_SWEEP else 2
    for SWEEP in tl.static_range(SWEEPS):
        # Loaded for each sweep, so that the store between the sweeps can reuse their shared memory.
        k = load_keys(key, call, sequence, tile * T.keys, dtype, V.dim, T.keys, 0, EDGE=True)
        v = load_keys(value, call, sequence, tile * T.keys, dtype, V.dim_v, T.keys, 0, EDGE=True)
        dk = zero_rows(T.keys, V.dim)
        dv = zero_rows(T.keys, V.dim_v)
        for EDGE in tl.static_range(2):
            # One loop over heads and tiles keeps the pipeline full from each head to the next.
            steps = call.group * count_tiles(reach, EDGE)
            tiles = tl.maximum(count_tiles(reach, EDGE), 1)  # the pipeline divides by it even if there is no step
            for step in range(steps):
                head = head_kv * call.group + step // tiles
                first = nth_tile(reach, step % tiles, EDGE) * T.queries
                token = first + tl.arange(0, T.queries)
                # A query past the end is all zeros, so it adds nothing.
                live = token < sequence.q.length if EDGE else None
                q = load_queries(query, sequence, first, head, live, V.dim, T.queries)
                do = load_queries(grad_out, sequence, first, head, live, V.dim_v, T.queries)
                index = statistic_index(call, sequence.q.batch, sequence.q.start + first, head)
                query_statistics = tl.load(statistics + index + tl.arange(0, T.queries), live, 0 if EDGE else None)

                weights, grad_scores, cap_slope = differentiate(
                    all_products(k, q), all_products(v, do), query_statistics[None, :],
                    call, sequence, seed, head, token[None, :], position[:, None], V, EDGE,
                )  # fmt: skip
                if SWEEP == 0:
                    dv = add_weighted(dv, weights, do)
                if SWEEP == SWEEPS - 1:
                    dk = add_weighted(dk, grad_scores * cap_slope, q)

        if SWEEP == 0:
            dv = scale_rows(dv, call.keep_scale)
            _store_gradient(grad_value, split_grad_value, dv, call, schedule, sequence, position, V.dim_v)
        if SWEEP == SWEEPS - 1:
            dk = scale_rows(dk, sequence.scale)
            _store_gradient(grad_key, split_grad_key, dk, call, schedule, sequence, position, V.dim)


@triton.jit
def _store_gradient(
    whole: Rows,
    split: Rows,
    gradient: tl.tuple,
    call: Call,
    schedule: Schedule,
    sequence: Sequence,
    position: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    kv = sequence.kv
    batch = tl.program_id(1) * (schedule.lanes // call.heads_kv) + kv.batch
    owned, live = position < kv.room, position < kv.length
    if schedule.splits == 1:
        store_rows(row_pointers(whole, batch, kv.start + position, sequence.head_kv), gradient, owned, live, DIM)
    else:
        store_rows(row_pointers(split, batch, kv.start + position, sequence.head_kv), gradient, owned, live, DIM)
