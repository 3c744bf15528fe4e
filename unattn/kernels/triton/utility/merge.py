"""Sums partial results in one pass over memory, each weighted by its share of the softmax if they have LSEs.

`unmerge` is the pass over memory that the gradient of such a sum needs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from unattn.kernels.triton.scores import INF, finite_or_zero
from unattn.kernels.triton.sequences import is_given

_BLOCK_ELEMENTS = 2048
_LATER_PARTS = 6  # after the float32 one


class _Part(NamedTuple):
    """Contiguous [batch, tokens, heads, dim], and [batch, heads, tokens]. Absent tensors are null pointers."""

    data: Any
    lse: Any
    places: Any  # where each token of the target is in it, or -1; if null, it holds those from `start` on
    start: Any
    tokens: Any


def merge(target: Tensor, target_lse: Tensor | None, parts: Sequence[Any]) -> None:
    """The `parts` have the fields of _Part but the last. `target` may be one of them."""
    batch, tokens, heads, dim = target.shape
    later = [_describe(*part) for part in parts]
    # Triton compiles again for each list of types, so absent parts bring them all to the same one.
    first = later.pop(0) if later[0].data.dtype == torch.float32 else _absent(torch.float32)
    later.sort(key=lambda part: part.data is target)
    padding = [_absent(later[0].data.dtype if later else target.dtype)] * (_LATER_PARTS - len(later))
    block_dim = max(2, triton.next_power_of_2(dim))
    block_rows = max(1, _BLOCK_ELEMENTS // block_dim)
    grid = (batch * triton.cdiv(tokens * heads, block_rows),)
    merge_kernel[grid](target, target_lse, (first, *padding, *later), tokens, heads, dim, block_rows, block_dim)


def unmerge(grad_part: Tensor, dots: Tensor, grad: Tensor, part: Tensor, shares: Tensor) -> None:
    """For contiguous rows: sets `grad_part` to `grad` times each row's share, and `dots` to its dot with `part`."""
    rows, dim = grad.shape
    block_dim = triton.next_power_of_2(dim)
    block_rows = max(1, _BLOCK_ELEMENTS // block_dim)
    grid = (triton.cdiv(rows, block_rows),)
    unmerge_kernel[grid](grad_part, dots, grad, part, shares, rows, dim, block_rows, block_dim)


def _describe(values: Tensor, lse: Tensor | None, places: Tensor | None, start: int) -> _Part:
    lse, places = _null(torch.float32) if lse is None else lse, _null(torch.int64) if places is None else places
    return _Part(values, lse, places, _disguise(start), _disguise(values.shape[1]))


def _absent(dtype: torch.dtype) -> _Part:
    return _describe(_null(dtype), None, None, 0)


@functools.cache
def _null(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, 0, dtype=dtype, device="cpu")


def _disguise(number: int) -> int:
    """Triton compiles again for each integer in a tuple that is 1 or a multiple of 16."""
    return 2 * number + 3


@triton.jit(do_not_specialize=["tokens", "heads"])
def merge_kernel(
    target: tl.tensor, target_lse: tl.tensor, parts: tl.tuple, tokens: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(tokens * heads, BLOCK_ROWS)
    batch = tl.program_id(0) // blocks
    # With the halves of a row on an axis of their own, a thread works out one row's weights and not two.
    row = tl.program_id(0) % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    column = tl.arange(0, 2)[None, :, None] * (BLOCK_DIM // 2) + tl.arange(0, BLOCK_DIM // 2)[None, None, :]
    token, head = row // heads, row % heads

    sums = tl.zeros((BLOCK_ROWS, 2, BLOCK_DIM // 2), tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1, 1), tl.float32)
    peak = tl.full((BLOCK_ROWS, 1, 1), -INF, tl.float32)
    is_held = tl.zeros((BLOCK_ROWS, 1, 1), tl.int1)
    moves = (token < tokens) & (column < DIM)
    for number in tl.static_range(len(parts)):
        part = parts[number]
        if number == len(parts) - 1:  # if this is the target, the rows that no other part holds are right as they are
            moves &= is_held | (part.data.to(tl.int64) != target.to(tl.int64))
        if is_given(part.data):
            start, count = part.start // 2 - 1, part.tokens // 2 - 1  # see _disguise
            place = tl.load(part.places + token, is_given(part.places) & (token < tokens), token - start).to(tl.int32)
            has = (token < tokens) & (place >= 0) & (place < count)
            is_held |= has
            sources = part.data + ((batch * count + place) * heads + head).to(tl.int64) * DIM + column
            values = tl.load(sources, has & moves, 0.0).to(tl.float32)
            if target_lse is None:
                sums += values
            else:
                lse = tl.load(part.lse + (batch * heads + head) * count + place, has, -INF)
                new_peak = tl.maximum(peak, lse)
                kept, weight = tl.exp(peak - finite_or_zero(new_peak)), tl.exp(lse - finite_or_zero(new_peak))
                sums, total, peak = kept * sums + weight * values, kept * total + weight, new_peak

    if target_lse is not None:
        tl.store(target_lse + (batch * heads + head) * tokens + token, peak + tl.log(total), token < tokens)
        sums *= tl.where(total == 0, 0.0, 1 / total)
    pointers = target + (batch * tokens * heads + row).to(tl.int64) * DIM + column
    tl.store(pointers, sums.to(target.dtype.element_ty), moves)


@triton.jit(do_not_specialize=["rows"])
def unmerge_kernel(
    grad_part: tl.tensor, dots: tl.tensor, grad: tl.tensor, part: tl.tensor, shares: tl.tensor, rows: tl.tensor,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    at, is_inside = row[:, None].to(tl.int64) * DIM + column, (row[:, None] < rows) & (column < DIM)
    upstream = tl.load(grad + at, is_inside, 0.0).to(tl.float32)
    tl.store(dots + row, tl.sum(upstream * tl.load(part + at, is_inside, 0.0).to(tl.float32), 1), row < rows)
    share = tl.load(shares + row, row < rows)[:, None]
    tl.store(grad_part + at, (upstream * share).to(grad_part.dtype.element_ty), is_inside)
