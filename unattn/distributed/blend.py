"""Merges a 16-bit output into a float32 total in one pass over memory, where torch would take three."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 2048


@triton.jit(do_not_specialize=["rows"])
def blend_kernel(  # type: ignore[no-untyped-def]
    old, new, share, target, rows, old_stride, target_stride,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Each batch row is `rows` dense rows of DIM. The strides are between batch rows."""
    blocks = tl.cdiv(rows, BLOCK_ROWS)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    row = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_DIM)
    element = row[:, None] * DIM + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < DIM)
    before = tl.load(old + batch * old_stride + element, inside).to(tl.float32)
    part = tl.load(new + batch * rows * DIM + element, inside).to(tl.float32)
    weight = tl.load(share + batch * rows + row, row < rows)[:, None]
    after = before * (1 - weight) + part * weight
    tl.store(target + batch * target_stride + element, after.to(target.dtype.element_ty), inside)


def blend(old: Tensor, new: Tensor, share: Tensor, target: Tensor) -> None:
    """`new` and `share` are contiguous; `old` and `target` are so within each batch row."""
    batch, tokens, heads, dim = new.shape
    block_dim = triton.next_power_of_2(dim)
    rows, block_rows = tokens * heads, max(1, _BLOCK_ELEMENTS // block_dim)
    grid = (batch * triton.cdiv(rows, block_rows),)
    blend_kernel[grid](old, new, share, target, rows, old.stride(0), target.stride(0), dim, block_rows, block_dim)
