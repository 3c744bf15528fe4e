"""A repeated training call goes straight to both kernels, and still follows the whole autograd rule."""

import functools
import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import unattn
from tests.harness.doubles import Double
from tests.harness.running import assert_same
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, built_in, forget_plans
from unattn.backends import Math
from unattn.problem import Inputs, Outputs

WARM_UP = 5


class Bound(Double):
    """Its launches, like a kernel's, take every tensor to have the strides of the first."""

    def _bind(self, problem, inputs):
        def run(tensors, out, lse):
            for target, result in zip((out, lse), self.forward(problem, Inputs._make(tensors)), strict=False):
                target.copy_(result)
            return True

        return types.SimpleNamespace(run=run)

    def _bind_backward(self, problem, inputs, grad_out):
        strides = [x.stride() for x in (*inputs[:3], grad_out)]

        def run(inputs, out, lse, grad_out, grad_lse):
            assert [x.stride() for x in (*inputs[:3], grad_out)] == strides and not grad_out.is_neg()
            self.passes.append("bound")
            return Math().backward(problem, inputs, Outputs(out, lse), grad_out, grad_lse)

        return types.SimpleNamespace(run=run)


@pytest.fixture
def double():
    """A GPU has the real kernels instead."""
    forget_plans()
    if ON_GPU:
        yield None
        return
    with built_in([Math()]):
        unattn.register_backend(backend := Bound(features=("causal", "bottom_right", "gqa", "sinks")))
        yield backend


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def plainly(attend, qkv, grad):
    return [out := attend(*qkv), *torch.autograd.grad(out, qkv, grad)]


def with_hooks(unpack):
    def run(attend, qkv, grad):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), unpack):
            return plainly(attend, qkv, grad)

    return run


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x) if x.dtype == DTYPE else x


def twice_backward(attend, qkv, grad):
    grads = torch.autograd.grad(attend(*qkv), qkv, grad, create_graph=True)
    return torch.autograd.grad(grads, qkv, [x.detach() for x in qkv])


def batched_gradients(attend, qkv, grad):
    return torch.autograd.grad(attend(*qkv), qkv, torch.stack([grad, grad.flip(1)]), is_grads_batched=True)


def with_a_tangent(attend, qkv, grad):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(qkv[0], grad), *qkv[1:]))


WAYS = {
    "plainly": plainly,
    "expanded gradient": lambda attend, qkv, grad: plainly(attend, qkv, grad[:, :1].expand_as(grad)),
    "strided gradient": lambda attend, qkv, grad: plainly(attend, qkv, grad.mT.contiguous().mT),
    "misaligned gradient": lambda attend, qkv, grad: plainly(attend, qkv, misaligned(grad)),
    "negated gradient": lambda attend, qkv, grad: plainly(attend, qkv, torch._neg_view(grad)),
    "other strides from a hook": with_hooks(lambda x: x.mT.contiguous().mT),
    "other addresses from a hook": with_hooks(misaligned),
    "checkpointed": lambda attend, *rest: plainly(functools.partial(checkpoint, attend, use_reentrant=False), *rest),
    "twice backward": twice_backward,
    "batched gradients": batched_gradients,
    "with a tangent": with_a_tangent,
}


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("way", WAYS)
def test_it_equals_a_first_call(double, way, layout):
    def draw():
        sizes = [(2, 150, heads, 64) if layout == "bshd" else (2, heads, 150, 64) for heads in (4, 2, 2, 4)]
        return [normal(*size).requires_grad_() for size in sizes[:3]], normal(*sizes[3])

    attend = functools.partial(unattn.attention, is_causal=True, layout=layout)
    for _ in range(WARM_UP):
        plainly(attend, *draw())
    assert double is None or double.passes[-2:] == ["forward", "bound"]
    given = draw()
    repeated = [WAYS[way](attend, *given) for _ in range(2)]
    forget_plans()
    for got in repeated:
        assert_same(got, WAYS[way](attend, *given))


def test_sinks_keep_their_gradient(double):
    leaves = [*(normal(1, 150, 2, 64).requires_grad_() for _ in range(3)), normal(2).requires_grad_()]
    grad = normal(1, 150, 2, 64)
    first, *later = (plainly(lambda *x: unattn.attention(*x[:3], sinks=x[3]), leaves, grad) for _ in range(WARM_UP))
    assert_same(later[-1], first)
