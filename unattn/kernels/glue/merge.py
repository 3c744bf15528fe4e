"""Sums partial results in one pass over memory, each weighted by its share of the softmax if they have LSEs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from unattn.kernels.triton.scores import INF, finite_or_zero
from unattn.kernels.triton.sequences import is_given

MOST_PARTS = 6  # beside the total so far
_BLOCK_ELEMENTS = 2048
_NO_PLACES, _NO_LSE = (torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.int64, torch.float32))


class _Part(NamedTuple):
    """Contiguous [batch, tokens, heads, dim], and [batch, heads, tokens]. Absent tensors are null pointers."""

    data: Any
    lse: Any
    places: Any  # where each token of the target is in it, or -1; if null, it holds those from `start` on
    start: Any
    tokens: Any


def merge(target: Tensor, target_lse: Tensor | None, total: Any, parts: Sequence[Any]) -> None:
    """`total`, in float32, and the `parts` have the fields of _Part but the last. `target` may be one of them."""
    batch, tokens, heads, dim = target.shape
    absent = (parts[0][0].new_empty(0, 0), None, None, 0)
    slots = [total or (target.new_empty(0, 0, dtype=torch.float32), None, None, 0), *parts]
    slots += [absent] * (MOST_PARTS - len(parts))
    described = [
        _Part(
            values,
            _NO_LSE if lse is None else lse,
            _NO_PLACES if places is None else places,
            *map(_disguise, (start, values.shape[1])),
        )
        for values, lse, places, start in slots
    ]
    block_dim = triton.next_power_of_2(dim)
    block_rows = max(1, _BLOCK_ELEMENTS // block_dim)
    grid = (batch * triton.cdiv(tokens * heads, block_rows),)
    merge_kernel[grid](target, target_lse, tuple(described), tokens, heads, dim, block_rows, block_dim)


def _disguise(number: int) -> int:
    """Triton compiles again for each integer in a tuple that is 1 or a multiple of 16."""
    return 2 * number + 3


@triton.jit(do_not_specialize=["tokens", "heads"])
def merge_kernel(
    target: tl.tensor, target_lse: tl.tensor, parts: tl.tuple, tokens: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(tokens * heads, BLOCK_ROWS)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    row = tl.program_id(0) % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, head, column = row // heads, row % heads, tl.arange(0, BLOCK_DIM)[None, :]

    sums = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    peak = tl.full((BLOCK_ROWS, 1), -INF, tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for number in tl.static_range(len(parts)):
        part = parts[number]
        start, count = part.start // 2 - 1, part.tokens // 2 - 1  # see _disguise
        place = tl.load(part.places + token, is_given(part.places) & (token < tokens), token - start)
        has = (token < tokens) & (place >= 0) & (place < count)
        pointers = part.data + ((batch * count + place) * heads + head) * DIM + column
        values = tl.load(pointers, has & (column < DIM), 0.0).to(tl.float32)
        if target_lse is None:
            sums += values
        else:
            lse = tl.load(part.lse + (batch * heads + head) * count + place, has, -INF)
            new_peak = tl.maximum(peak, lse)
            decay, weight = tl.exp(peak - finite_or_zero(new_peak)), tl.exp(lse - finite_or_zero(new_peak))
            sums, total, peak = sums * decay + values * weight, total * decay + weight, new_peak

    if target_lse is not None:
        tl.store(target_lse + (batch * heads + head) * tokens + token, peak + tl.log(total), token < tokens)
        sums *= tl.where(total == 0, 0.0, 1 / total)
    pointers = target + (batch * tokens * heads + row) * DIM + column
    tl.store(pointers, sums.to(target.dtype.element_ty), (token < tokens) & (column < DIM))
