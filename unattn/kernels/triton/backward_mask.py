"""The gradient of a float mask. One program sums all the scores that share a tile of it, so it needs no atomics.

In the second-order pass it sums that gradient's tangent.
"""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Rows, Tangents
from unattn.kernels.triton.dropout import load_seed
from unattn.kernels.triton.higher.scores import differentiate_twice, products_and_tangents
from unattn.kernels.triton.rows import all_products, key_columns, value_columns
from unattn.kernels.triton.scores import differentiate
from unattn.kernels.triton.sequences import (
    band,
    load_keys,
    load_queries,
    open_sequence,
    positions_to_load,
    statistic_index,
)


@triton.jit
def differentiate_mask(
    call: Call,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    tangents: Tangents,
    grad_mask: tl.tensor,
    grad_mask_sums: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Writes [sequences, heads, rows, columns]: to `grad_mask_sums` if rows or columns is 1, else to `grad_mask`."""
    row_tiles, column_tiles = tl.cdiv(rows, T.queries), tl.cdiv(columns, T.keys)
    plane = tl.program_id(0) // (row_tiles * column_tiles)
    first_row = tl.program_id(0) // column_tiles % row_tiles * T.queries
    first_column = tl.program_id(0) % column_tiles * T.keys
    heads_sharing = call.heads_kv * call.group // heads
    dtype: tl.constexpr = query.data.dtype.element_ty
    seed = load_seed(call, V)

    sums = tl.full((T.queries, T.keys), 0.0, tl.float32)
    for sharer in range(call.sequences // sequences * heads_sharing):
        head = plane % heads + sharer % heads_sharing
        sequence = open_sequence(call, plane // heads + sharer // heads_sharing, head // call.group, V)
        for first_query in range(first_row, _end(first_row, rows, sequence.q.length), T.queries):
            token = first_query + tl.arange(0, T.queries)
            loaded = positions_to_load(sequence.q, first_query, T.queries)
            q = load_queries(query, sequence, loaded, head, key_columns(V))
            do = load_queries(grad_out, sequence, loaded, head, value_columns(V))
            index = statistic_index(call, sequence.q.batch, sequence.q.start + loaded, head)
            row_statistics = tl.load(statistics + index)
            level = first_query + sequence.shift
            reach = band(level, level + T.queries - 1, call.left, call.right, sequence.kv.length)
            start = tl.maximum(first_column, reach.start // T.keys * T.keys)
            for first_key in range(start, _end(first_column, columns, reach.end), T.keys):
                position = first_key + tl.arange(0, T.keys)
                loaded_keys = positions_to_load(sequence.kv, first_key, T.keys)
                k = load_keys(key, call, sequence, loaded_keys, dtype, key_columns(V))
                v = load_keys(value, call, sequence, loaded_keys, dtype, value_columns(V))
                if V.higher:
                    t_q = load_queries(tangents.query, sequence, loaded, head, key_columns(V))
                    t_k = load_keys(tangents.key, call, sequence, loaded_keys, dtype, key_columns(V))
                    t_v = load_keys(tangents.value, call, sequence, loaded_keys, dtype, value_columns(V))
                    sums += differentiate_twice(
                        products_and_tangents(q, t_q, k, t_k, V),
                        (all_products(do, v, V.splits_float32), all_products(do, t_v, V.splits_float32)),
                        (row_statistics[:, None], tl.load(tangents.statistics + index)[:, None]),
                        call, tangents, sequence, seed, head, token[:, None], position[None, :], True, V,
                    )[3]  # fmt: skip
                else:
                    sums += differentiate(
                        all_products(q, k, V.splits_float32), all_products(do, v, V.splits_float32),
                        row_statistics[:, None], call, sequence, seed, head, token[:, None], position[None, :], True, V,
                    )[1]  # fmt: skip

    row = first_row + tl.arange(0, T.queries)[:, None]
    column = first_column + tl.arange(0, T.keys)[None, :]
    offset = (plane.to(tl.int64) * rows + row) * columns + column
    inside = (row < rows) & (column < columns)
    if (rows == 1) | (columns == 1):
        sums = tl.where(rows == 1, tl.sum(sums, 0, keep_dims=True), sums)
        sums = tl.where(columns == 1, tl.sum(sums, 1, keep_dims=True), sums)
        tl.store(grad_mask_sums + offset, sums, inside)
    else:
        tl.store(grad_mask + offset, sums, inside)


@triton.jit
def _end(first: tl.tensor, size: tl.tensor, length: tl.tensor) -> tl.tensor:
    """An axis of size 1 is shared by the whole sequence; on any other, a program has one tile."""
    return tl.where(size == 1, length, tl.minimum(first + 1, length))
