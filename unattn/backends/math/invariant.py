"""The tiles of `batch_invariant`, in which nothing that is rounded depends on a size or on another query."""

from collections.abc import Iterator

import torch
from torch import Tensor

from unattn.backends.math.dropout import DropoutSource
from unattn.backends.math.exact import cut_rows, multiply, sum_in_halves
from unattn.backends.math.groups import Group
from unattn.backends.math.scores import Index, ScoreTiles, blocks
from unattn.problem import Inputs, Problem

WIDTH = 512  # a query's softmax advances at multiples of so many keys
_LEAST_HEIGHT = 16


class InvariantTiles(ScoreTiles):
    """A tile that is wholly hidden from a query leaves its sums exactly as they were."""

    def __init__(self, problem: Problem, inputs: Inputs, group: Group, dropout: DropoutSource) -> None:
        super().__init__(problem, inputs, group, torch.float64, dropout)
        self._height = max(self._height * self._width // max(min(WIDTH, group.kv.longest), 1), _LEAST_HEIGHT)
        self._count = 3 if problem.dtype == torch.float64 else 2
        self._keys, self._values = (
            cut_rows(self.key, self._count, problem.dim),
            cut_rows(self.value, self._count, WIDTH),
        )

    def total(self, weights: Tensor) -> Tensor:
        return sum_in_halves(weights)

    def weighted_values(self, weights: Tensor, keys: Index) -> Tensor:
        assert isinstance(keys, slice)
        weights, values = self.by_kv_head(weights), self._values.rows(keys)
        # The values' units join the weights, so that a hidden value, even NaN, has no say in the rounding.
        unit, digits = cut_rows((weights * values.unit.mT).masked_fill_(weights == 0, 0), self._count, WIDTH)
        return self.by_head(multiply(digits, values.digits).mul_(unit).add_(0.0))  # never -0

    def _key_blocks(self, first: int, end: int) -> Iterator[slice]:
        return blocks(first // WIDTH * WIDTH if first < end else end, end, WIDTH)

    def _products(self, query: Tensor, keys: slice) -> Tensor:
        left, right = cut_rows(query, self._count, self._problem.dim), self._keys.rows(keys)
        return multiply(left.digits, [digit.mT for digit in right.digits]).mul_(left.unit).mul_(right.unit.mT)

    def _add_alibi(self, scores: Tensor, slopes: Tensor, distance: Tensor) -> None:
        scores.sub_(slopes * distance)  # addcmul may fuse in some lanes and not in others
