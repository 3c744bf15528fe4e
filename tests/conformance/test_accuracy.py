"""Errors that random normal inputs hide, measured in norm against float64."""

import functools

import pytest
import torch

import unattn
from benchmarks.accuracy import KINDS, draw, efficient, errors_of, exact_results, flash2
from tests.harness.targets import DEVICE

OURS = [name for name in ("hopper", "triton") if name in unattn.supported_backends(DEVICE)] or ["triton"]
on_hopper = pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")


def assert_near_flash2(name, tensors, is_causal, most):
    exact = exact_results(tensors, is_causal)
    base = errors_of(functools.partial(flash2, is_causal=is_causal), tensors, exact)
    own = errors_of(functools.partial(unattn.attention, is_causal=is_causal, backend=name), tensors, exact)
    assert all(own[quantity] <= most * base[quantity] for quantity in own), (own, base)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape, is_causal", [((1, 4096, 2, 128), True), ((2, 1500, 3, 64), False)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_our_kernels_err_little_more_than_flash_attention(kind, shape, is_causal, dtype, name):
    assert_near_flash2(name, draw(kind, shape, dtype, DEVICE), is_causal, 1.5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OURS)
def test_float16_weights_behind_a_sink_stay_out_of_the_subnormals(name, room):
    assert_near_flash2(name, draw("sink", (1, 32768, 1, 128), torch.float16, DEVICE), True, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OURS)
def test_huge_values_do_not_overflow(name):
    query, key, value, _ = draw("one_hot", (1, 1024, 2, 128), torch.bfloat16, DEVICE)
    out = unattn.attention(query, key, value * 2.0**100, is_causal=True, backend=name)
    assert (out / 2.0**100 - value).abs().max() < 0.05


def assert_no_worse_than_torch(tensors, is_causal):
    exact = exact_results(tensors, is_causal)
    base = errors_of(functools.partial(efficient, is_causal=is_causal), tensors, exact)
    own = errors_of(functools.partial(unattn.attention, is_causal=is_causal, backend="triton"), tensors, exact)
    # Where the rounding of the LSE decides the error, the two differ only by chance.
    assert all(own[quantity] <= min(1.02 * base[quantity], 0.01) for quantity in own), (own, base)


@on_hopper
@pytest.mark.parametrize("shape, is_causal", [((1, 4096, 2, 128), True), ((2, 1500, 3, 64), False)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_split_float32_errs_no_more_than_torchs_kernel(kind, shape, is_causal):
    assert_no_worse_than_torch(draw(kind, shape, torch.float32, DEVICE), is_causal)


@on_hopper
@pytest.mark.parametrize("powers", [(90, -90, 0, 0), (-90, 90, 0, 0), (0, 0, 100, -100), (0, 0, -100, 100)], ids=str)
def test_split_float32_keeps_its_range(powers):
    tensors = draw("peaked", (1, 700, 2, 64), torch.float32, DEVICE)
    assert_no_worse_than_torch([x * 2.0**power for x, power in zip(tensors, powers, strict=True)], False)


@on_hopper
def test_split_float32_loses_no_bit_of_a_value():
    query, key, value, _ = draw("normal", (1, 200, 2, 64), torch.float32, DEVICE)
    value[0, 7] = torch.finfo(torch.float32).max
    assert torch.equal(unattn.attention(query / 64, key, value, window_size=(0, 0), backend="triton"), value)


@pytest.mark.parametrize("name", ["auto", "sdpa", "math"])
@pytest.mark.parametrize("options", [{}, {"seqlens_Q": [64]}], ids=["dense", "padded"])
def test_float32_gradients_of_large_scores_on_a_cpu(name, options):
    query, key, value, grad_out = draw("normal", (1, 64, 2, 128), torch.float32, "cpu")
    tensors = query + 15.7, key / 16 + 15.7, value, grad_out  # scores near 2800
    attend = functools.partial(unattn.attention, is_causal=True, backend=name, **options)
    errors = errors_of(attend, tensors, exact_results(tensors, True))
    assert errors["dq"] < 0.1 and errors["dk"] < 1e-3 and errors["dv"] < 1e-3, errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_math_is_not_misled_by_its_rounded_output(dtype):
    tensors = draw("large_mean", (1, 256, 2, 64), dtype, DEVICE)
    errors = errors_of(functools.partial(unattn.attention, backend="math"), tensors, exact_results(tensors, False))
    assert max(errors.values()) < torch.finfo(dtype).eps, errors
