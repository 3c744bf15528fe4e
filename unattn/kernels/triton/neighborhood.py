"""The kernels of neighborhood attention. Each program holds one box of the grid and visits the boxes in its reach."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Grid, Rows
from unattn.kernels.triton.backward_keys import WIDEST_IN_ONE_SWEEP
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    key_columns,
    load_rows,
    paired_products,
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
    pack_statistics,
    redo_softmax,
    true_weight,
    unpack_statistics,
)
from unattn.kernels.triton.sequences import is_given
from unattn.kernels.triton.windows import (
    Box,
    Visit,
    count_tokens,
    first_visit,
    hide_outside_windows,
    next_visit,
    open_box,
    visited_tokens,
)


@triton.jit
def attend_nearby(
    grid: Grid, query: Rows, key: Rows, value: Rows, out: Rows, lse: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    box = open_box(grid, T.queries, T.keys, HOLDS_KEYS=False)
    if box.steps == 0:
        return
    batch, head, head_kv = _heads_of_queries(grid, box, T.queries)
    q = _load(query, batch, box.token, head, box.live, key_columns(V))
    unit = grid.scale if V.defers_scale else 1.0
    to_base_2 = tl.full((), LOG2_E, tl.float32) * unit

    peak = tl.full((T.queries,), -INF, tl.float32)
    total = tl.full((T.queries,), 0.0, tl.float32)
    sums = zero_rows(T.queries, value_columns(V))
    visit = first_visit(box)
    for _step in range(box.steps):
        token = visited_tokens(grid, box, visit)
        k = _load(key, batch, token, head_kv, None, key_columns(V))
        scores = _score(all_products(q, k), grid, box, visit, V)
        weights, decay, peak, total = advance_softmax(scores, peak, total, to_base_2, query.data.dtype.element_ty)
        v = _load(value, batch, token, head_kv, None, value_columns(V))
        sums = add_weighted(scale_rows(sums, decay[:, None]), weights, v)
        visit = next_visit(box, visit)

    total = tl.where(total == 0, 1.0, total)
    row_lse = peak * unit + tl.log(total * true_weight(peak, to_base_2, query.data.dtype.element_ty))
    tl.store(lse + _statistic_index(grid, batch, box.token, head), row_lse, box.live)
    _store(out, batch, box, head, scale_rows(sums, (1 / total)[:, None]), value_columns(V))


@triton.jit
def differentiate_query_nearby(
    grid: Grid,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_query: Rows,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Runs first, and leaves each query's `statistics`. `grad_lse` may be null."""
    box = open_box(grid, T.queries, T.keys, HOLDS_KEYS=False)
    if box.steps == 0:
        return
    batch, head, head_kv = _heads_of_queries(grid, box, T.queries)
    q = _load(query, batch, box.token, head, box.live, key_columns(V))
    do = _load(grad_out, batch, box.token, head, box.live, value_columns(V))
    o = _load(out, batch, box.token, head, box.live, value_columns(V))

    index = _statistic_index(grid, batch, box.token, head)
    delta = paired_products(do, o) - tl.load(grad_lse + index, box.live & is_given(grad_lse), 0.0)
    row_statistics = pack_statistics(tl.load(lse + index, box.live, 0.0), delta, V)
    tl.store(statistics + index, row_statistics, box.live)

    dq = zero_rows(T.queries, key_columns(V))
    visit = first_visit(box)
    for _step in range(box.steps):
        token = visited_tokens(grid, box, visit)
        k = _load(key, batch, token, head_kv, None, key_columns(V))
        v = _load(value, batch, token, head_kv, None, value_columns(V))
        _weights, grad_scores = _differentiate(
            all_products(q, k), all_products(do, v), row_statistics[:, None], grid, box, visit, V
        )
        dq = add_weighted(dq, grad_scores, k)
        visit = next_visit(box, visit)
    _store(grad_query, batch, box, head, scale_rows(dq, grid.scale), key_columns(V))


