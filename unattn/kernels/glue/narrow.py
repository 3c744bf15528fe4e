"""Scales, saturates and rounds a 16-bit tensor to float8 in one pass, where torch would take four."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 4096


def narrow(source: Tensor, descale: Tensor, limit: Tensor, target: Tensor) -> None:
    """`source` has four axes, `descale` and `limit` are float32 scalars, and `target` is contiguous."""
    _, tokens, heads, dim = source.shape
    block_dim = triton.next_power_of_2(dim)
    rows, block_rows = source.numel() // dim, max(1, _BLOCK_ELEMENTS // block_dim)
    narrow_kernel[(triton.cdiv(rows, block_rows),)](
        source, descale, limit, target, rows, tokens, heads, *source.stride(), dim, block_rows, block_dim
    )


@triton.jit(do_not_specialize=["rows", "tokens", "heads"])
def narrow_kernel(
    source: tl.tensor, descale: tl.tensor, limit: tl.tensor, target: tl.tensor,
    rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    batch_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, column_stride: tl.tensor,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(rows.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    inside = (row < rows) & (column < DIM)
    token, head = row // heads, (row % heads).to(tl.int64)
    start = (token // tokens).to(tl.int64) * batch_stride + (token % tokens).to(tl.int64) * token_stride
    given = tl.load(source + start + head * head_stride + column * column_stride, inside).to(tl.float32)
    scaled = tl.clamp(given * (1 / tl.load(descale)), -tl.load(limit), tl.load(limit))
    scaled = tl.where(tl.abs(given) < float("inf"), scaled, float("nan"))
    tl.store(target + row.to(tl.int64) * DIM + column, scaled.to(target.dtype.element_ty), inside)
