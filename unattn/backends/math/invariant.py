"""The tiles of `batch_invariant`, in which nothing that is rounded depends on a size or on another query."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from unattn.backends.math.exact import Digits, cut_rows, multiply, sum_in_halves
from unattn.backends.math.scores import ScoreTiles, blocks

WIDTH = 512  # a query's softmax advances at multiples of so many keys
_LEAST_HEIGHT = 16


class InvariantTiles(ScoreTiles):
    """A tile that is wholly hidden from a query leaves its sums exactly as they were. The dtype must be float64."""

    def _tile_shape(self) -> tuple[int, int]:
        height, width = super()._tile_shape()
        return max(height * width // max(min(WIDTH, self._group.kv.longest), 1), _LEAST_HEIGHT), WIDTH

    @property
    def _count(self) -> int:
        """Of digits."""
        return 3 if self._problem.dtype == torch.float64 else 2

    @functools.cached_property
    def _digits(self) -> tuple[Digits, Digits]:
        return cut_rows(self.key, self._count, self._problem.dim), cut_rows(self.value, self._count, WIDTH)

    def _key_digits(self, keys: Any) -> Digits:
        return self._digits[0].rows(keys)

    def _value_digits(self, keys: Any) -> Digits:
        return self._digits[1].rows(keys)

    def total(self, weights: Tensor) -> Tensor:
        return sum_in_halves(weights)

    def weighted_values(self, weights: Tensor, keys: Any) -> Tensor:
        weights, values = self.by_kv_head(weights), self._value_digits(keys)
        # The values' units join the weights, so that a hidden value, even NaN, has no say in the rounding.
        unit, digits = cut_rows((weights * values.unit.mT).masked_fill_(weights == 0, 0), self._count, WIDTH)
        return self.by_head(multiply(digits, values.digits).mul_(unit).add_(0.0))  # never -0

    def _key_blocks(self, first: int, end: int) -> Iterator[slice]:
        return blocks(first // WIDTH * WIDTH if first < end else end, end, WIDTH)

    def _products(self, query: Tensor, keys: Any) -> Tensor:
        left, right = cut_rows(query, self._count, self._problem.dim), self._key_digits(keys)
        return multiply(left.digits, [digit.mT for digit in right.digits]).mul_(left.unit).mul_(right.unit.mT)

    def _add_alibi(self, scores: Tensor, slopes: Tensor, distance: Tensor) -> None:
        scores.sub_(slopes * distance)  # addcmul may fuse in some lanes and not in others
