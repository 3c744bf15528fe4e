"""Shapes a neighborhood's tiles, and the blocks that they visit, into the boxes that take the fewest steps."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from unattn.problem import Axis
from unattn.rounding import ceil_div

AXES = 3
_UNIT_AXIS = Axis(1, 1, 1, 1, False)
_SAMPLED_BOXES = 32  # of a line that has more; the rest are taken to be like them

Sides = tuple[int, ...]  # of a box, the outermost first


class Boxes(NamedTuple):
    steps: float  # that all the tiles of one head take
    tile: Sides
    block: Sides


def three_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return (_UNIT_AXIS,) * (AXES - len(axes)) + axes


def powers_of_two(size: int) -> list[Sides]:
    """Every box of that size."""
    sides = [1 << bits for bits in range(size.bit_length())]
    return [box for box in itertools.product(sides, repeat=AXES) if math.prod(box) == size]


def boxes_on_a_line(axis: Axis, side: int) -> int:
    return ceil_div(axis.length, axis.dilation * side)


def count_boxes(axes: Iterable[Axis], sides: Sides) -> int:
    return math.prod(axis.dilation * boxes_on_a_line(axis, side) for axis, side in zip(axes, sides, strict=True))


def best_boxes(
    axes: tuple[Axis, ...], tiles: list[Sides], blocks: list[Sides], holds_keys: bool, is_aligned: bool = False,
    overhead: float = 0,
) -> Boxes:  # fmt: skip
    """A tile costs `overhead` steps more. An aligned block begins at a multiple of its side.

    Steps are a product over the axes. Among equals, the longest inner sides win, which are closest in memory.
    """
    count_steps = functools.cache(functools.partial(_count_steps, holds_keys=holds_keys, is_aligned=is_aligned))
    return min(
        Boxes(math.prod(map(count_steps, axes, tile, block)) + fixed, tile, block)
        for tile in tiles
        for fixed in [overhead * count_boxes(axes, tile)]
        for block in blocks
    )


def _count_steps(axis: Axis, tile_side: int, block_side: int, holds_keys: bool, is_aligned: bool) -> float:
    """Of all the tiles along one axis."""
    reaches = _sample_reaches(axis, tile_side, holds_keys)
    steps = sum(ceil_div(len(reach) + is_aligned * reach.start % block_side, block_side) for reach in reaches)
    return steps * axis.dilation * boxes_on_a_line(axis, tile_side) / len(reaches)


@functools.lru_cache(maxsize=1024)
def _sample_reaches(axis: Axis, side: int, holds_keys: bool) -> list[range]:
    length, boxes = ceil_div(axis.length, axis.dilation), boxes_on_a_line(axis, side)
    count = min(boxes, _SAMPLED_BOXES)
    firsts = [(2 * index + 1) * boxes // (2 * count) * side for index in range(count)]
    return [_reach(axis, first, min(first + side, length) - 1, length, holds_keys) for first in firsts]


def _reach(axis: Axis, first: int, last: int, length: int, holds_keys: bool) -> range:
    if not holds_keys:
        return range(axis.keys_seen(first, length).start, axis.keys_seen(last, length).stop)
    start = bisect.bisect_right(range(length), first, key=lambda query: axis.keys_seen(query, length).stop)
    return range(start, bisect.bisect_right(range(length), last, key=lambda query: axis.keys_seen(query, length).start))
