"""Tiles of the Hopper kernels that one block opens and another closes."""

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.targets import DEVICE, forget_plans
from tests.oracle import attend_batch
from tests.test_hopper_kernels import attend, normal
from unattn.backends import hopper
from unattn.kernels.hopper import params, schedule

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
pytestmark += [pytest.mark.usefixtures("room")]
BASE = Case(dtype=torch.bfloat16, q_lens=(790,) * 7, heads=7, sinks=True, lse_grad=True, max_logit=True)
CASES = {
    "plain": BASE,
    "grouped": BASE.but(q_lens=(600,) * 9, heads=12, heads_kv=4, dtype=torch.float16),
    "blind-rows": BASE.but(kv_lens=(420,) * 7, window=(300, 20)),
    "chunk": BASE.but(q_lens=(300,) * 8, kv_lens=(700,) * 8, heads=9, causal=True),
    "reused-sums": BASE.but(q_lens=(520,) * 15, heads=13),
}


@pytest.fixture
def cuts(monkeypatch):
    """Makes cuts cheap enough for small calls, and lists how many each pass was planned with."""
    seen, duration, pack_queue = [], schedule._cut_duration, params._pack_queue
    monkeypatch.setattr(schedule, "_cut_duration", lambda *args: duration(*args) / 1000)
    monkeypatch.setattr(schedule, "_steps_to_load", lambda problem: 0)
    monkeypatch.setattr(params, "_pack_queue", lambda *args: seen.append(args[1].cuts) or pack_queue(*args))
    forget_launches()
    yield seen
    forget_launches()


def forget_launches():
    from unattn.kernels.hopper import forward

    for cached in (hopper._forward, hopper._backward, forward._ending):
        cached.cache_clear()
    forget_plans()


@pytest.mark.parametrize("dim, dim_v", [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("name", CASES)
def test_both_passes(name, dim, dim_v, cuts):
    check(CASES[name].but(dim=dim, dim_v=dim_v), "hopper", DEVICE)
    assert len(cuts) == 2 and all(cuts)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "float", "mask_axes": "hqk"},
        {"mask": "bool", "mask_axes": "bk", "alibi": "bh", "softcap": 3.0},
        {"data": "very_large", "grad": False},
        {"fp8": "qkv", "descale": "heads", "lse_grad": False, "kv_lens": (3000,) * 7},
    ],
    ids=["bias", "key-mask", "huge-scores", "float8"],
)
def test_with_options(options, cuts):
    check(BASE.but(dim=128, **options), "hopper", DEVICE)
    assert cuts and all(cuts)


def test_the_second_rounding_adds_little_error(cuts):
    qkv = [normal(1, 1500, 24, 128) for _ in range(3)]
    wide = [x.detach().double().requires_grad_() for x in qkv]
    right = attend_batch(*wide)[0]
    for got, exact in zip(attend(*qkv), (right, *torch.autograd.grad(right, wide, wide[0].detach())), strict=True):
        assert (got - exact).norm() < 0.004 * exact.norm()
    assert all(cuts)


def test_calls_that_compete_for_the_gpu_repeat_their_results(cuts):
    """Not all of a call's blocks are then running at once. The calls without gradients also take the bare path."""
    qkv = [normal(2, 1100, 19, 64) for _ in range(3)]
    first = attend(*qkv)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 10:
        with torch.cuda.stream(stream):
            plain = [x.detach() for x in qkv]
            results.append((unattn.attention(*plain, backend="hopper"), *attend(*(x.requires_grad_() for x in plain))))
    torch.cuda.synchronize()
    for bare, out, dq, dk, dv in results:
        assert all(map(torch.equal, (bare, out, dk, dv), (first[0], first[0], *first[2:])))
        assert_close(dq, first[1])
    assert all(cuts)


def test_a_graph_replays(cuts):
    qkv = [normal(2, 1100, 19, 64).detach() for _ in range(3)]
    expected, graph = unattn.attention(*qkv, backend="hopper"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = unattn.attention(*qkv, backend="hopper")
    for _ in range(3):
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)
    assert all(cuts)
