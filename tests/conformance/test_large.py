"""Sizes that overflow a launch grid or a 32-bit offset. The last rows are held against the oracle."""

import pytest
import torch

import unattn
from tests.harness.checker import assert_close
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, problem_of, targets

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("room")]


def pytest_generate_tests(metafunc):
    # math indexes through torch, and would take minutes.
    fused = [target for target in targets(metafunc.config.getoption("backend")) if target.name != "math"]
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", fused if ON_GPU else fused[-1:], ids=str)


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def attend(target, *qkv, **options):
    if refusals := target.refusals(problem_of(*qkv, **options)):
        pytest.skip(f"{target} {refusals[0]}")
    chosen = unattn.explain(*qkv, backend=target.name, **options)
    if "math" in (chosen.backend, chosen.backward_backend):
        pytest.skip("no fused kernel takes this call")
    return unattn.attention(*qkv, backend=target.name, **options)


def check_part(out, qkv, upstream, part, **options):
    """`part` indexes a piece of the call that is a whole attention by itself."""
    grads = torch.autograd.grad(out, qkv, upstream)
    small = [x.detach()[part].double().requires_grad_() for x in qkv]
    right, _ = attend_batch(*small, **options)
    right_grads = torch.autograd.grad(right, small, upstream[part].double())
    for name, got, expected in zip(("out", "dq", "dk", "dv"), (out, *grads), (right, *right_grads), strict=True):
        assert_close(got.detach()[part], expected, name)


@pytest.mark.parametrize(
    "shape, part",
    [
        pytest.param((65536, 4, 2, 64), (slice(-3, None),), id="batch"),
        pytest.param((1, 10, 65536, 64), (slice(None), slice(None), slice(-3, None)), id="heads"),
        # Padded to whole tiles of 128 rows, a float32 workspace for this has just over 2**31 elements.
        pytest.param((8200, 2, 16, 128), (slice(-3, None),), id="workspace"),
    ],
)
def test_many_short_sequences(target, backend, shape, part):
    qkv = [normal(*shape).requires_grad_() for _ in range(3)]
    check_part(attend(target, *qkv), qkv, normal(*shape), part)


def test_packed_tokens_beyond_32_bit_offsets(target, backend):
    sequences, length, row = 1110, 200, 9728
    wide = torch.empty(1, sequences * length, row, device=DEVICE, dtype=DTYPE)
    assert (sequences - 1) * length * row > 2**31
    wide[..., : 4 * 192] = normal(1, sequences * length, 4 * 192)
    *qkv, upstream = wide[..., : 4 * 192].unflatten(2, (4, 2, 96)).unbind(2)
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = attend(target, *qkv, is_causal=True, seqlens_Q=[length] * sequences)
    check_part(out, qkv, upstream, (slice(None), slice(-length, None)), causal=True)


def test_an_output_beyond_32_bit_offsets(target, backend):
    batch = 130
    query = normal(1, 8192, 16, 128).expand(batch, -1, -1, -1)
    key, value = normal(batch, 16, 16, 128), normal(batch, 16, 16, 128)
    out = attend(target, query, key, value)
    assert out[:-1].numel() > 2**31
    assert_close(out[-1:, -200:], attend_batch(query[-1:, -200:], key[-1:], value[-1:])[0])


def test_a_mask_beyond_32_bit_offsets(target, backend):
    # The vendors' kernels take a 16-bit copy of the mask, which past 2**32 elements is too much memory.
    length = 65537 if target.name in ("hopper", "triton") else 46592
    query, key, value = (normal(1, length, 1, 64) for _ in range(3))
    mask = torch.ones(length, length, device=DEVICE, dtype=torch.bool)
    mask[-8:] = torch.rand(8, length, device=DEVICE) < 0.001
    out = attend(target, query, key, value, attn_mask=mask)
    assert_close(out[:, -8:], attend_batch(query[:, -8:], key, value, mask=mask[-8:])[0])


@pytest.mark.parametrize("name", ["auto", "math"])
def test_working_memory_is_linear_in_the_length(name):
    length = 16000
    query, key, value = (normal(1, length, heads, 64).float() for heads in (28, 4, 4))
    mask = normal(1, 1, 1, length).float()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = unattn.attention(query, key, value, attn_mask=mask, backend=name)
    assert torch.cuda.max_memory_allocated() - before < length * length * 4, "more than one head's scores"
    assert_close(out[:, -8:], attend_batch(query[:, -8:], key, value, mask=mask[0])[0], dtype=torch.float16)
