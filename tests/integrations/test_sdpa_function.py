"""`scaled_dot_product_attention` against torch's own, on its plain math path."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from tests.harness.targets import DEVICE
from unattn import scaled_dot_product_attention as ours

# The leading axes of query, key and value, and enable_gqa.
LEADING = [
    ((), (), (), False),
    ((3,), (3,), (3,), False),
    ((2, 4), (2, 4), (2, 4), False),
    ((2, 3, 4), (2, 3, 4), (2, 3, 4), False),
    ((2, 1, 4), (3, 4), (1, 1), False),
    ((2, 4), (2, 1), (2, 1), False),
    ((1, 1), (2, 4), (2, 4), False),
    ((4,), (2, 4), (), False),
    ((2, 6), (2, 2), (2, 2), True),
    ((2, 6), (2, 2), (2, 3), True),
    ((6,), (3,), (3,), True),
    ((2, 3, 6), (1, 3, 2), (2, 1, 2), True),
    ((0, 4), (0, 4), (0, 4), False),
    ((0,), (0,), (0,), False),
]


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def compare(*qkv, attn_mask=None, reference_mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        mask = attn_mask if reference_mask is None else reference_mask
        expected = F.scaled_dot_product_attention(*qkv, mask, **options)
    out = ours(*qkv, attn_mask, **options)
    torch.testing.assert_close(out, expected)
    assert out.is_contiguous()
    if out.numel():
        leaves, grad = [*qkv, mask] if mask is not None and mask.requires_grad else qkv, torch.randn_like(out)
        torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("q", "k", "v", "enable_gqa"), LEADING, ids=str)
def test_ranks_and_broadcasting(q, k, v, enable_gqa, is_causal):
    qkv = randn(*q, 5, 8), randn(*k, 7, 8), randn(*v, 7, 4)
    compare(*qkv, is_causal=is_causal, enable_gqa=enable_gqa, scale=0.3)


@pytest.mark.parametrize("is_bool", [False, True])
@pytest.mark.parametrize(
    ("leading", "mask"),
    [
        ((3,), (3, 5, 7)),
        ((2, 4), (5, 7)),
        ((2, 4), (2, 1, 1, 7)),
        ((2, 3, 4), (3, 1, 5, 7)),
        ((2, 3, 4), (2, 1, 4, 1, 7)),
        ((2, 3, 4), (1, 1, 1, 5, 7)),
    ],
    ids=str,
)
def test_masks(leading, mask, is_bool):
    qkv = randn(*leading, 5, 8), randn(*leading, 7, 8), randn(*leading, 7, 8)
    compare(*qkv, attn_mask=randn(*mask) > 0.8 if is_bool else randn(*mask))  # some rows see nothing


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_biases(bias, diagonal):
    dense = torch.ones(5, 7, dtype=torch.bool, device=DEVICE).tril(diagonal)
    compare(randn(2, 4, 5, 8), randn(2, 4, 7, 8), randn(2, 4, 7, 8), attn_mask=bias(5, 7), reference_mask=dense)


def test_the_result_is_laid_out_like_the_query():
    x = randn(2, 5, 4, 8).transpose(1, 2)
    assert ours(x, x, x).transpose(1, 2).is_contiguous()


def test_dropout_and_autocast():
    x, value = randn(2, 4, 32, 8, dtype=torch.float32), torch.eye(32, device=DEVICE).expand(2, 4, 32, 32)
    with torch.autocast(x.device.type, torch.bfloat16):
        probabilities = ours(x, x, value, None, 0.25)
    assert probabilities.dtype == torch.bfloat16 and 0.2 < (probabilities == 0).float().mean() < 0.3


@pytest.mark.parametrize("leading", [(3,), (2, 4), (2, 3, 4)], ids=str)
def test_it_compiles_with_dynamic_lengths(leading):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        x, mask = randn(*leading, tokens, 8), randn(*leading[:-1], 1, 1, tokens) > -1
        with torch._dynamo.config.patch(error_on_recompile=tokens > 5):
            torch.testing.assert_close(compiled(x, x, x, mask), ours(x, x, x, mask))


@pytest.mark.parametrize(
    ("query", "key", "options", "message"),
    [
        ((8,), (7, 8), {}, r"query must be \[..., tokens, dim\]"),
        ((2, 4, 5, 8), (2, 2, 7, 8), {}, "enable_gqa=True"),
        ((2, 4, 5, 8), (2, 3, 7, 8), {"enable_gqa": True}, "heads"),
        ((2, 4, 5, 8), (3, 4, 7, 8), {}, "must broadcast"),
        ((2, 3, 4, 5, 8), (7, 8), {"attn_mask": torch.ones(3, 2, 1, 5, 7, device=DEVICE)}, "attn_mask must broadcast"),
        ((4, 5, 8), (4, 7, 8), {"attn_mask": causal_lower_right(5, 6)}, r"causal_lower_right\(5, 7\)"),
        ((4, 5, 8), (4, 7, 8), {"attn_mask": causal_lower_right(5, 7), "is_causal": True}, "is_causal must be False"),
    ],
)
def test_bad_input(query, key, options, message):
    with pytest.raises(ValueError, match=message):
        ours(randn(*query), randn(*key), randn(*key), **options)
