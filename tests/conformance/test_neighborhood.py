"""Every backend that takes a neighborhood, against the definition."""

import functools
import inspect
import math
import random

import pytest
import torch

from tests.harness.checker import assert_close, poisoned_memory, skipping_what_the_build_lacks
from tests.harness.neighborhood_oracle import attend_neighborhood, keys_of, visibility
from tests.harness.running import results_of
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, targets
from unattn.backends.math import groups
from unattn.backends.math import neighborhood as math_neighborhood
from unattn.frontend.neighborhood import neighborhood_attention, read_neighborhood_call
from unattn.ops.normalise import normalise

# length, window, stride, dilation, causal -> the keys of each query
DEFINITION = {
    (6, 4, 1, 1, False): "0123 0123 0123 1234 2345 2345",
    (7, 3, 2, 1, False): "012 012 234 234 456 456 456",
    (7, 3, 2, 1, True): "0 01 12 123 34 345 456",
    (7, 3, 1, 2, False): "024 135 024 135 246 135 246",
}
# the grid, then window_size, stride, dilation and is_causal
GRIDS = {
    "line": ((75,), 9),
    "wide-even-window": ((90,), 70),
    "blocks": ((48,), 16, 16),
    "ragged-last-stride": ((53,), 10, 4),
    "causal-strides": ((53,), 40, 3, 1, True),
    "a-short-line-ends-a-box-early": ((65,), 5, 1, 2),
    "largest-dilation": ((15,), 3, 1, 5, True),
    "image": ((9, 11), (3, 4)),
    "whole-rows": ((7, 10), (3, -1)),
    "each-row-alone": ((5, 12), (1, 5)),
    "causal-on-whole-axes": ((6, 7), -1, 1, 1, True),
    "video": ((4, 5, 6), (2, 3, 4), 1, 1, (True, False, False)),
    "everything": ((5, 7, 4), (2, 3, 3), (2, 1, 3), (2, 2, 1), (False, True, False)),
    **({"sliding-tiles": ((12, 24, 32), (6, 16, 16), (6, 8, 16))} if ON_GPU else {}),
    "an-axis-of-one": ((5, 1, 9), (3, -1, 3)),
}
OPERANDS = {
    "gqa": {"batch": 2, "heads": 4, "heads_kv": 2},
    "groups-of-six": {"heads": 6, "heads_kv": 1},
    "odd-dims": {"dim": 20, "dim_v": 35},
    "wide-dims": {"dim": 192, "dim_v": 136},
    "scale": {"scale": 0.3},
    "negative-scale": {"scale": -0.3},
    "zero-scale": {"scale": 0.0},
    **{str(dtype): {"dtype": dtype} for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
}


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        usable = targets(metafunc.config.getoption("backend"))
        able = [each for each in usable if not each.kernel or "neighborhood" in each.kernel.features]
        metafunc.parametrize("target", able, ids=str)


def make_qkv(grid, batch=1, heads=1, heads_kv=None, dim=32, dim_v=None, dtype=DTYPE):
    shapes = (heads, dim), (heads_kv or heads, dim), (heads_kv or heads, dim_v or dim)
    return [torch.randn(batch, *grid, *shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]


def problem_of(*args, **kwargs):
    bound = inspect.signature(neighborhood_attention).bind(*args, **kwargs)
    bound.apply_defaults()
    return normalise(*read_neighborhood_call(**bound.arguments)[:2])[0]


def attend(target, *args, **kwargs):
    if refusals := target.refusals(problem_of(*args, **kwargs)):
        pytest.skip(f"{target} {refusals[0]}")
    with target.alone(), skipping_what_the_build_lacks():
        return neighborhood_attention(*args, backend=target.name, **kwargs)


def check(target, qkv, *args, scale=None):
    """The output, the LSE, and the gradients that flow back from both."""
    with poisoned_memory(qkv):
        got = results_of(functools.partial(attend, target), *qkv, *args, scale=scale, return_lse=True)
    right = results_of(attend_neighborhood, *(x.detach().double().requires_grad_() for x in qkv), *args, scale=scale)
    dtype = qkv[0].dtype
    assert [x.dtype for x in got] == [dtype, torch.promote_types(dtype, torch.float32), dtype, dtype, dtype]
    for name, result, expected in zip(("out", "lse", "dq", "dk", "dv"), got, right, strict=True):
        assert_close(result, expected, f"{name} of {tuple(qkv[0].shape)} with {args}", dtype)


def keys_shown(target, grid, *args):
    """bool [queries, keys]. With equal scores, one-hot values show which keys each query sees."""
    tokens = math.prod(grid)
    value = torch.eye(tokens, max(tokens, 32), device=DEVICE, dtype=DTYPE).view(1, *grid, 1, -1)
    zeros = torch.zeros_like(value)
    return attend(target, zeros, zeros, value, *args).reshape(tokens, -1)[:, :tokens].cpu() != 0


@pytest.mark.parametrize("axis", DEFINITION, ids=str)
def test_the_definitions_examples(target, axis):
    expected = [list(map(int, keys)) for keys in DEFINITION[axis].split()]
    assert [keys_of(index, *axis) for index in range(axis[0])] == expected
    assert [row.nonzero()[:, 0].tolist() for row in keys_shown(target, axis[:1], *axis[1:])] == expected


def test_a_window_shifts_inward_at_borders_and_corners(target):
    shown = keys_shown(target, (8, 8), (3, 4)).view(8, 8, 8, 8)
    assert (shown.sum((2, 3)) == 12).all()
    assert shown[0, 0, :3, :4].all() and shown[7, 7, 5:, 4:].all() and shown[4, 4, 3:6, 2:6].all()
    assert torch.equal(shown.view(64, 64), visibility((8, 8), (3, 4)))


@pytest.mark.parametrize("name", GRIDS)
def test_grid(target, name):
    grid, *args = GRIDS[name]
    check(target, make_qkv(grid), *args)


@pytest.mark.parametrize("name", OPERANDS)
def test_operands(target, name):
    options = dict(OPERANDS[name])
    scale = options.pop("scale", None)
    check(target, make_qkv((5, 7), **options), (3, 4), scale=scale)


def random_call(seed, tokens):
    """A grid of up to `tokens` tokens, and its arguments. The first window hides a key and shows two."""
    draw, axes = random.Random(seed), []
    count = 1 + seed % 3
    for index in range(count):
        length = draw.randint(3, round(tokens ** (1 / count)))
        dilation = draw.choice([1, draw.randint(1, min(4, length // 2))])
        window = draw.randint(2, min(length // dilation, length - (index == 0)))
        axes.append((length, window, draw.choice([1, draw.randint(1, window)]), dilation, draw.random() < 0.3))
    return list(zip(*axes, strict=True))


@pytest.mark.parametrize("seed", range(60 if ON_GPU else 6))
def test_random_grid(target, seed):
    grid, *args = random_call(seed, 4096 if ON_GPU else 125)
    heads, heads_kv = random.Random(seed).choice([(1, 1), (2, 1), (2, 2)])
    check(target, make_qkv(grid, heads=heads, heads_kv=heads_kv, dim=(64, 128)[seed % 2] if ON_GPU else 16), *args)


def test_any_strides(target):
    heads_first = torch.randn(1, 2, 6, 5, 32, device=DEVICE, dtype=DTYPE).movedim(1, 3)
    transposed = torch.randn(1, 5, 6, 2, 33, device=DEVICE, dtype=DTYPE).transpose(1, 2)[..., 1:]
    expanded = torch.randn(1, 6, 5, 1, 64, device=DEVICE, dtype=DTYPE)[..., ::2].expand(1, 6, 5, 2, 32)
    check(target, [x.requires_grad_() for x in (heads_first, transposed, expanded)], 3)


@pytest.mark.parametrize("returned", ["out", "lse"])
def test_the_gradient_of_one_result_alone(target, returned):
    qkv = make_qkv((6, 5))
    results = attend(target, *qkv, 3, return_lse=True) if returned == "lse" else [attend(target, *qkv, 3)]
    right = attend_neighborhood(*qkv, 3)[returned == "lse"]
    grads = (torch.autograd.grad(x.sum(), qkv[:2]) for x in (results[-1], right))
    for got, expected in zip(*grads, strict=True):
        assert_close(got, expected)


def test_distant_keys_are_never_read(target):
    if target.name not in ("math", "triton", "hopper"):
        pytest.skip("a promise of our own backends")
    far = 4096 if ON_GPU else 200  # beyond any one box
    qkv = [x.detach() for x in make_qkv((2, far + 20), dim=8)]
    right, _ = attend_neighborhood(*(x[:, :, :32] for x in qkv), (2, 5))
    qkv[1][:, :, far:-1] = qkv[2][:, :, far:-1] = math.nan
    out = attend(target, *qkv, (2, 5))
    assert_close(out[:, :, :16], right[:, :, :16])
    assert out[:, :, far:].isnan().all()


def test_gradients_repeat_under_torchs_deterministic_flag(target):
    qkv = make_qkv((24, 24) if ON_GPU else (5, 5), heads=2, heads_kv=1)
    torch._C._set_deterministic_algorithms(True)  # the public setter would import the compiler
    try:
        assert "deterministic" in problem_of(*qkv, 4).features
        first, second = (results_of(functools.partial(attend, target), *qkv, 4) for _ in range(2))
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert all(x.any() and torch.equal(x, y) for x, y in zip(first, second, strict=True))


def test_math_with_many_boxes_of_many_tiles(target, monkeypatch):
    if target.name != "math":
        pytest.skip("sets the size of math's tiles")
    for module in (groups, math_neighborhood):
        monkeypatch.setattr(module, "tile_budget", lambda device: 64 * 64)
    check(target, make_qkv((23, 30), batch=2, dim=8, dtype=torch.float64), (11, 20), (1, 3), (2, 1), (True, False))
    for seed in range(100, 130):
        grid, *args = random_call(seed, 300)
        check(target, make_qkv(grid, dim=4, dtype=torch.float64), *args)
