"""What `FlopCounterMode` counts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import unattn
from tests.api.test_recorded import RECORDERS, Layer
from tests.harness.targets import DEVICE
from unattn.backends.math import Math


def count(function, *args, **options):
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


def qkv(batch=2, device=DEVICE, **options):
    return [torch.randn(batch, *shape, device=device, **options) for shape in ((6, 4, 16), (10, 4, 16), (10, 4, 8))]


@pytest.mark.parametrize("device", [DEVICE, "meta"], ids=str)
@pytest.mark.parametrize("fp8", [None, unattn.Fp8()], ids=["plain", "fp8"])
def test_a_dense_call_counts_as_torchs_kernels_do(device, fp8):
    args = qkv(device=device, dtype=torch.bfloat16, requires_grad=True)
    shapes = [x.transpose(1, 2).shape for x in args]
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 6, 8), *shapes)
    assert forward == 2 * 2 * 4 * 6 * 10 * (16 + 8)
    assert count(lambda: unattn.attention(*args, fp8=fp8).sum().backward()) == forward + backward
    with torch.inference_mode():
        assert count(unattn.attention, *args, fp8=fp8) == forward


def test_an_exported_program_counts():
    args = tuple(qkv())
    assert count(RECORDERS["export"](Layer(), args), *args) == count(unattn.attention, *args) > 0


def test_lengths_and_neighborhoods_count_their_own_pairs():
    per_pair = 2 * 4 * (16 + 8)
    assert count(unattn.attention, *qkv(), seqlens_KV=[3, 7]) == per_pair * 6 * 10
    assert count(unattn.attention, *qkv(1), cumulative_seqlen_Q=[0, 2, 6], seqlens_KV=[9, 1]) == per_pair * 22
    unread = {"seqlens_KV": torch.empty(2, dtype=torch.int32, device="meta"), "max_seqlen_KV": 7}
    assert count(unattn.attention, *qkv(device="meta"), **unread) == per_pair * 6 * 14
    grid = torch.randn(1, 5, 6, 4, 12, device=DEVICE)
    assert count(unattn.neighborhood_attention, grid, grid, grid, (3, 2)) == per_pair * 30 * 6


def test_the_higher_passes_count_the_products_that_math_takes(monkeypatch):
    args, seen, own = tuple(qkv(requires_grad=True)), [], Math._second_order
    monkeypatch.setattr(Math, "_second_order", lambda *x: seen.append(x) or own(*x))
    with FlopCounterMode(display=False) as counter, unattn.use_backend("math"):
        torch.func.jvp(unattn.attention, args, tuple(qkv()))[1].sum().backward()
    counts, (arguments,) = counter.get_flop_counts()["Global"], seen
    with torch.no_grad():
        assert counts[torch.ops.unattn.attention_tangent] == count(Math._tangent, *arguments[:4])
        assert counts[torch.ops.unattn.attention_second_order] == count(own, *arguments)
