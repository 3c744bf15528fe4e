"""The Triton that is printed for a function computes what torch does. These need a GPU or the interpreter."""

import functools

import pytest
import torch

from tests.harness.random_functions import draw_captures, draw_source, function_of
from tests.harness.targets import DEVICE
from tests.kernels.triton import test_kernels
from tests.mods.test_graphs import trace
from unattn.device import describe_device

pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
from tests.kernels.triton import printed
from tests.kernels.triton.printed import HEAD, OF_FLOATS, OF_INTEGERS, SEQUENCE, Tile
from unattn.kernels.triton import functions

pytestmark = test_kernels.pytestmark
TILES = (
    Tile(range(16), range(32)),
    Tile(range(5, 37), range(16), keys_are_rows=True),
    Tile(range(24, 40), range(32), keys_are_rows=True),
    Tile(range(2**29 - 32, 2**29), range(1000, 1016)),
)
SEEDS = range(60)


def run(argument, function, tile, scores=None, grad=None):
    kernel, captures = printed.build(argument, function, tile, describe_device(DEVICE))
    scores = normal(tile) if scores is None else scores
    return printed.run(kernel, captures, tile, scores, normal(tile) if grad is None else grad)


def normal(tile):
    return torch.randn(len(tile.queries), len(tile.keys), device=DEVICE)


def indices(tile):
    b, h, q, kv = (torch.tensor(x, device=DEVICE) for x in (SEQUENCE, HEAD, tile.queries, tile.keys))
    return torch.broadcast_tensors(b, h, q[:, None], kv)


def check_score(function, learned, tile, name, tolerance):
    scores, grad = normal(tile).requires_grad_(), normal(tile)
    right = function(scores, *indices(tile))
    right_grads = torch.autograd.grad(right, [scores, *learned], grad, materialize_grads=True)
    modified, grad_scores, sums = run("score_mod", function, tile, scores, grad)
    ours = [modified, grad_scores, *(sums.get(id(x), torch.zeros_like(x)) for x in learned)]
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    close(ours, [right.detach(), *right_grads], msg=lambda text: f"{name}\n{text}")


def test_random_masks_and_their_bounds():
    decided = []
    for seed in SEEDS:
        source, tile = draw_source(seed, "mask_mod"), TILES[seed % len(TILES)]
        function = function_of(source, draw_captures(DEVICE))
        if trace("mask_mod", function)[0].mask is None:
            continue
        (visible, verdicts, _), right = run("mask_mod", function, tile), function(*indices(tile))
        assert torch.equal(visible, right.float()), source
        verdicts = verdicts[0, : printed.COLUMNS.value]
        share = right[:2].float().unflatten(1, (len(verdicts), -1)).mean((0, 2))
        assert (share[verdicts == 1] == 1).all() and (share[verdicts == -1] == 0).all(), source
        decided.append(verdicts.abs().mean())
    assert sum(decided) / len(decided) > 0.5


def test_random_scores_and_their_gradients():
    for seed in SEEDS:
        source, captures = draw_source(seed, "score_mod"), draw_captures(DEVICE)
        learned = [captures[name].requires_grad_() for name in ("floats", "table", "scalar")]
        check_score(function_of(source, captures), learned, TILES[seed % len(TILES)], source, 2e-3)


@pytest.mark.parametrize("state", ["empty", "damaged", "unwritable"])
def test_the_cache_gets_the_source_and_cannot_break_it(state, cache):
    def is_right():
        functions.functions_of.cache_clear(), functions._load.cache_clear()
        visible = run("mask_mod", lambda b, h, q, kv: q < 2 * kv, TILES[0])[0]
        _, _, q, kv = indices(TILES[0])
        return torch.equal(visible, (q < 2 * kv).float())

    if state == "unwritable":
        cache.touch()  # which stops even a superuser
    if state == "damaged":
        assert is_right()
        next(cache.glob("triton/*")).write_text("raise SystemExit")
    assert is_right()
    assert ["def is_visible" in path.read_text() for path in cache.glob("triton/*")] == [True] * cache.is_dir()


@pytest.mark.parametrize("tile", TILES, ids=range(len(TILES)))
@pytest.mark.parametrize(
    "index", ["(q - kv).clamp(-9, 9)", "(kv - q + h) % 50", "(q + kv) % 50", "(q + kv) // 2**30", "q % 50", "kv // 99"]
)
def test_every_way_to_sum_a_gradient(index, tile):
    table = torch.randn(50, 3, device=DEVICE).T.requires_grad_()
    function = function_of(f"lambda score, b, h, q, kv: score * table[h, {index}]", {"table": table})
    check_score(function, [table], tile, index, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16, torch.int64], ids=str)
def test_every_operation_is_precise_where_no_score_is_involved(dtype):
    tile = TILES[0]
    values = normal(tile).to(dtype) if dtype.is_floating_point else (normal(tile) * 99).to(dtype)
    for expression in OF_FLOATS if dtype.is_floating_point else OF_INTEGERS:
        source = f"lambda score, b, h, q, kv: (lambda x, i: {expression})(*[values[q, kv]] * 2).float()"
        function = function_of(source, {"values": values})
        got, right = run("score_mod", function, tile)[0], function(None, *indices(tile))
        torch.testing.assert_close(got, right, rtol=1e-6, atol=1e-7, msg=lambda text, name=expression: name + text)
