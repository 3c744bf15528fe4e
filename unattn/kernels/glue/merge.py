"""Sums partial results in one pass over memory, each weighted by its share of the softmax if they have LSEs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from unattn.kernels.triton.scores import INF, finite_or_zero
from unattn.kernels.triton.sequences import is_given

_BLOCK_ELEMENTS = 2048
_NO_PLACES, _NO_LSE = (torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.int64, torch.float32))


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
    described = [
        _Part(
            values,
            _NO_LSE if lse is None else lse,
            _NO_PLACES if places is None else places,
            *map(_disguise, (start, values.shape[1])),
        )
        for values, lse, places, start in parts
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
    batch = tl.program_id(0) // blocks
    row = tl.program_id(0) % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, head, column = row // heads, row % heads, tl.arange(0, BLOCK_DIM)[None, :]

    # This program's rows in each part, or -1 where it lacks them, and their LSEs.
    rows = ()  # type: Any
    lses = ()  # type: Any
    peak = tl.full((BLOCK_ROWS, 1), -INF, tl.float32)
    for number in tl.static_range(len(parts)):
        part = parts[number]
        start, count = part.start // 2 - 1, part.tokens // 2 - 1  # see _disguise
        place = tl.load(part.places + token, is_given(part.places) & (token < tokens), token - start)
        has = (token < tokens) & (place >= 0) & (place < count)
        rows += (tl.where(has, (batch * count + place) * heads + head, -1),)
        if target_lse is not None:
            lses += (tl.load(part.lse + (batch * heads + head) * count + place, has, -INF),)
            peak = tl.maximum(peak, lses[number])

    sums = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for number in tl.static_range(len(parts)):
        pointers = parts[number].data + rows[number].to(tl.int64) * DIM + column
        weight = 1.0 if target_lse is None else tl.exp(lses[number] - finite_or_zero(peak))
        sums += weight * tl.load(pointers, (rows[number] >= 0) & (column < DIM), 0.0).to(tl.float32)
        total += weight

    if target_lse is not None:
        tl.store(target_lse + (batch * heads + head) * tokens + token, peak + tl.log(total), token < tokens)
        sums *= tl.where(total == 0, 0.0, 1 / total)
    pointers = target + (batch * tokens * heads + row).to(tl.int64) * DIM + column
    tl.store(pointers, sums.to(target.dtype.element_ty), (token < tokens) & (column < DIM))
