"""Quantising in one pass over memory for the scale and one for the values, where torch would take several each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 4096
_COUNTS = ["rows", "tokens", "heads"]


def measure(source: Tensor, amaxes: Tensor) -> None:
    """Each row's largest magnitude, or 0 if it is not finite. `source` has four axes, and `amaxes` is contiguous."""
    _launch(measure_kernel, source, amaxes)


def narrow(source: Tensor, descale: Tensor, widest: float, target: Tensor) -> None:
    """Saturates at `widest` and at the range of `target`, which is contiguous. `descale` is a float32 scalar."""
    _launch(narrow_kernel, source, descale, widest, torch.finfo(target.dtype).max, target)


def _launch(kernel: triton.JITFunction, source: Tensor, *others: Tensor | float) -> None:
    _, tokens, heads, dim = source.shape
    block_dim = triton.next_power_of_2(dim)
    rows, block_rows = source.numel() // dim, max(1, _BLOCK_ELEMENTS // block_dim)
    grid = (triton.cdiv(rows, block_rows),)
    kernel[grid](source, *others, rows, tokens, heads, source.stride(), dim, block_rows, block_dim)


@triton.jit(do_not_specialize=_COUNTS)
def measure_kernel(
    source: tl.tensor, amaxes: tl.tensor, rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor, strides: tl.tuple,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    given, row, _ = _load_rows(source, rows, tokens, heads, strides, DIM, BLOCK_ROWS, BLOCK_DIM)
    amax = tl.max(tl.where(given == given, tl.abs(given), float("inf")), 1, keep_dims=True)
    tl.store(amaxes + row, tl.where(amax < float("inf"), amax, 0.0), row < rows)


@triton.jit(do_not_specialize=_COUNTS)
def narrow_kernel(
    source: tl.tensor, descale: tl.tensor, widest: tl.tensor, top: tl.tensor, target: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor, strides: tl.tuple,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    given, row, column = _load_rows(source, rows, tokens, heads, strides, DIM, BLOCK_ROWS, BLOCK_DIM)
    scale = 1 / tl.load(descale)
    limit = tl.minimum(widest * scale, top)
    scaled = tl.clamp(given * scale, -limit, limit)
    scaled = tl.where(tl.abs(given) < float("inf"), scaled, float("nan"))
    tl.store(
        target + row.to(tl.int64) * DIM + column, scaled.to(target.dtype.element_ty), (row < rows) & (column < DIM)
    )


@triton.jit
def _load_rows(
    source: tl.tensor, rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor, strides: tl.tuple,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's rows in float32, their numbers, and the columns'."""
    row = tl.program_id(0).to(rows.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    token, head = row // heads, (row % heads).to(tl.int64)
    start = (token // tokens).to(tl.int64) * strides[0] + (token % tokens).to(tl.int64) * strides[1] + head * strides[2]
    return tl.load(source + start + column * strides[3], (row < rows) & (column < DIM), 0.0).to(tl.float32), row, column
