"""The gradients of captured tensors. A tile's share is summed on chip as far as it can be, and then added atomically.

`sums` is a contiguous gradient, and `parts` a tile of one head with what each pair adds to it.
"""

import triton
import triton.language as tl


@triton.jit
def chain(grad: tl.tensor, derivative: tl.tensor) -> tl.tensor:
    """A hidden pair has no gradient, and its derivative may be NaN."""
    return tl.where(grad == 0, 0.0, grad * derivative)


@triton.jit
def add_by_index(sums: tl.tensor, offset: tl.tensor, parts: tl.tensor, kv: tl.tensor) -> None:
    """`offset` broadcasts to the tile, and its shape tells which axes it depends on."""
    if len(offset.shape) == 0:
        _add(sums + offset, tl.sum(parts))
    elif offset.shape[0] == 1:
        _scatter(sums, offset, tl.sum(parts, 0, keep_dims=True))
    elif offset.shape[1] == 1:
        _scatter(sums, offset, tl.sum(parts, 1, keep_dims=True))
    else:
        # Neighbouring threads are to take neighbouring keys, which are most often neighbours in memory.
        if kv.shape[1] == 1:
            offset, parts = tl.trans(offset), tl.trans(parts)
        _scatter(sums, tl.ravel(offset, can_reorder=False), tl.ravel(parts, can_reorder=False))


@triton.jit
def add_by_distance(
    sums: tl.tensor,
    offset_of: tl.constexpr,
    parts: tl.tensor,
    captures: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    q: tl.tensor,
    kv: tl.tensor,
) -> None:
    """For an offset that is the same along each diagonal. `q` and `kv` must each be consecutive."""
    QUERIES_ARE_FEWER: tl.constexpr = q.numel <= kv.numel
    if (q.shape[1] == 1) != QUERIES_ARE_FEWER:
        parts = tl.trans(parts)
    ROWS: tl.constexpr = parts.shape[0]
    COLUMNS: tl.constexpr = parts.shape[1]
    first_query, first_key, column = tl.min(q), tl.min(kv), tl.arange(0, COLUMNS)

    # Upper diagonals start in the first row, and lower ones in the first column. Each wraps around into the other.
    row = tl.minimum(-column + COLUMNS, ROWS - 1)
    if QUERIES_ARE_FEWER:
        upper = offset_of(captures, b, h, first_query, first_key + column)
        lower = offset_of(captures, b, h, first_query + row, first_key)
    else:
        upper = offset_of(captures, b, h, first_query + column, first_key)
        lower = offset_of(captures, b, h, first_query, first_key + row)

    least = tl.min(tl.minimum(upper, lower))
    if least == tl.max(tl.maximum(upper, lower)):
        _add(sums + least, tl.sum(parts))
    else:
        shifted = column[None, :] + tl.arange(0, ROWS)[:, None]
        skewed = tl.gather(parts, shifted & (COLUMNS - 1), 1)
        _add(sums + upper, tl.sum(tl.where(shifted < COLUMNS, skewed, 0.0), 0))
        _add(sums + lower, tl.sum(tl.where(shifted < COLUMNS, 0.0, skewed), 0))


@triton.jit
def _scatter(sums: tl.tensor, offset: tl.tensor, parts: tl.tensor) -> None:
    least = tl.min(offset)
    if least == tl.max(offset):
        _add(sums + least, tl.sum(parts))
    else:
        _add(sums + offset, parts)


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor) -> None:
    tl.atomic_add(pointers, values, values != 0, sem="relaxed")
