"""Dropout as a hash of (seed, sequence, head, query, key), so that any tiling of either pass draws the same mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# SplitMix64's constants, as int64 holds them.
_STEP, _FIRST, _SECOND = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))

DropoutSource = Callable[[float, Tensor, Tensor, int], Any]  # makes something like a Dropout


class Dropout:
    def __init__(self, p: float, seed: Tensor, sequences: Tensor, heads: int) -> None:
        self._threshold = round(p * 2**32) - 2**31
        self._boost = 0.0 if p == 1 else 1 / (1 - p)
        self._streams = _draw(_draw(seed, sequences)[:, None], torch.arange(heads, device=seed.device))

    def factors(self, queries: slice, keys: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """[n, heads, queries, keys]: 0 where a probability is dropped, else 1 / (1 - p).

        A tensor of keys holds their positions, and broadcasts to the result.
        """
        device = self._streams.device
        i = torch.arange(queries.start, queries.stop, device=device)
        j = torch.arange(keys.start, keys.stop, device=device) if isinstance(keys, slice) else keys
        bits = _draw(_draw(self._streams[..., None], i)[..., None], j)
        return (bits.bitwise_right_shift_(32) >= self._threshold).to(dtype).mul_(self._boost)


def _draw(stream: Tensor, counter: Tensor) -> Tensor:
    """The `counter`th number of the SplitMix64 generator whose state is `stream`."""
    bits = stream + (counter + 1) * _STEP
    return _fold(_fold(_fold(bits, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)


def _fold(bits: Tensor, shift: int) -> Tensor:
    # torch shifts int64 arithmetically, so the copies of the sign are cleared.
    return bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 64 - shift) - 1))
