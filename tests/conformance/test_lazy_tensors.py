"""Tensors whose memory is not what their address and shape suggest."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import unattn
from tests.harness.call import Call, restride
from tests.harness.running import DENSE, PACKED, PAGED, assert_same, results_of
from tests.harness.targets import DEVICE

RICH = DENSE.but(mask="float", sinks=True, alibi="h")
HOOKS = {
    "transposed": lambda x: restride(x, "transposed"),
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "negated": lambda x: negated(x) if x.is_floating_point() else x,
}


def negated(tensor):
    """Equal to `tensor`, with the opposite in memory."""
    return torch._neg_view(-tensor.detach()).requires_grad_(tensor.requires_grad)


def run(call, backend, **changes):
    given = dict(zip(("query", "key", "value"), call.args, strict=True)) | call.kwargs | changes
    qkv = [given.pop(name) for name in ("query", "key", "value")]
    return results_of(unattn.attention, *qkv, backend=backend, **given)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("case", [DENSE, PACKED, RICH], ids=["dense", "packed", "rich"])
def test_a_saved_tensor_hook_may_give_back_any_form(target, backend, case, hook):
    target.require(case)
    call = Call(case, DEVICE)
    expected = run(call, backend)
    with saved_tensors_hooks(lambda x: x, HOOKS[hook]):
        assert_same(run(call, backend), expected)


def test_a_hook_that_changes_a_dtype_is_an_error():
    call = Call(DENSE, DEVICE)
    with saved_tensors_hooks(lambda x: x.half(), lambda x: x), pytest.raises(RuntimeError, match="but got back"):
        run(call, "auto")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask", "sinks", "alibi_slopes"])
def test_a_negated_or_zero_view_of_an_input(target, backend, name, grad):
    case = (DENSE if name in ("query", "key", "value") else RICH).but(grad=grad)
    target.require(case)
    call = Call(case, DEVICE)
    tensor = call.kwargs[name] if name in call.kwargs else getattr(call, name)
    expected = [run(call, backend) for _ in range(3)][-1]
    for _ in range(3):
        assert_same(run(call, backend, **{name: negated(tensor)}), expected)
    zeros = torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=DEVICE)
    assert_same(run(call, backend, **{name: zeros})[:2], run(call, backend, **{name: torch.zeros_like(tensor)})[:2])


def test_negated_lengths_and_pages(target, backend):
    target.require(PAGED)
    call = Call(PAGED, DEVICE, wild_padding=False)
    changes = {name: negated(call.kwargs[name]) for name in ("seqlens_KV", "page_table")}
    assert_same(run(call, backend, **changes), run(call, backend))


@pytest.mark.parametrize("wrap", [negated, lambda x: Wrapper(x)], ids=["negated", "subclass"])
def test_a_gradient_that_is_not_in_plain_memory(target, backend, wrap):
    target.require(DENSE)
    call = Call(DENSE, DEVICE)
    out, _ = unattn.attention(*call.args, backend=backend, **call.kwargs)
    grad = torch.randn_like(out)
    assert_same(
        torch.autograd.grad(out, call.args, wrap(grad), retain_graph=True), torch.autograd.grad(out, call.args, grad)
    )


class Wrapper(torch.Tensor):
    """Like the result of an asynchronous collective, it holds its values in another tensor."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*[x.inner if isinstance(x, cls) else x for x in args], **kwargs or {})