@triton.jit
def differentiate_keys_nearby(
    grid: Grid,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    grad_key: Rows,
    grad_value: Rows,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """One program sums over a KV head's queries in order, so the gradients repeat bit for bit."""
    box = open_box(grid, T.keys, T.queries, HOLDS_KEYS=True)
    if box.steps == 0:
        return
    heads_kv = grid.heads // grid.group
    batch, head_kv = box.lane // heads_kv, box.lane % heads_kv

    SWEEPS: tl.constexpr = 1 if V.dim + V.dim_v <= WIDEST_IN_ONE_SWEEP else 2
    for SWEEP in tl.static_range(SWEEPS):
        k = _load(key, batch, box.token, head_kv, box.live, key_columns(V))
        v = _load(value, batch, box.token, head_kv, box.live, value_columns(V))
        dk = zero_rows(T.keys, key_columns(V))
        dv = zero_rows(T.keys, value_columns(V))
        visit = first_visit(box)
        for _step in range(grid.group * box.steps):
            token, head = visited_tokens(grid, box, visit), head_kv * grid.group + visit.lap
            q = _load(query, batch, token, head, None, key_columns(V))
            do = _load(grad_out, batch, token, head, None, value_columns(V))
            query_statistics = tl.load(statistics + _statistic_index(grid, batch, token, head))
            weights, grad_scores = _differentiate(
                all_products(k, q), all_products(v, do), query_statistics[None, :], grid, box, visit, V
            )
            if SWEEP == 0:
                dv = add_weighted(dv, weights, do)
            if SWEEP == SWEEPS - 1:
                dk = add_weighted(dk, grad_scores, q)
            visit = next_visit(box, visit)

        if SWEEP == 0:
            _store(grad_value, batch, box, head_kv, dv, value_columns(V))
        if SWEEP == SWEEPS - 1:
            _store(grad_key, batch, box, head_kv, scale_rows(dk, grid.scale), key_columns(V))


@triton.jit
def _score(products: tl.tensor, grid: Grid, box: Box, visit: Visit, V: tl.constexpr) -> tl.tensor:
    return hide_outside_windows(products if V.defers_scale else products * grid.scale, box, visit)


@triton.jit
def _differentiate(
    products: tl.tensor,
    grad_weights: tl.tensor,
    statistics: tl.tensor,
    grid: Grid,
    box: Box,
    visit: Visit,
    V: tl.constexpr,
) -> tl.tuple:
    """The values' weights and the scores' gradient."""
    normaliser, delta = unpack_statistics(statistics)
    weights = redo_softmax(_score(products, grid, box, visit, V), normaliser, grid.scale, V)
    return weights, weights * (grad_weights - delta)


@triton.jit
def _heads_of_queries(grid: Grid, box: Box, ROWS: tl.constexpr) -> tl.tuple:
    """The batch row, each row's head, and the KV head that they share."""
    lanes = grid.heads >> grid.head_bits
    first = box.lane % lanes << grid.head_bits
    return box.lane // lanes, first + (tl.arange(0, ROWS) & ((1 << grid.head_bits) - 1)), first // grid.group


@triton.jit
def _statistic_index(grid: Grid, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Into a contiguous [batch, heads, tokens] tensor, such as the LSE."""
    return (batch.to(tl.int64) * grid.heads + head) * count_tokens(grid) + token


@triton.jit
def _load(
    rows: Rows, batch: tl.tensor, token: tl.tensor, head: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    return load_rows(row_pointers(rows, batch, token, head), wanted, COLUMNS, rows.data.dtype.element_ty)


@triton.jit
def _store(rows: Rows, batch: tl.tensor, box: Box, head: tl.tensor, tile: tl.tuple, COLUMNS: tl.constexpr) -> None:
    store_rows(row_pointers(rows, batch, box.token, head), tile, box.live, box.live, COLUMNS)
