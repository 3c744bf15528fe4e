"""merge_attentions."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import unattn
from tests.harness.call import to_layout
from tests.harness.checker import assert_close
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, DTYPE, ON_GPU
from unattn.bench.measure import peak_memory
from unattn.kernels.triton.utility import runs_on, try_merge, try_unmerge

KEYS = 12
OUT, LSE = torch.zeros(1, 3, 2, 4), torch.zeros(1, 3, 2, 1)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, KEYS), max_size=4), st.sampled_from(["bshd", "bhsd", "sbhd"]), st.booleans())
def test_any_split_of_the_keys_merges_into_the_whole(cuts, layout, with_sinks):
    torch.manual_seed(0)
    leaves = [torch.randn(2, n, 2, 4, dtype=torch.float64, requires_grad=True) for n in (5, KEYS, KEYS)]
    query, key, value = leaves
    mask = torch.ones(5, KEYS, dtype=torch.bool).tril(-1)  # the first row sees nothing
    sinks = torch.randn(2, dtype=torch.float64) if with_sinks else None
    parts = [
        unattn.attention(
            *(to_layout(x, layout) for x in (query, key[:, start:end], value[:, start:end])),
            attn_mask=mask[:, start:end],
            sinks=None if index else sinks,
            return_lse=True,
            layout=layout,
        )
        for index, (start, end) in enumerate(itertools.pairwise([0, *sorted(cuts), KEYS]))
    ]
    got = unattn.merge_attentions(*zip(*parts, strict=True))
    right = tuple(to_layout(x, layout) for x in attend_batch(*leaves, mask=mask, sinks=sinks))
    torch.testing.assert_close(got, right)
    upstream = [torch.randn_like(x) for x in right]
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in (got, right)))


def test_empty_parts_merge_into_an_empty_whole():
    outs, lses = [OUT.bfloat16().requires_grad_()] * 2, [(LSE - math.inf).requires_grad_()] * 2
    out, lse = unattn.merge_attentions(outs, lses)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert not out.any() and lse.isneginf().all()
    grads = torch.autograd.grad((out, lse), (outs[0], lses[0]), (torch.ones_like(out), torch.ones_like(lse)))
    assert not any(grad.any() for grad in grads)


def test_huge_lses_do_not_overflow():
    out, lse = unattn.merge_attentions([OUT + 1, OUT + 3], [LSE + 1e4, LSE + 1e4])
    torch.testing.assert_close((out, lse), (OUT + 2, LSE + 1e4 + math.log(2)))


def parts_of(dtype, layout="bshd", count=3):
    """The first row is in no part, and the second in one."""
    torch.manual_seed(0)
    outs, lses = torch.randn(count, 2, 7, 3, 24, device=DEVICE), torch.randn(count, 2, 7, 3, 1, device=DEVICE)
    lses[:, :, 0] = lses[1:, :, 1] = -math.inf
    return [to_layout(x, layout).requires_grad_() for x in (*outs.to(dtype), *lses)]


def merged(*parts):
    out, lse = unattn.merge_attentions(parts[: len(parts) // 2], parts[len(parts) // 2 :])
    return out, lse.clamp(min=-100)


fused = pytest.mark.skipif(not runs_on(DEVICE), reason="needs Triton")


@fused
@pytest.mark.parametrize("dtype, layout, count", [(DTYPE, "bshd", 2), (DTYPE, "bhsd", 8), (torch.float32, "sbhd", 1)])
def test_the_fused_merge_has_the_formulas_derivatives(dtype, layout, count):
    def derivatives(parts, create_graph):
        results = merged(*parts)
        loss = sum(x.float().sin().sum() for x in results)
        grads = torch.autograd.grad(loss, parts, create_graph=create_graph)
        again = torch.autograd.grad(sum(x.float().square().sum() for x in grads), parts) if create_graph else ()
        return *results, *grads, *again

    parts = parts_of(dtype, layout, count)
    assert "FusedMerge" in merged(*parts)[0].grad_fn.name()
    for create_graph in (False, True):
        right = derivatives([x.detach().double().requires_grad_() for x in parts], create_graph)
        for got, expected in zip(derivatives(parts, create_graph), right, strict=True):
            assert_close(got, expected, dtype=dtype)
    assert not (try_merge.has_failed or try_unmerge.has_failed)


@fused
def test_tangents_and_batched_gradients_of_a_merge_that_could_be_fused():
    parts = parts_of(torch.float32, count=2)
    wide = [x.detach().double().requires_grad_() for x in parts]
    with forward_ad.dual_level():
        got, right = (merged(*(forward_ad.make_dual(x, x.detach().clamp(-1)) for x in xs))[0] for xs in (parts, wide))
        assert_close(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(right).tangent)
    upstream = torch.randn(2, *parts[0].shape, device=DEVICE)
    grads = (torch.autograd.grad(merged(*xs)[0], xs, upstream, is_grads_batched=True) for xs in (parts, wide))
    for got, right in zip(*grads, strict=True):
        assert_close(got, right)


@pytest.mark.gpu
@pytest.mark.skipif(not (ON_GPU and runs_on(DEVICE)), reason="needs Triton on a GPU")
def test_a_merge_makes_no_float32_copy():
    outs = [torch.randn(2, 4096, 8, 128, device=DEVICE, dtype=DTYPE).transpose(1, 2) for _ in range(2)]
    lses = [torch.randn(2, 8, 4096, 1, device=DEVICE) for _ in range(2)]
    assert peak_memory(lambda: unattn.merge_attentions(outs, lses)) < 1.2 * outs[0].nbytes / 2**20


def test_it_compiles_as_one_graph():
    parts = [OUT + 1, OUT + 3], [LSE, LSE + 1]
    compiled = torch.compile(unattn.merge_attentions, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*parts), unattn.merge_attentions(*parts))


@pytest.mark.parametrize(
    "outs, lses, error, message",
    [
        (OUT, LSE, TypeError, "lists or tuples"),
        ([], [], ValueError, "same positive length, got 0 and 0"),
        ([OUT, OUT], [LSE], ValueError, "got 2 and 1"),
        ([OUT], [LSE[..., 0]], ValueError, r"lses\[0\] must have shape \(1, 3, 2, 1\), got \(1, 3, 2\)"),
        ([OUT, OUT[:, :1]], [LSE, LSE], ValueError, r"outs\[1\] must have shape"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] must have the dtype"),
        ([OUT], [LSE.int()], TypeError, r"lses\[0\] must have a float dtype"),
        ([OUT], [None], TypeError, r"lses\[0\] must be a torch.Tensor"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        unattn.merge_attentions(outs, lses)
