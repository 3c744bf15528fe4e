"""Turns a BlockMask's lists into a table in one launch. frontend/functions.py has the meanings."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


def tabulate(table: Tensor, partial: tuple[Tensor, Tensor], full: tuple[Tensor, Tensor] | None = None) -> None:
    """Each pair is counts and indices, with the table's rows. All are contiguous, and `table` may hold anything."""
    full_list = (None, None, 0) if full is None else (*full, full[1].shape[-1])
    tabulate_kernel[(partial[0].numel(),)](table, table.shape[-1], *partial, partial[1].shape[-1], *full_list, _BLOCK)


@triton.jit(do_not_specialize=["columns", "width", "full_width"])
def tabulate_kernel(
    table: tl.tensor, columns: tl.tensor, counts: tl.tensor, indices: tl.tensor, width: tl.tensor,
    full_counts: tl.tensor, full_indices: tl.tensor, full_width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    table += row * columns
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        tl.store(table + column, 0, column < columns)
    _mark(table, columns, counts + row, indices + row * width, width, 1, BLOCK)
    if full_counts is not None:
        _mark(table, columns, full_counts + row, full_indices + row * full_width, full_width, 2, BLOCK)


@triton.jit
def _mark(
    table: tl.tensor, columns: tl.tensor, count: tl.tensor, indices: tl.tensor, width: tl.tensor,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tl.debug_barrier()  # other threads wrote these entries before
    used = tl.minimum(tl.maximum(tl.load(count), 0), width).to(tl.int32)
    for first in range(0, used, BLOCK):
        place = first + tl.arange(0, BLOCK)
        column = tl.load(indices + place, place < used, -1)
        tl.store(table + column, KIND, (column >= 0) & (column < columns))
