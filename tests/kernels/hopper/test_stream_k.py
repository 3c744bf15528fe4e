"""Stream-K: tiles of the Hopper kernels that one block begins and another ends."""

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, forget_plans
from tests.kernels.hopper.test_kernels import attend, normal
from unattn.kernels.cuda.sm90 import cost_model, forward_schedule, params
from unattn.kernels.cuda.sm90.backward_cost import BackwardCost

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
def stream_k_tiles(monkeypatch):
    """Makes stream-K cheap enough for small calls, and lists how many such tiles each pass was planned with."""
    seen, duration, set_order = [], cost_model.stream_k_duration, params._set_order
    backward_duration = BackwardCost.with_stream_k
    monkeypatch.setattr(forward_schedule, "stream_k_duration", lambda *args: duration(*args) / 1000)
    monkeypatch.setattr(BackwardCost, "with_stream_k", lambda cost: backward_duration(cost) / 1000)
    monkeypatch.setattr(forward_schedule, "_steps_to_load", lambda problem: 0)
    monkeypatch.setattr(params, "_set_order", lambda *args: seen.append(args[2].stream_k_tiles) or set_order(*args))
    forget_launches()
    yield seen
    forget_launches()


def forget_launches():
    from unattn.kernels.cuda.sm90 import backward, forward

    for cached in (forward.bind, forward._setup, backward._bind, backward._setup):
        cached.cache_clear()
    forget_plans()


@pytest.mark.parametrize("dim, dim_v", [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("name", CASES)
def test_both_passes(name, dim, dim_v, stream_k_tiles):
    check(CASES[name].but(dim=dim, dim_v=dim_v), "hopper", DEVICE)
    assert len(stream_k_tiles) == 2 and all(stream_k_tiles)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "float", "mask_axes": "hqk"},
        {"mask": "bool", "mask_axes": "bk", "alibi": "bh", "softcap": 3.0, "q_lens": (760,) * 7},  # too small for lists
        {"data": "very_large", "grad": False},
        {"fp8": "qkv", "descale": "heads", "lse_grad": False, "kv_lens": (3000,) * 7},
    ],
    ids=["bias", "key-mask", "huge-scores", "float8"],
)
def test_with_options(options, stream_k_tiles):
    check(BASE.but(dim=128, **options), "hopper", DEVICE)
    assert stream_k_tiles and all(stream_k_tiles)


def test_the_second_rounding_adds_little_error(stream_k_tiles):
    qkv = [normal(1, 1500, 24, 128) for _ in range(3)]
    wide = [x.detach().double().requires_grad_() for x in qkv]
    right = attend_batch(*wide)[0]
    for got, exact in zip(attend(*qkv), (right, *torch.autograd.grad(right, wide, wide[0].detach())), strict=True):
        assert (got - exact).norm() < 0.004 * exact.norm()
    assert all(stream_k_tiles)


def test_calls_that_compete_for_the_gpu_repeat_their_results(stream_k_tiles):
    """Not all of a call's blocks are then running at once. Calls without gradients go straight to the kernel."""
    qkv = [normal(2, 1100, 19, 64) for _ in range(3)]
    first = attend(*qkv)
    torch.cuda.synchronize()
    results = []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 10:
        with torch.cuda.stream(stream):
            plain = [x.detach() for x in qkv]
            results.append((unattn.attention(*plain, backend="hopper"), *attend(*(x.requires_grad_() for x in plain))))
    torch.cuda.synchronize()
    for repeated, out, dq, dk, dv in results:
        assert all(map(torch.equal, (repeated, out, dk, dv), (first[0], first[0], *first[2:])))
        assert_close(dq, first[1])
    assert all(stream_k_tiles)


def test_a_graph_replays(stream_k_tiles):
    qkv = [normal(2, 1100, 19, 64).detach() for _ in range(3)]
    expected, graph = unattn.attention(*qkv, backend="hopper"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = unattn.attention(*qkv, backend="hopper")
    for _ in range(3):
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)
    assert all(stream_k_tiles)
