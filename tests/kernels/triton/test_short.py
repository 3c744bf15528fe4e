"""The kernels for many short sequences. They need a Hopper GPU or the interpreter."""

import math

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, forget_plans, problem_of
from unattn.kernels.triton import variant

pytestmark = pytest.mark.skipif(
    "triton" not in unattn.supported_backends(DEVICE) or (ON_GPU and not unattn.is_hopper()),
    reason="needs Triton and a Hopper GPU; without one, test_interpreted.py runs this under the interpreter",
)
COUNT = 67 if ON_GPU else 3


def short(queries, keys=None, **options):
    lengths = {"q_lens": (queries,) * COUNT, "kv_lens": keys and (keys,) * COUNT}
    return Case(**lengths | {"heads": 2, "dim": 32, "dtype": DTYPE} | options)


LEARNED = {"mask": "float", "mask_grad": True}
CASES = {
    "windows": short(49, **LEARNED, mask_axes="hqk"),
    "windows-grouped": short(17, 33, **LEARNED, mask_axes="qk", heads=4, heads_kv=2, causal=True, lse_grad=True),
    "shifted-windows": short(49, **LEARNED, layout="bhsd"),
    "frames": short(16, dim=64, lse=False, strides="permuted"),
    "frames-peaked": short(14, dim=64, data="peaked", causal=True),
    "frames-very-negative": short(11, dim=64, data="very_negative"),
    "frames-grouped": short(3, 7, dim=64, heads=6, heads_kv=2, window=(2, 1), strides="stepped", lse_grad=True),
    "unseen-rows": short(16, 5, dim=64, causal=True, grad_strides="broadcast"),
    "odd-dims": short(25, dim=72, dim_v=40, data="peaked", dtype=torch.float16),
    "key-mask": short(60, 20, mask="bool", mask_axes="bk", dim=128, scale=-0.2, dtype=torch.float16),
    "bool-mask": short(32, 64, mask="bool", mask_axes="qk", dim=80, dtype=torch.float16),
    "aligned-bias": short(64, **LEARNED, mask_axes="hqk", dim=64, data="peaked"),
    "key-bias": short(20, **LEARNED, mask_axes="k", dtype=torch.float32),
    "float32": short(49, **LEARNED, mask_axes="hqk", dtype=torch.float32, data="peaked"),
    "everything": short(25, **LEARNED, mask_axes="bqk", heads_kv=1, softcap=4.0, alibi="bh", dropout=0.25, dim=16),
}


@pytest.fixture
def few_programs(monkeypatch):
    """So that each loops, and some more often than others. The interpreter is too slow for many sequences."""
    monkeypatch.setattr("unattn.kernels.triton.short.passes.multiprocessors", lambda device: 4)
    monkeypatch.setattr("unattn.kernels.triton.short.passes.WARPS_PER_MULTIPROCESSOR", 8 if ON_GPU else 2)
    monkeypatch.setattr(variant, "MANY_SEQUENCES", COUNT)
    yield
    variant.variant_of.cache_clear()
    forget_plans()


@pytest.mark.parametrize("name", CASES)
def test_case(name, few_programs):
    call = Call(CASES[name], DEVICE, blank=True)
    assert variant.short_tile_of(problem_of(*call.args, **call.kwargs))
    check(CASES[name], "triton", DEVICE)


def test_a_nan_stays_in_its_sequence(few_programs):
    qkv = torch.randn(3, COUNT, 11, 2, 64, dtype=DTYPE, device=DEVICE)
    qkv[:, 1] = math.nan
    out = unattn.attention(*qkv.requires_grad_(), backend="triton")
    (grads,) = torch.autograd.grad(out, qkv, torch.ones_like(out))
    for result in (out, *grads):
        assert result[1].isnan().all() and result[0].isfinite().all() and result[2:].isfinite().all()


@pytest.mark.gpu
def test_auto_picks_them_and_their_gradients_repeat():
    qkv = torch.randn(3, 2000, 49, 4, 32, dtype=DTYPE, device=DEVICE, requires_grad=True)
    bias = torch.randn(1, 4, 49, 49, dtype=DTYPE, device=DEVICE, requires_grad=True)
    choice = unattn.explain(*qkv, attn_mask=bias)
    assert (choice.backend, choice.backward_backend) == ("triton", "triton")
    first, second, right = (
        torch.autograd.grad(unattn.attention(*qkv, attn_mask=bias, backend=backend).float().square().sum(), (qkv, bias))
        for backend in ("auto", "auto", "math")
    )
    for one, other, expected in zip(first, second, right, strict=True):
        assert torch.equal(one, other) and (one - expected).norm() < 0.01 * expected.norm()
