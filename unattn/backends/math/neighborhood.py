"""The scores of a neighborhood: each box of queries against the box of keys that its windows cover."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from unattn.backends.math.groups import tile_budget
from unattn.backends.math.scores import Index, ScoreTile, ScoreTiles, blocks
from unattn.problem import Axis
from unattn.rounding import ceil_div

_TILE_OVERHEAD = 1 / 16  # the fixed cost of a tile's torch calls, as a share of the budget's scores
_GATHER_COST = 16  # of one key and its value, in scores


class NeighborhoodTiles(ScoreTiles):
    def by_query_block(self) -> Iterator[tuple[Index, Iterator[ScoreTile]]]:
        problem = self._problem
        axes = problem.neighborhood
        tokens = self._positions.view([axis.length for axis in axes])
        bounds = window_bounds(axes, problem.device)
        overhead = tile_budget(problem.device) * _TILE_OVERHEAD / (self._group.size * problem.heads)
        for spans in itertools.product(*map(_spans, axes, _box_sides(axes, self._height, overhead))):
            queries, keys = (tokens[box].flatten() for box in zip(*spans, strict=True))
            yield queries, self._within_windows(queries, keys, bounds)

    def _within_windows(self, queries: Tensor, reach: Tensor, bounds: Tensor) -> Iterator[ScoreTile]:
        query = self.by_kv_head(self.scaled_query[:, :, queries])
        starts, ends = bounds[1:, :, queries, None]
        for part in blocks(0, len(reach), self._height * self._width // len(queries)):
            keys = reach[part]
            positions = bounds[0][:, None, keys]
            hidden = ((positions < starts) | (positions >= ends)).any(0)
            scores = self.by_head(query @ self.key[:, :, keys].mT)
            yield ScoreTile(keys, scores.masked_fill_(hidden, -math.inf), None, None)


def window_bounds(axes: Sequence[Axis], device: torch.device) -> Tensor:
    """[3, axes, tokens]: each token's position on its line, and the start and end of its `Axis.keys_seen`."""
    indices = torch.meshgrid([torch.arange(axis.length, device=device) for axis in axes], indexing="ij")
    bounds = []
    for axis, index in zip(axes, indices, strict=True):
        position = index // axis.dilation
        line_length = position + (axis.length - 1 - index) // axis.dilation + 1
        start = (position - position % axis.stride - axis.lag).clamp(min=0).minimum(line_length - axis.window)
        bounds.append(torch.stack([position, start, position + 1 if axis.causal else start + axis.window]))
    return torch.stack(bounds, 1).flatten(2)


def _spans(axis: Axis, side: int) -> Iterator[tuple[slice, slice]]:
    """The indices of each box of queries along an axis, and of the keys that it reaches."""
    for line in range(axis.dilation):
        length = ceil_div(axis.length - line, axis.dilation)
        for queries in blocks(0, length, side):
            keys = slice(axis.keys_seen(queries.start, length).start, axis.keys_seen(queries.stop - 1, length).stop)
            yield _on_line(queries, line, axis.dilation), _on_line(keys, line, axis.dilation)


def _on_line(positions: slice, line: int, dilation: int) -> slice:
    return slice(line + positions.start * dilation, line + positions.stop * dilation, dilation)


def _box_sides(axes: Sequence[Axis], most_queries: int, overhead: float) -> tuple[int, ...]:
    """Small boxes waste fewer scores, and large ones pay the `overhead` less often. Doubles sides while that helps."""
    lengths = [ceil_div(axis.length, axis.dilation) for axis in axes]

    def cost(sides: tuple[int, ...]) -> float:
        reach = math.prod(min(n, side + axis.window - 1) for axis, side, n in zip(axes, sides, lengths, strict=True))
        return math.prod(map(ceil_div, lengths, sides)) * (overhead + (math.prod(sides) + _GATHER_COST) * reach)

    sides = (1,) * len(axes)
    while True:
        doubled = [(*sides[:at], min(2 * sides[at], lengths[at]), *sides[at + 1 :]) for at in range(len(axes))]
        best = min([sides, *(each for each in doubled if math.prod(each) <= most_queries)], key=cost)
        if best == sides:
            return sides
        sides = best
