"""The backward pass. With P for the probabilities and dS for the gradient of the products, for each query:

    dQ = dS K        dK += dS^T Q        dV += P^T dO

A slot is one token under one KV head. The buffers of P and dS are [slots from `first_slot`, 1, group, entries].
"""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, KeyLists, Lists, ProgramMap, Rows
from unattn.kernels.triton.backward_query import record_statistics
from unattn.kernels.triton.dropout import load_seed
from unattn.kernels.triton.indexed.gather import head_tile, listed_keys, positions_to_score, steps_of_list
from unattn.kernels.triton.rows import load_rows, row_pointers, value_columns
from unattn.kernels.triton.scores import differentiate
from unattn.kernels.triton.sequences import (
    Queries,
    Sequence,
    find_tile,
    open_sequence,
    place_tile,
    query_pointers,
    query_tile,
    statistic_index,
)


@triton.jit
def gather_statistics(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    grad_out: Rows,
    statistics: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_sinks: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    number, head_kv, tile = find_tile(call, call.q, programs, call.group, T.queries, LAST_FIRST=False)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.queries >= sequence.q.room * call.group:
        return
    queries = query_tile(call, sequence, tile, T.queries)
    do = load_rows(
        query_pointers(grad_out, sequence, queries), queries.live, value_columns(V), out.data.dtype.element_ty
    )
    record_statistics(statistics, grad_sinks, do, out, lse, grad_lse, call, sequence, queries, V)


@triton.jit
def differentiate_products(
    call: Call,
    programs: ProgramMap,
    key_lists: KeyLists,
    first_slot: tl.tensor,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    weights: Rows,
    grad_products: Rows,
    grad_mask_sums: tl.tensor,
    mask_strides: tl.tuple,
    grad_captures: tl.tuple,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Writes one tile of P and of dS, and adds to the gradients of the mask, which may be null, and the captures."""
    steps = tl.cdiv(key_lists.padded_size, T.keys)
    slot, sequence, own_token, queries = _open(call, programs, first_slot, tl.program_id(0) // steps, V, T)
    if own_token >= sequence.q.length:
        return
    step = tl.program_id(0) % steps
    loaded, is_used = listed_keys(call, key_lists, sequence, own_token, step, T.keys)
    head, token, position = queries.head[:, None], queries.token[:, None], positions_to_score(sequence, loaded, is_used)
    index = statistic_index(call, sequence.q.batch, sequence.q.start + own_token, queries.head)
    p, grad_scores, slope = differentiate(
        _products(query, key, sequence, queries, loaded, is_used, V.dim, T),
        _products(grad_out, value, sequence, queries, loaded, is_used, V.dim_v, T),
        tl.load(statistics + index)[:, None],
        call, sequence, load_seed(call, V), head, token, position, True, V, grad_captures if V.capture_grad else None,
    )  # fmt: skip
    entry, live = step * T.keys + tl.arange(0, T.keys)[None, :], queries.live[:, None]
    tl.store(_buffer_rows(weights, call, sequence, slot, queries)[:, None] + entry, p, live)
    tl.store(_buffer_rows(grad_products, call, sequence, slot, queries)[:, None] + entry, grad_scores * slope, live)
    if V.additive_mask and grad_mask_sums.to(tl.int64) != 0:
        offset = sequence.number.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
        offset += own_token.to(tl.int64) * mask_strides[2]
        pointers = grad_mask_sums + offset + position.to(tl.int64) * mask_strides[3]
        tl.atomic_add(pointers, grad_scores, live & is_used[None, :], sem="relaxed")


@triton.jit
def sum_query_gradient(
    call: Call,
    programs: ProgramMap,
    key_lists: KeyLists,
    first_slot: tl.tensor,
    key: Rows,
    grad_products: Rows,
    grad_query: Rows,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """One tile of columns of dQ."""
    PARTS: tl.constexpr = (V.dim + T.columns - 1) // T.columns
    slot, sequence, token, queries = _open(call, programs, first_slot, tl.program_id(0) // PARTS, V, T)
    if token >= sequence.q.room:
        return
    column = tl.program_id(0) % PARTS * T.columns + tl.arange(0, T.columns)[None, :]
    rows = _buffer_rows(grad_products, call, sequence, slot, queries)[:, None]
    dq = tl.full((T.queries, T.columns), 0.0, tl.float32)
    for step in range(steps_of_list(key_lists, sequence, token, T.keys)):
        position, is_used = listed_keys(call, key_lists, sequence, token, step, T.keys)
        k = tl.load(_key_rows(key, sequence, position)[:, None] + column, is_used[:, None] & (column < V.dim), 0.0)
        ds = tl.load(rows + step * T.keys + tl.arange(0, T.keys)[None, :], queries.live[:, None], 0.0)
        dq = tl.dot(ds, k, dq, input_precision="ieee")
    pointers = query_pointers(grad_query, sequence, queries)[:, None] + column
    tl.store(pointers, dq * sequence.scale, queries.owned[:, None] & (column < V.dim))


@triton.jit
def scatter_key_gradient(
    call: Call,
    programs: ProgramMap,
    key_lists: KeyLists,
    first_slot: tl.tensor,
    weights: Rows,
    query: Rows,
    sums: Rows,
    dim: tl.tensor,
    factor: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Adds factor * weights^T query to the listed rows of `sums`: dK, or given P and dO, dV.

    The grid's slowest axis is the columns, so that those being added to stay in L2.
    """
    slot, sequence, token, queries = _open(call, programs, first_slot, tl.program_id(0), V, T)
    if token >= sequence.q.length:
        return
    column = tl.program_id(1) * T.columns + tl.arange(0, T.columns)[None, :]
    q = tl.load(query_pointers(query, sequence, queries)[:, None] + column, queries.live[:, None] & (column < dim), 0.0)
    rows = _buffer_rows(weights, call, sequence, slot, queries)[None, :]
    for step in range(tl.cdiv(key_lists.size, T.keys)):
        position, is_used = listed_keys(call, key_lists, sequence, token, step, T.keys)
        transposed = tl.load(rows + step * T.keys + tl.arange(0, T.keys)[:, None], queries.live[None, :], 0.0)
        parts = tl.dot(transposed, q, input_precision="ieee") * factor
        pointers = _key_rows(sums, sequence, position)[:, None] + column
        tl.atomic_add(pointers, parts, is_used[:, None] & (column < dim), sem="relaxed")


@triton.jit
def _open(
    call: Call, programs: ProgramMap, first_slot: tl.tensor, place: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """From a place among the tiles of heads of each slot, to the slot and its sequence, token and queries."""
    head_tiles = tl.cdiv(call.group, T.queries)
    slot = place // head_tiles
    lane, tile = (first_slot + slot) // programs.tiles, (first_slot + slot) % programs.tiles
    number, token = place_tile(call, call.q, lane // call.heads_kv, tile, 1, 1)
    sequence = open_sequence(call, number, lane % call.heads_kv, V)
    return slot, sequence, token, head_tile(call, sequence, token, place % head_tiles, T.queries)


@triton.jit
def _buffer_rows(buffer: Rows, call: Call, sequence: Sequence, slot: tl.tensor, queries: Queries) -> tl.tensor:
    return row_pointers(buffer, slot, tl.zeros((), tl.int32), queries.head - sequence.head_kv * call.group)


@triton.jit
def _key_rows(rows: Rows, sequence: Sequence, position: tl.tensor) -> tl.tensor:
    return row_pointers(rows, sequence.kv.batch, sequence.kv.start + position, sequence.head_kv)


@triton.jit
def _products(
    query: Rows,
    key: Rows,
    sequence: Sequence,
    queries: Queries,
    position: tl.tensor,
    is_used: tl.tensor,
    DIM: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Q K^T, or dO V^T, some columns at a time."""
    q_rows, k_rows = query_pointers(query, sequence, queries)[:, None], _key_rows(key, sequence, position)[:, None]
    products = tl.full((T.queries, T.keys), 0.0, tl.float32)
    for first in range(0, DIM, T.columns):
        column = first + tl.arange(0, T.columns)[None, :]
        q = tl.load(q_rows + column, queries.live[:, None] & (column < DIM), 0.0)
        k = tl.load(k_rows + column, is_used[:, None] & (column < DIM), 0.0)
        products = tl.dot(q, tl.trans(k), products, input_precision="ieee")
    return products
