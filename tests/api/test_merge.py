"""merge_attentions."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unattn
from tests.harness.call import to_layout
from tests.harness.oracle import attend_batch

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
