"""Dropout, the gradient of attn_mask and the narrowest tiles, in calls that are large enough for every schedule."""

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.targets import DEVICE
from tests.kernels.hopper.test_kernels import BASE, CROWDED, normal

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
LEARNED = Case(q_lens=(333,) * 3, kv_lens=(270,) * 3, heads_kv=2, dtype=torch.bfloat16, mask="float", mask_grad=True)


@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("dim", [56, 128])
@pytest.mark.parametrize("name", ["dense", "causal-grouped", "window", "gapped-cross", "short-keys", "split-keys"])
def test_dropout(name, dim):
    check(CROWDED[name].but(dim=dim, dropout=0.2), "hopper", DEVICE)


@pytest.mark.parametrize(
    "options",
    [{"data": "peaked"}, {"softcap": 3.0, "dtype": torch.float16}, {"dim": 256}, {"mask": "float", "mask_grad": True}],
    ids=str,
)
def test_dropout_beside_other_options(options):
    check(BASE.but(q_lens=(400, 400), dropout=0.5, **options), "hopper", DEVICE)


def test_dropout_when_decoding_from_pages():
    check(BASE.but(q_lens=(1, 1), kv_lens=(300, 70), kv_form="paged", dropout=0.5, grad=False), "hopper", DEVICE)


@pytest.mark.parametrize("p", [0.1, 0.999, 1.0])
def test_dropout_draws_what_triton_does(p):
    zeros = torch.zeros(3, 300, 4, 128, device=DEVICE, dtype=torch.bfloat16)
    one_hot = torch.eye(300, 128, device=DEVICE, dtype=torch.bfloat16).roll(100, 0)[None, :, None].expand(3, -1, 2, -1)

    def kept(backend):
        torch.manual_seed(0)
        return unattn.attention(zeros, zeros[:, :, :2], one_hot, dropout_p=p, backend=backend) != 0

    assert torch.equal(kept("hopper"), kept("triton"))
    assert abs(kept("hopper").double().mean() - (1 - p)) <= 6 * (p * (1 - p) / zeros.numel()) ** 0.5


def test_a_tangent_repeats_the_draw_of_packed_sequences():
    query, key, value = (normal(1, 500, heads, 128).detach() for heads in (4, 2, 2))

    def attend(value):
        return unattn.attention(query, key, value, seqlens_Q=[130, 0, 370], dropout_p=0.5, backend="hopper")

    out, tangent = torch.func.jvp(attend, (value,), (value,))  # the output is linear in the value
    assert_close(tangent, out)


@pytest.mark.parametrize("axes", ["bhqk", "hqk", "bqk", "qk", "bk", "hk"])
@pytest.mark.parametrize("options", [{}, {"causal": True, "data": "peaked"}, {"kv_form": "padded"}], ids=str)
def test_mask_gradient(axes, options):
    check(LEARNED.but(mask_axes=axes, **options), "hopper", DEVICE)


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 3.0, "alibi": "h", "mask": "float32", "dim": 128},
        {"softcap": 3.0, "alibi": "h", "mask": "float32", "dim": 128, "mask_axes": "hqk"},
        {"dim": 24, "dtype": torch.float16, "mask_axes": "hqk"},
        {"q_lens": (333, 0, 40), "q_form": "packed", "kv_form": "packed", "mask_axes": "hqk"},
        {"q_lens": (2100,), "kv_lens": (2100,), "mask_axes": "qk", "mask_blocks": 128, "heads": 8},
        {"dim": 160, "mask_axes": "hqk"},
        {"deterministic": True},
    ],
    ids=str,
)
def test_mask_gradient_beside_other_options(options):
    check(LEARNED.but(**options), "hopper", DEVICE)


def test_a_summed_mask_gradient_is_not_deterministic():
    *qkv, bias = *(normal(2, 64, 2, 64) for _ in range(3)), normal(2, 64, 64)
    with pytest.raises(unattn.UnsupportedError, match="no deterministic gradient for an attn_mask that is broadcast"):
        unattn.attention(*qkv, attn_mask=bias, deterministic=True, backend="hopper")
