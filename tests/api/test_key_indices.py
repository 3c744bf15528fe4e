"""`key_indices` as callers use it. The conformance catalogue has its results under each option."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.doubles import Double
from tests.harness.targets import DEVICE, DTYPE, built_in
from unattn.backends import Math
from unattn.frontend.attention import DEFAULTS
from unattn.frontend.call import read_named_call
from unattn.ops.normalise import normalise

CASE = Case(q_lens=(9, 9), kv_lens=(30, 30), heads=4, heads_kv=2, dim=16, key_indices=12, dtype=DTYPE, lse=False)


def operands(case=CASE):
    call = Call(case, DEVICE)
    return *call.args, call.key_indices


def attend(query, key, value, indices, **options):
    return unattn.attention(query, key, value, key_indices=indices, **options)


def as_mask(indices, heads, keys):
    listed = (indices[..., None] == torch.arange(keys, device=DEVICE)).any(3).transpose(1, 2)
    return listed.repeat_interleave(heads // listed.shape[1], 1)


BAD = {
    "must be a torch.Tensor": lambda x: x.tolist(),
    "must have an integer dtype": lambda x: x.float(),
    "must have an integer dtype, got torch.bool": lambda x: x.bool(),
    "must have the query's axes": lambda x: x[:, :, 0],
    r"with 2 or 1 heads and any last axis, got \(2, 9, 4, 12\)": lambda x: x.expand(-1, -1, 4, -1),
    r"got \(1, 9, 1, 12\)": lambda x: x[:1],
    r"got \(2, 8, 1, 12\)": lambda x: x[:, 1:],
    "must be on the query's device": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_indices_are_named(words):
    *qkv, indices = operands()
    attend(*qkv, indices)  # so that the call cache knows the good call
    with pytest.raises((TypeError, ValueError), match=f"key_indices.*{words}"):
        attend(*qkv, BAD[words](indices))


def test_an_empty_list_sees_only_the_sink():
    check(CASE.but(key_indices=0, sinks=True, lse_grad=True), "auto", DEVICE)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_a_repeated_call_reads_new_indices_of_any_dtype(dtype):
    *qkv, _ = operands(CASE.but(grad=False))
    for _ in range(3):
        indices = torch.rand(2, 9, 2, 40, device=DEVICE).argsort()[..., :12].to(dtype)
        assert_close(attend(*qkv, indices), unattn.attention(*qkv, attn_mask=as_mask(indices, 4, 30), backend="math"))


def test_invariant_bits_follow_neither_the_batch_nor_the_lists_order_or_size(target, backend):
    target.require(CASE.but(batch_invariant=True, grad=False))
    query, key, value, indices = operands(CASE.but(kv_lens=(900, 900), key_indices=700, grad=False))
    options = {"batch_invariant": True, "backend": backend, "return_lse": True}
    shuffled = torch.nn.functional.pad(indices[1:, 5:6], (0, 450), value=-1)[..., torch.randperm(1150)]
    alone = attend(query[1:, 5:6], key[1:], value[1:], shuffled, **options)
    for got, together in zip(alone, attend(query, key, value, indices, **options), strict=True):
        assert torch.equal(got, together[1:, 5:6])


@pytest.mark.parametrize("form", ["dense", "padded", "packed", "paged"])
def test_math_makes_no_tensor_that_follows_the_keys(form):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            sizes = [x.numel() for x in tree_leaves(results) if isinstance(x, torch.Tensor) and not op.is_view]
            self.size = max([self.size, *sizes])
            return results

    call = Call(CASE.but(q_lens=(2, 2), kv_lens=(20000, 20000), kv_form=form, page_size=64, grad=False), DEVICE)
    named = dict(zip(("query", "key", "value"), call.args, strict=True))
    problem, inputs = normalise(*read_named_call(DEFAULTS | named | call.kwargs)[:2])
    with Largest() as largest:
        Math().forward(problem, inputs)
    assert 0 < largest.size < 5000


def test_keys_that_no_query_lists_may_hold_anything():
    query, key, value, indices = operands()
    indices = torch.where(indices % 2 == 0, -1, indices)
    spoiled = [x.detach().index_fill(1, torch.arange(0, 30, 2, device=DEVICE), torch.nan) for x in (key, value)]
    out = attend(query, *(x.requires_grad_() for x in spoiled), indices)
    assert_close(out, attend(query, key, value, indices))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (query, *spoiled)))


@pytest.mark.parametrize("options", [{}, {"return_max_logit": True}], ids=["batch", "heads"])
@pytest.mark.parametrize("dims", [(0, None, None, None), (None, None, None, 0), (0, 0, 0, 0)], ids=str)
def test_vmap(dims, options):
    each = [operands(CASE.but(seed=seed, grad=False)) for seed in range(3)]
    each = [[x if dim == 0 else first for x, first, dim in zip(xs, each[0], dims, strict=True)] for xs in each]
    mapped = [torch.stack(xs) if dim == 0 else xs[0] for xs, dim in zip(zip(*each, strict=True), dims, strict=True)]

    def function(*args):
        return tree_leaves(attend(*args, **options))[0]

    assert_close(torch.vmap(function, dims)(*mapped), torch.stack([function(*xs) for xs in each]))


def test_compiled_with_dynamic_shapes():
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for case in (CASE, CASE.but(q_lens=(7,) * 3, kv_lens=(41,) * 3, key_indices=20)):
        args = operands(case)
        got, right = (torch.autograd.grad(f(*args).square().sum(), args[:3]) for f in (compiled, attend))
        for each in zip(got, right, strict=True):
            assert_close(*each)


@pytest.mark.parametrize("by_head", [False, True])
def test_kv_heads_are_repeated_with_their_lists(by_head):
    with built_in([Double(features=["key_indices"])]):
        check(CASE.but(indices_by_head=by_head), "double", DEVICE)


def test_flops_follow_the_lists():
    with FlopCounterMode(display=False) as counter:
        attend(*operands())
    assert counter.get_total_flops() == 2 * 2 * 4 * 9 * 12 * (16 + 16)


@pytest.mark.parametrize("form", ["dense", "counted", "gapped"])
def test_explain_draws_the_listed_keys(form):
    call = Call(CASE.but(q_form=form, kv_form="padded", indices_by_head=True), DEVICE)
    mask = as_mask(call.key_indices[call.q.spans[1]][None], 4, call.kv.tokens)
    listed = unattn.explain(*call.args, **call.kwargs).mask(1, 3)
    masked = unattn.explain(*call.args, **call.kwargs | {"key_indices": None, "attn_mask": mask}).mask(1, 3)
    assert repr(listed) == repr(masked)
