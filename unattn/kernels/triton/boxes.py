"""Shapes a neighborhood's tiles into the boxes that visit the fewest pairs of tiles. A box is a run-time value."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from unattn.kernels.triton.arguments import Grid, GridAxis
from unattn.kernels.triton.tiling import Tiles
from unattn.problem import Axis, Problem
from unattn.rounding import ceil_div

_AXES = 3
_UNIT_AXIS = Axis(1, 1, 1, 1, False)
_SAMPLED_BOXES = 32  # of a line that has more; the rest are taken to be like them


class Layout(NamedTuple):
    grid: Grid
    programs: int
    steps: float  # the tiles that all the programs visit


@functools.lru_cache(maxsize=1024)
def lay_out(problem: Problem, tiles: Tiles, holds_keys: bool) -> Layout:
    """For a kernel whose programs each hold a tile of keys, or else of queries, and visit tiles of the other side."""
    axes = (_UNIT_AXIS,) * (_AXES - len(problem.neighborhood)) + problem.neighborhood
    group = problem.heads // problem.heads_kv
    # Heads that share their keys share a tile of queries, which leaves it a smaller box with a smaller reach.
    heads_in_tile = 1 if holds_keys else math.gcd(group, tiles.queries)
    held, visited = (tiles.keys, tiles.queries) if holds_keys else (tiles.queries // heads_in_tile, tiles.keys)
    steps, held_bits, visited_bits = _best_boxes(axes, _bits(held), _bits(visited), holds_keys)

    outer, middle, inner = (
        GridAxis(axis.length, axis.window, axis.stride, axis.dilation, int(axis.causal), axis.lag, *bits)
        for axis, *bits in zip(axes, held_bits, visited_bits, strict=True)
    )
    grid = Grid(outer, middle, inner, problem.heads, group, _bits(heads_in_tile), float(problem.scale))
    boxes = math.prod(axis.dilation * len(_firsts(axis, 1 << bits)) for axis, bits in zip(axes, held_bits, strict=True))
    lanes = problem.sequences * problem.heads // heads_in_tile
    return Layout(grid, boxes * (lanes // group if holds_keys else lanes), steps * lanes)


@functools.lru_cache(maxsize=256)
def _best_boxes(
    axes: tuple[Axis, ...], held_bits: int, visited_bits: int, holds_keys: bool
) -> tuple[float, tuple[int, ...], tuple[int, ...]]:
    """Steps are a product over the axes. Among equals, the longest inner sides win, which are closest in memory."""
    tables = [[_count_steps(axis, held, visited_bits, holds_keys) for held in range(held_bits + 1)] for axis in axes]
    return min(
        (math.prod(table[h][v] for table, h, v in zip(tables, held, visited, strict=True)), held, visited)
        for held, visited in itertools.product(_shares(held_bits), _shares(visited_bits))
    )


def _shares(bits: int) -> list[tuple[int, ...]]:
    return [share for share in itertools.product(range(bits + 1), repeat=_AXES) if sum(share) == bits]


def _count_steps(axis: Axis, held_bits: int, most_visited_bits: int, holds_keys: bool) -> list[float]:
    """The steps that all the held boxes take along one axis, for each side of the visited ones."""
    length, side = ceil_div(axis.length, axis.dilation), 1 << held_bits
    firsts = _firsts(axis, side)
    count = min(len(firsts), _SAMPLED_BOXES)
    sampled = [firsts[(2 * index + 1) * len(firsts) // (2 * count)] for index in range(count)]
    reaches = [_reach(axis, first, min(first + side, length) - 1, length, holds_keys) for first in sampled]
    weight = axis.dilation * len(firsts) / count
    return [weight * sum(ceil_div(reach, 1 << bits) for reach in reaches) for bits in range(most_visited_bits + 1)]


def _reach(axis: Axis, first: int, last: int, length: int, holds_keys: bool) -> int:
    if not holds_keys:
        return axis.keys_seen(last, length).stop - axis.keys_seen(first, length).start
    start = bisect.bisect_right(range(length), first, key=lambda query: axis.keys_seen(query, length).stop)
    return bisect.bisect_right(range(length), last, key=lambda query: axis.keys_seen(query, length).start) - start


def _firsts(axis: Axis, side: int) -> range:
    """Where each box starts on the longest line."""
    return range(0, ceil_div(axis.length, axis.dilation), side)


def _bits(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
