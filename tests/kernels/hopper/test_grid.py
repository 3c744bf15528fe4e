"""How the Hopper kernels cut a neighborhood's grid. None of this needs a GPU."""

import math

import pytest

from tests.conformance.test_neighborhood import random_call
from unattn.kernels.cuda.sm90.grid import cut_grid, grid_refusals
from unattn.problem import Axis

VIDEO = tuple(Axis(length, window, 1, 1, False) for length, window in [(16, 8), (44, 12), (80, 24)])
SLIDING_TILES = (Axis(30, 18, 6, 1, False), Axis(48, 24, 8, 1, False), Axis(80, 24, 8, 1, False))


@pytest.mark.parametrize("rows, backward", [(192, False), (128, True)])
@pytest.mark.parametrize("axes, most_waste", [(VIDEO, 2.5), (SLIDING_TILES, 1.001)])
def test_boxes_visit_little_beyond_the_windows(axes, most_waste, rows, backward):
    steps, _ = cut_grid(axes, rows, 64, backward)
    tiles = math.prod(axis.length for axis in axes) / rows
    visible = tiles * math.prod(axis.window for axis in axes) / 64
    assert 0.99 < (steps - 4 * tiles) / visible < most_waste  # less each tile's overhead


@pytest.mark.parametrize("backward", [False, True])
def test_every_box_fits_its_buffer_and_tma(backward):
    grids = [tuple(map(Axis, *random_call(seed, 100_000))) for seed in range(24)]
    taken = [axes for axes in grids if not grid_refusals(axes)]
    assert 12 < len(taken) < len(grids)
    for axes in taken:
        _, (tile, block) = cut_grid(axes, 128, 64, backward)
        assert math.prod(block.sides) == 64 and (128 if backward else 1) <= math.prod(tile.sides) <= 128
        for box in (tile, block):
            assert all(side * axis.dilation <= 256 for side, axis in zip(box.sides, box.axes, strict=True))
