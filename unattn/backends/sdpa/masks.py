"""Masks as torch's kernels take them, and the rows that a mask leaves without a key."""

import math

import torch
from torch import Tensor

from unattn.rounding import round_up


def without_repeats(mask: Tensor) -> Tensor:
    """Undoes any `expand`, so that converting the mask does not write out its repeats."""
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A new additive mask of the same shape, each row of which is dense and starts on a 16-byte boundary."""
    *leading, keys = mask.shape
    bias = mask.new_zeros((*leading, round_up(keys, 8)), dtype=dtype)[..., :keys]
    return bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.copy_(mask)


def mark_empty_rows(lse: Tensor, bias: Tensor, diagonal: int | None) -> None:
    """Sets the LSE of the queries that see no key to -inf, where the kernels write 0.

    Under a causal mask, query i sees the keys up to i + `diagonal`.
    """
    if diagonal is None:
        lse.masked_fill_(bias.amax(-1) == -math.inf, -math.inf)
        return
    has_key, first_key = (bias != -math.inf).view(torch.uint8).max(-1)
    last_key = torch.arange(diagonal, diagonal + lse.shape[-1], device=lse.device)
    lse.masked_fill_((has_key == 0) | (first_key > last_key), -math.inf)
