"""Counts a call's hidden and full tiles, from large rectangles down, in bounded memory.

Interval arithmetic decides most rectangles whole. A tile is partial as soon as a few of its pairs differ. Only what is
still open is split further, and in the end computed pair by pair. So the kind of every tile is exact.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.dispatch.masks.visibility import TILE, Visibility
from unattn.mods.intervals import bound_mask, input_name
from unattn.rounding import ceil_div

_FEW_PAIRS = 32 * 32  # which are computed, rather than split
_PROBES = (0.0, 0.13, 0.27, 0.41, 0.59, 0.74, 0.88, 1.0)  # along each side; uneven, or a stride could hide from them
_ELEMENTS_AT_ONCE = 1 << 22
_REPLAY_COST = 16  # a function with no graph may hold a row of a tensor for each pair

Size = tuple[int, int]  # queries and keys, each a power of two


class TileShares(NamedTuple):
    hidden: float
    full: float


def share_of_tiles(visibility: Visibility) -> TileShares:
    problem = visibility.problem
    if not (problem.sequences and all(visibility.extent)):
        return TileShares(0.0, 0.0)
    sequences = range(problem.sequences if visibility.depends_on("b") else 1)
    heads = range(problem.heads if visibility.depends_on("h") else 1)
    height, width = (max(TILE, power_of_two(length)) for length in visibility.extent)
    counts = _Survey(visibility, (TILE, TILE)).of_grid(sequences, heads, (height, width))
    _, _, tiles, hidden, full = counts.sum(0).tolist()
    return TileShares(hidden / tiles, full / tiles)


def share_visible(visibility: Visibility, sequence: int, head: int, cell: Size) -> Tensor:
    """Of the pairs in each cell of a grid. It is exactly 0 or 1 where none or all are, and may be estimated between."""
    survey = _Survey(visibility, (min(cell[0], TILE), min(cell[1], TILE)))
    pairs, visible, *_ = survey.of_grid([sequence], [head], cell).unbind(1)
    return (visible / pairs).view(ceil_div(visibility.extent[0], cell[0]), -1).cpu()


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class _Survey:
    """A rectangle is a row of four: its sequence, head, first query and first key.

    Its counts are a row of five: its pairs, visible pairs, tiles, hidden tiles and full tiles.
    """

    def __init__(self, visibility: Visibility, tile: Size) -> None:
        self._visibility, self._tile, self._bounds = visibility, tile, bound_mask(visibility.graph)
        self._device, self._extent = visibility.device, visibility.extent

    def of_grid(self, sequences: Sequence[int], heads: Sequence[int], size: Size) -> Tensor:
        axes = (sequences, heads, range(0, self._extent[0], size[0]), range(0, self._extent[1], size[1]))
        return self._count(torch.cartesian_prod(*(torch.tensor(x, device=self._device) for x in axes)), size)

    def _count(self, rectangles: Tensor, size: Size) -> Tensor:
        at_once = max(_ELEMENTS_AT_ONCE // max(*size, TILE), 1)
        return torch.cat([self._count_some(some, size) for some in rectangles.split(at_once)])

    def _count_some(self, rectangles: Tensor, size: Size) -> Tensor:
        rows, columns = (self._sides(rectangles, axis, size).double() for axis in (0, 1))
        pairs, tiles = rows * columns, (rows / self._tile[0]).ceil() * (columns / self._tile[1]).ceil()
        is_full, is_hidden = self._decide(rectangles, size)
        counts = torch.stack([pairs, pairs * is_full, tiles, tiles * is_hidden, tiles * is_full], 1)
        (open_,) = (~(is_full | is_hidden)).nonzero().unbind(1)
        if not len(open_):
            return counts
        if size[0] > self._tile[0] or size[1] > self._tile[1]:
            counts[open_] = self._count_parts(rectangles[open_], size, self._tile)
        else:
            visible = counts[open_, 1] = self._count_visible(rectangles[open_], size, pairs[open_])
            counts[open_, 3:] = torch.stack([visible == 0, visible == pairs[open_]], 1).double()
        return counts

    def _count_visible(self, rectangles: Tensor, size: Size, pairs: Tensor) -> Tensor:
        """Within a tile."""
        if size[0] * size[1] <= _FEW_PAIRS:
            steps = [torch.arange(side, device=self._device).expand(len(rectangles), -1) for side in size]
            return self._count_at(rectangles, *steps)
        probes = torch.tensor(_PROBES, device=self._device)
        steps = [(probes * (self._sides(rectangles, axis, size)[:, None] - 1)).round().long() for axis in (0, 1)]
        share = self._count_at(rectangles, *steps) / len(_PROBES) ** 2
        visible, is_open = share * pairs, (share == 0) | (share == 1)
        if is_open.any():
            visible[is_open] = self._count_parts(rectangles[is_open], size, (1, 1))[:, 1]
        return visible

    def _count_parts(self, rectangles: Tensor, size: Size, smallest: Size) -> Tensor:
        height, width = (max(side // 2, least) for side, least in zip(size, smallest, strict=True))
        corners = itertools.product([0], [0], range(0, size[0], height), range(0, size[1], width))
        parts = rectangles[:, None] + torch.tensor(list(corners), device=self._device)
        exists = (parts[..., 2] < self._extent[0]) & (parts[..., 3] < self._extent[1])
        counts = parts.new_zeros((*exists.shape, 5), dtype=torch.float64)
        counts[exists] = self._count(parts[exists], (height, width))
        return counts.sum(1)

    def _count_at(self, rectangles: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The visible pairs among those rows and columns of each rectangle."""
        cost = rows.shape[1] * columns.shape[1] * (_REPLAY_COST if self._visibility.is_replayed else 1)
        indices = rectangles[:, 0], rectangles[:, 1], rectangles[:, 2, None] + rows, rectangles[:, 3, None] + columns
        counts = []
        for b, h, q, kv in zip(*(x.split(max(_ELEMENTS_AT_ONCE // cost, 1)) for x in indices), strict=True):
            exists = (q < self._extent[0])[:, :, None] & (kv < self._extent[1])[:, None, :]
            q, kv = q.clamp(max=self._extent[0] - 1), kv.clamp(max=self._extent[1] - 1)
            counts.append((self._visibility.of_pairs(b, h, q, kv) & exists).sum((1, 2)))
        return torch.cat(counts).double()

    def _decide(self, rectangles: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """Which are certainly full, and which certainly hidden."""
        inputs = {"b": rectangles[:, 0], "h": rectangles[:, 1]}
        for axis, side in enumerate(("q", "kv")):
            # Rectangles that lie in one line share the ranges of its terms.
            heads, length = self._visibility.problem.heads, self._extent[axis]
            keys = (rectangles[:, 0] * heads + rectangles[:, 1]) * length + rectangles[:, 2 + axis]
            lines, line_of = keys.unique(return_inverse=True)
            line = lines[:, None]
            at = (line % length + torch.arange(size[axis], device=self._device)).clamp(max=length - 1)
            indices = {"b": line // length // heads, "h": line // length % heads, side: at}
            for number, values in enumerate(self._visibility.evaluate(self._bounds.terms[side], indices)):
                inputs[input_name(side, number, "low")] = values.amin(1)[line_of]
                inputs[input_name(side, number, "high")] = values.amax(1)[line_of]
        is_full, is_hidden = self._visibility.evaluate([self._bounds.is_full, self._bounds.is_hidden], inputs)
        return (is_full & self._visibility.is_all_in_graph).expand(len(rectangles)), is_hidden.expand(len(rectangles))

    def _sides(self, rectangles: Tensor, axis: int, size: Size) -> Tensor:
        """The last along an axis may be cut short."""
        return (self._extent[axis] - rectangles[:, 2 + axis]).clamp(max=size[axis])
