"""Lays a neighborhood's programs out over its grid. The shape of a box is a run-time value."""

import functools
import math
from typing import NamedTuple

from unattn.kernels.boxes import best_boxes, count_boxes, powers_of_two, three_axes
from unattn.kernels.triton.arguments import Grid, GridAxis
from unattn.kernels.triton.tiling import Tiles
from unattn.problem import Problem


class Layout(NamedTuple):
    grid: Grid
    programs: int
    steps: float  # the tiles that all the programs visit


@functools.lru_cache(maxsize=1024)
def lay_out(problem: Problem, tiles: Tiles, holds_keys: bool) -> Layout:
    """For a kernel whose programs each hold a tile of keys, or else of queries, and visit tiles of the other side."""
    axes = three_axes(problem.neighborhood)
    group = problem.heads // problem.heads_kv
    # Heads that share their keys share a tile of queries, which leaves it a smaller box with a smaller reach.
    heads_in_tile = 1 if holds_keys else math.gcd(group, tiles.queries)
    held, visited = (tiles.keys, tiles.queries) if holds_keys else (tiles.queries // heads_in_tile, tiles.keys)
    steps, tile, block = best_boxes(axes, powers_of_two(held), powers_of_two(visited), holds_keys)

    outer, middle, inner = (
        GridAxis(axis.length, axis.window, axis.stride, axis.dilation, int(axis.causal), axis.lag, *bits)
        for axis, *bits in zip(axes, map(_bits, tile), map(_bits, block), strict=True)
    )
    grid = Grid(outer, middle, inner, problem.heads, group, _bits(heads_in_tile), float(problem.scale))
    boxes = count_boxes(axes, tile)
    lanes = problem.sequences * problem.heads // heads_in_tile
    return Layout(grid, boxes * (lanes // group if holds_keys else lanes), steps * lanes)


def _bits(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
