"""The host's half of csrc/common/neighborhood.cuh: the boxes into which a neighborhood's grid is cut."""

import functools
import itertools
import math
from typing import NamedTuple

from unattn.kernels.boxes import Sides, best_boxes, count_boxes, powers_of_two, three_axes
from unattn.problem import Axis, Problem
from unattn.rounding import ceil_div

_LONGEST_BOX, _LARGEST_DILATION = 256, 8  # that TMA takes; the first counts the tokens that dilation skips
_WIDEST_WINDOW = 8192  # so that the queries that see a tile can be counted in 15 bits
_FEW_KEYS, _NARROW_HEAD = 512, 32
_TILE_OVERHEAD = 256  # in tokens of a mainloop


class GridBox(NamedTuple):
    axes: tuple[Axis, ...]  # three
    sides: Sides

    @property
    def in_grid(self) -> int:
        return count_boxes(self.axes, self.sides)


class GridCut(NamedTuple):
    tile: GridBox
    block: GridBox


def grid_refusals(axes: tuple[Axis, ...]) -> list[str]:
    reasons, most = [], _LARGEST_DILATION if len(axes) > 1 else _LONGEST_BOX // 128
    if (dilation := max(axis.dilation for axis in axes)) > most:
        reasons.append(f"takes a dilation of up to {most} on a {len(axes)}-D grid, not {dilation}")
    if (window := max(axis.window for axis in axes)) > _WIDEST_WINDOW:
        reasons.append(f"takes a neighborhood of up to {_WIDEST_WINDOW} keys along an axis, not {window}")
    return reasons


def has_little_work(problem: Problem) -> bool:
    """Whether finding a tile's boxes and masks takes longer than its products."""
    keys = math.prod(axis.window for axis in problem.neighborhood)
    return keys <= _FEW_KEYS and max(problem.dim, problem.dim_v) <= _NARROW_HEAD


@functools.lru_cache(maxsize=256)
def cut_grid(axes: tuple[Axis, ...], rows: int, columns: int, backward: bool) -> tuple[float, GridCut]:
    """For tiles of so many rows and blocks of so many columns. Also gives the steps of one head."""
    axes = three_axes(axes)

    def fitting(boxes: list[Sides]) -> list[Sides]:
        return [
            box for box in boxes if all(side * x.dilation <= _LONGEST_BOX for side, x in zip(box, axes, strict=True))
        ]

    # A backward tile sums over its rows, so it must load them all.
    tiles = fitting(powers_of_two(rows) if backward else _boxes_up_to(axes, rows))
    best = best_boxes(axes, tiles, fitting(powers_of_two(columns)), backward, backward, _TILE_OVERHEAD / columns)
    return best.steps, GridCut(GridBox(axes, best.tile), GridBox(axes, best.block))


def _boxes_up_to(axes: tuple[Axis, ...], rows: int) -> list[Sides]:
    """With round sides, or ones that suit the stride or the length. None could be twice as large."""
    choices = []
    for axis in axes:
        length = ceil_div(axis.length, axis.dilation)
        longest = min(rows, length, _LONGEST_BOX // axis.dilation)
        sides = {length, ceil_div(length, 2), *(x << bits for x in (1, 3, axis.stride) for bits in range(8))}
        choices.append(sorted({min(side, longest) for side in sides}))
    boxes = [box for box in itertools.product(*choices) if math.prod(box) <= rows]
    largest = max(map(math.prod, boxes))
    return [box for box in boxes if 2 * math.prod(box) > largest]
