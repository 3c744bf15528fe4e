"""Both passes. The grid is KV heads by programs that deal the sequences out among themselves."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Rows
from unattn.kernels.triton.dropout import is_kept, load_seed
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
    differentiate,
    is_visible,
    load_mask,
    pack_statistics,
    score,
    score_unit,
    true_weight,
)
from unattn.kernels.triton.sequences import (
    Queries,
    Sequence,
    Span,
    is_given,
    query_pointers,
    query_tile,
    statistic_index,
)


@triton.jit
def attend_short(
    call: Call, query: Rows, key: Rows, value: Rows, out: Rows, lse: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> None:
    """`lse` may be null."""
    dtype: tl.constexpr = query.data.dtype.element_ty
    first = _open_sequence(call, tl.program_id(1))
    queries, position = query_tile(call, first, 0, T.queries), tl.arange(0, T.keys)
    head, token, has_key = queries.head[:, None], queries.token[:, None], position < call.kv.tokens
    shared_mask = _load_mask(call, first, queries, position, V) if V.holds_mask else 1
    seed = load_seed(call, V)
    to_base_2 = tl.full((), LOG2_E, tl.float32) * score_unit(first, V)
    no_peak, no_total = tl.full((T.queries,), -INF, tl.float32), tl.full((T.queries,), 0.0, tl.float32)

    for number in tl.range(first.number, call.sequences, tl.num_programs(1), num_stages=T.stages):
        sequence = _open_sequence(call, number)
        q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
        k = load_rows(_key_pointers(key, sequence, position), has_key, key_columns(V), dtype)
        v = load_rows(_key_pointers(value, sequence, position), has_key, value_columns(V), dtype)
        mask = shared_mask if V.holds_mask else _load_mask(call, sequence, queries, position, V)
        scores = score(
            all_products(q, k, V.splits_float32), call, sequence, head, token, position[None, :], True, V, mask
        )[0]
        scores = tl.where(is_visible(call, sequence, head, token, position[None, :], mask, V), scores, -INF)
        weights, _decay, peak, total = advance_softmax(scores, no_peak, no_total, to_base_2, dtype)
        if V.dropout:
            weights = tl.where(is_kept(call, sequence, seed, head, token, position[None, :]), weights, 0.0)
        sums = add_weighted(zero_rows(T.queries, value_columns(V)), weights, v, V.splits_float32)

        total = tl.where(total == 0, 1.0, total)
        row_lse = peak * score_unit(sequence, V) + tl.log(total * true_weight(peak, to_base_2, dtype))
        index = statistic_index(call, sequence.number, queries.token, queries.head)
        tl.store(lse + index, row_lse, queries.live & is_given(lse))
        o = scale_rows(sums, (call.keep_scale / total)[:, None])
        store_rows(query_pointers(out, sequence, queries), o, queries.live, None, value_columns(V))


@triton.jit
def differentiate_short(
    call: Call,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_query: Rows,
    grad_key: Rows,
    grad_value: Rows,
    grad_mask: tl.tensor,
    grad_mask_sums: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The mask's gradient is [sequences, heads, queries, keys]. Its sums have programs for the first axis."""
    dtype: tl.constexpr = query.data.dtype.element_ty
    first = _open_sequence(call, tl.program_id(1))
    queries, position = query_tile(call, first, 0, T.queries), tl.arange(0, T.keys)
    head, token, has_key = queries.head[:, None], queries.token[:, None], position < call.kv.tokens
    shared_mask = _load_mask(call, first, queries, position, V) if V.holds_mask else 1
    seed = load_seed(call, V)

    sums = tl.full((T.queries, T.keys), 0.0, tl.float32)
    for number in tl.range(first.number, call.sequences, tl.num_programs(1), num_stages=T.stages):
        sequence = _open_sequence(call, number)
        q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
        k = load_rows(_key_pointers(key, sequence, position), has_key, key_columns(V), dtype)
        v = load_rows(_key_pointers(value, sequence, position), has_key, value_columns(V), dtype)
        do = load_rows(query_pointers(grad_out, sequence, queries), queries.live, value_columns(V), dtype)
        o = load_rows(query_pointers(out, sequence, queries), queries.live, value_columns(V), dtype)
        mask = shared_mask if V.holds_mask else _load_mask(call, sequence, queries, position, V)
        index = statistic_index(call, sequence.number, queries.token, queries.head)
        row_lse = tl.load(lse + index, queries.live, -INF)
        delta = paired_products(do, o) - tl.load(grad_lse + index, queries.live & is_given(grad_lse), 0.0)
        statistics = pack_statistics(row_lse, tl.where(row_lse == -INF, 0.0, delta), V)
        weights, grad_scores, slope = differentiate(
            all_products(q, k, V.splits_float32), all_products(do, v, V.splits_float32), statistics[:, None],
            call, sequence, seed, head, token, position[None, :], True, V, mask=mask,
        )  # fmt: skip
        if V.mask_grad and V.holds_mask:
            sums += grad_scores
        elif V.mask_grad:
            _store_scores(grad_mask, grad_scores, call, sequence.number, queries, position)

        grad_products = (grad_scores * slope).to(dtype)
        dq = add_weighted(zero_rows(T.queries, key_columns(V)), grad_products, k, V.splits_float32)
        dk = add_weighted(zero_rows(T.keys, key_columns(V)), tl.trans(grad_products), q, V.splits_float32)
        dv = add_weighted(zero_rows(T.keys, value_columns(V)), tl.trans(weights.to(dtype)), do, V.splits_float32)
        dq, dk, dv = scale_rows(dq, call.scale), scale_rows(dk, call.scale), scale_rows(dv, call.keep_scale)
        store_rows(query_pointers(grad_query, sequence, queries), dq, queries.live, None, key_columns(V))
        store_rows(_key_pointers(grad_key, sequence, position), dk, has_key, None, key_columns(V))
        store_rows(_key_pointers(grad_value, sequence, position), dv, has_key, None, value_columns(V))

    if V.mask_grad and V.holds_mask:
        _store_scores(grad_mask_sums, sums, call, first.number, queries, position)


@triton.jit
def _open_sequence(call: Call, number: tl.tensor) -> Sequence:
    """Both sides are dense, so it reads nothing, and the loop's loads can be issued early."""
    q, kv, start = call.q.tokens, call.kv.tokens, tl.zeros((), tl.int32)
    number = tl.cast(number, tl.int32)  # the interpreter's loops count in Python
    spans = Span(number, start, q, q), Span(number, start, kv, kv)
    return Sequence(number, tl.program_id(0), spans[0], spans[1], (kv - q) * call.bottom_right, call.scale)


@triton.jit
def _key_pointers(rows: Rows, sequence: Sequence, position: tl.tensor) -> tl.tensor:
    return row_pointers(rows, sequence.number, position, sequence.head_kv)


@triton.jit
def _load_mask(call: Call, sequence: Sequence, queries: Queries, position: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.mask == "none":
        return 1
    else:
        return load_mask(call, sequence, queries.head[:, None], queries.token[:, None], position[None, :], None, V)


@triton.jit
def _store_scores(
    scores: tl.tensor, tile: tl.tensor, call: Call, number: tl.tensor, queries: Queries, position: tl.tensor
) -> None:
    rows = scores + statistic_index(call, number, queries.token, queries.head) * call.kv.tokens
    tl.store(rows[:, None] + position[None, :], tile, queries.live[:, None] & (position < call.kv.tokens)[None, :])
