"""Our Triton kernels for neighborhoods without a GPU: their boxes, their compilation, and the interpreter."""

import math
import operator

import pytest

from tests.kernels.triton import test_build
from tests.kernels.triton.test_build import ARCHITECTURES, PLAIN, assert_fit, compiled
from unattn.kernels.triton import boxes, tiling
from unattn.problem import Axis, Side

pytestmark = test_build.pytestmark
VIDEO = [(16, 8), (44, 12), (80, 24)]


def neighborhood(axes, **changes):
    axes = tuple(Axis(*axis, *(1, 1, False)[len(axis) - 2 :]) for axis in axes)
    tokens = math.prod(axis.length for axis in axes)
    side = Side("dense", 2, tokens, tokens)
    return PLAIN._replace(q=side, kv=side, neighborhood=axes, **changes)


@pytest.mark.parametrize("holds_keys", [False, True])
@pytest.mark.parametrize(
    ("axes", "most_waste"),
    [
        (VIDEO, 2.3),
        (VIDEO[::-1], 2.3),
        ([(256, 33), (256, 33)], 2.2),
        ([(100_000, 1025)], 1.15),
        ([(30, 18, 6), (48, 24, 8), (80, 24, 8)], 1.001),
    ],
)
def test_boxes_visit_little_beyond_the_windows(axes, most_waste, holds_keys):
    problem = neighborhood(axes, heads_kv=8)
    visited = boxes.lay_out(problem, tiling.Tiles(128, 128, 8, 3), holds_keys).steps * 128 * 128
    visible = problem.sequences * problem.heads * math.prod(length * window for length, window, *_ in axes)
    assert 0.99 < visited / visible < most_waste


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_three_kernels_compile_fit_and_serve_every_grid(arch):
    kernels = compiled(neighborhood(VIDEO), arch)
    assert_fit(kernels, arch)
    others = compiled(neighborhood([(999, 7, 2, 3, True)], heads=3, heads_kv=3), arch)
    assert len(kernels) == 3 and all(map(operator.is_, kernels, others))


def test_hopper_gets_tensor_cores_and_pipelined_vector_loads():
    for kernel in compiled(neighborhood(VIDEO), "sm90"):
        ptx = kernel.runner.asm["ptx"]
        assert "wgmma.mma_async" in ptx and "cp.async.cg.shared.global" in ptx
        assert "ld.global.b16" not in ptx
