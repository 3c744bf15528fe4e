"""Paths through our Triton kernels that the conformance suite does not aim at. They need a GPU or the interpreter."""

import math

import pytest
import torch

import unattn
from tests.conformance.test_wrong_lengths import CORRUPTIONS
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, problem_of
from unattn.backends.triton import Triton
from unattn.problem import Inputs

pytestmark = pytest.mark.skipif(
    "triton" not in unattn.supported_backends(DEVICE),
    reason="needs Triton and a GPU; without one, test_interpreted.py runs this under the interpreter",
)
ONE_HEAD = Case(q_lens=(40,), heads=1, dtype=DTYPE)
CASES = {
    "split-decode": ONE_HEAD.but(
        q_lens=(1,) * 3, kv_lens=(1030, 0, 70), kv_form="padded", heads=2, heads_kv=1, sinks=True, max_logit=True,
        grad=False,
    ),
    "split-prefill": ONE_HEAD.but(
        q_lens=(20, 3), kv_lens=(530, 9), q_form="gapped", kv_form="packed", causal=True, sinks=True, grad=False
    ),
    "split-key-gradients": ONE_HEAD.but(q_lens=(530,), kv_lens=(9,), kv_form="padded", causal=True, align="top_left"),
    "latent-decode": ONE_HEAD.but(
        q_lens=(1, 1), kv_lens=(70, 9), kv_form="paged", heads=16, heads_kv=1, dim=576, dim_v=512
    ),
    "two-sweeps-of-two-parts": ONE_HEAD.but(dim=192, dim_v=136, causal=True),
    "two-level-search": ONE_HEAD.but(q_lens=(3, *(0,) * 510, 20, 0, 2), q_form="packed", grad=False),
    "gradient-of-a-key-mask": ONE_HEAD.but(q_lens=(70, 70), heads=2, mask="float", mask_axes="k", mask_grad=True),
    "gradient-of-a-query-mask": ONE_HEAD.but(q_lens=(70,), mask="float", mask_axes="bq", mask_grad=True, lse_grad=True),
    "fp8-rows-of-half-a-vector": ONE_HEAD.but(fp8="kv", dim=24, descale="heads"),
}  # fmt: skip


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


@pytest.mark.parametrize("name", CASES)
def test_path(name):
    check(CASES[name], "triton", DEVICE)


def test_auto_never_picks_the_interpreter():
    chosen = unattn.explain(*(normal(1, 40, 1, 64).float() for _ in range(3)), softcap=2.0).backend
    assert (chosen == "triton") == ON_GPU


def test_tiles_that_a_key_mask_hides_are_never_read():
    query, key, value = normal(1, 20, 1, 64), normal(1, 512, 1, 64), normal(1, 512, 1, 64)
    shown = torch.zeros(512, dtype=torch.bool, device=DEVICE)
    shown[133:380] = True
    small = [x.detach().double().requires_grad_() for x in (query, key, value)]
    right, _ = attend_batch(*small, mask=shown[None])
    for hidden in (slice(128), slice(384, None)):
        key[:, hidden] = value[:, hidden] = math.nan
    qkv = [x.requires_grad_() for x in (query, key, value)]
    out, upstream = unattn.attention(*qkv, attn_mask=shown, backend="triton"), normal(*query.shape)
    assert_close(out, right)
    grads = torch.autograd.grad(out, qkv, upstream), torch.autograd.grad(right, small, upstream.double())
    for got, expected in zip(*grads, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"scale": -0.3}], ids=str)
def test_huge_scores_give_the_mean_across_uneven_splits(options):
    query, key = (torch.full((1, length, 1, 64), 133120.0, device=DEVICE, dtype=DTYPE) for length in (1, 530))
    value = torch.linspace(0, 1, 530, device=DEVICE, dtype=DTYPE)[None, :, None, None].expand_as(key)
    out = unattn.attention(query, key, value, backend="triton", **options)
    assert_close(out, value.double().mean(1, keepdim=True))


def test_every_e4m3_value_is_read_exactly():
    value = torch.arange(256, device=DEVICE).to(torch.uint8).view(torch.float8_e4m3fn).view(1, 1, 2, 128)
    out = unattn.attention(normal(1, 1, 2, 128), torch.zeros_like(value), value, backend="triton")
    torch.testing.assert_close(out, value.to(DTYPE), rtol=0, atol=0, equal_nan=True)


def test_dropout_is_independent_between_neighbours():
    zeros = torch.zeros(2, 64, 2, 64, device=DEVICE, dtype=DTYPE)
    identity = torch.eye(64, device=DEVICE, dtype=DTYPE)[None, :, None].expand(2, 64, 1, 64)
    signs = torch.where(
        unattn.attention(zeros, zeros[:, :, :1], identity, dropout_p=0.5, backend="triton") > 0, 1.0, -1
    )
    down = signs * signs.roll(1, 1)
    for product in (signs, *(signs * signs.roll(1, axis) for axis in range(4)), down * down.roll(1, 3)):
        assert product.mean().abs() < 6 / math.sqrt(signs.numel())


@pytest.mark.parametrize("kv_form", ["gapped", "paged"])
def test_wrong_lengths_read_nothing_outside_the_tensors(kv_form):
    """On a CPU the front end always validates lengths, so this goes past it."""
    case = ONE_HEAD.but(q_lens=(9, 20), kv_lens=(30, 4), q_form="gapped", kv_form=kv_form, causal=True, grad=False)
    call = Call(case.but(lengths_as="bounded"), DEVICE, wild_padding=False)
    problem = problem_of(*call.args, **call.kwargs)
    names = {
        "q_lens": "seqlens_Q",
        "kv_offsets": "cumulative_seqlen_KV",
        "kv_lens": "seqlens_KV",
        "page_table": "page_table",
    }
    given = {field: call.kwargs[name] for field, name in names.items() if name in call.kwargs}
    fenced = [torch.cat([fence := torch.full_like(x, math.nan), x, fence]).chunk(3)[1] for x in call.args]
    for corrupt in CORRUPTIONS:
        wrong = {field: corrupt(tensor).int() for field, tensor in given.items()}
        inputs = Inputs(*fenced, q_offsets=call.kwargs["cumulative_seqlen_Q"], **wrong)
        assert Triton().forward(problem, inputs).out.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [16_000, 160_000])
def test_working_memory_is_linear(length):
    qkv = [normal(1, length, heads, 64).requires_grad_() for heads in (4, 2, 2)]
    upstream, bias = normal(*qkv[0].shape), normal(length).requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = unattn.attention(*qkv, is_causal=True, attn_mask=bias, backend="triton")
    grads = torch.autograd.grad(out, [*qkv, bias], upstream)
    working = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in (out, *grads))
    assert working < 2 * out.nbytes
