"""Paths through the kernels for key_indices that the conformance suite does not aim at."""

import math

import pytest
import torch

import unattn
from tests.conformance.test_wrong_lengths import CORRUPTIONS
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.targets import DEVICE, DTYPE, problem_of
from unattn.backends.triton import Triton
from unattn.problem import Inputs

pytestmark = pytest.mark.skipif(
    "triton" not in unattn.supported_backends(DEVICE),
    reason="needs Triton and a GPU; without one, test_interpreted.py runs this under the interpreter",
)
CASE = Case(q_lens=(5,), kv_lens=(30,), heads=2, heads_kv=1, key_indices=12, dtype=DTYPE)


def test_the_buffer_is_refilled_across_sequences_and_heads(monkeypatch):
    monkeypatch.setattr("unattn.kernels.triton.indexed.passes.BUFFER_BYTES", 3 * 2 * 128 * DTYPE.itemsize)
    case = CASE.but(q_lens=(2, 3), kv_lens=(9, 30), q_form="packed", kv_form="packed", heads_kv=2, slack=1)
    check(case.but(indices_by_head=True), "triton", DEVICE)


def test_a_long_list_is_split():
    check(CASE.but(q_lens=(1,), kv_lens=(600,), key_indices=530, sinks=True, grad=False), "triton", DEVICE)


def test_a_latent_cache_gets_both_gradients():
    call = Call(CASE.but(q_lens=(2,), dim=80, dim_v=64), DEVICE)
    (query, cache, _), options = call.args, {"key_indices": call.key_indices}
    got, right = (
        torch.autograd.grad(unattn.attention(query, cache, cache[..., :64], backend=name, **options).sum(), cache)[0]
        for name in ("triton", "math")
    )
    assert_close(got, right)


def test_wrong_indices_and_lengths_read_nothing_outside_the_tensors():
    """On a CPU the front end always validates lengths, so this goes past it."""
    call = Call(CASE.but(q_lens=(2,), kv_form="padded", lengths_as="bounded"), DEVICE, wild_padding=False)
    problem, lens = problem_of(*call.args, **call.kwargs), call.kwargs["seqlens_KV"]
    fenced = [torch.cat([fence := torch.full_like(x, math.nan), x.detach(), fence]).chunk(3)[1] for x in call.args]
    for corrupt in CORRUPTIONS:
        inputs = Inputs(*fenced, kv_lens=corrupt(lens).int(), key_indices=corrupt(call.key_indices).int())
        outputs = Triton().forward(problem, inputs)
        grads = Triton().backward(problem, inputs, outputs, torch.ones_like(outputs.out), None)
        assert all(x.isfinite().all() for x in (outputs.out, *grads[:3]))


@pytest.mark.gpu
def test_working_memory_does_not_follow_the_queries_times_the_keys():
    query, key = (torch.randn(1, 1 << 16, x, 64, device=DEVICE, dtype=DTYPE, requires_grad=True) for x in (16, 1))
    indices = torch.arange(1 << 16, dtype=torch.int32, device=DEVICE).view(1, -1, 1, 1)
    indices, upstream = indices - torch.arange(256, dtype=torch.int32, device=DEVICE), torch.ones_like(query)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = unattn.attention(query, key, key, key_indices=indices, backend="triton")
    grads = torch.autograd.grad(out, (query, key), upstream)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes - grads[0].nbytes < 350 << 20
    window = unattn.attention(query, key, key, window_size=(255, 0), backend="triton")
    for got, right in zip((out, *grads), (window, *torch.autograd.grad(window, (query, key), upstream)), strict=True):
        assert_close(got, right)
