"""`math` maps and differentiates a `score_mod` with torch.func, whatever modes and hooks the caller has set."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import unattn
from tests.harness.targets import DEVICE

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*lgamma"),
    pytest.mark.parametrize("bend", [torch.tanh, torch.lgamma], ids=["in the kernels", "only in torch"]),
]


def ours(bend, x, table):
    return unattn.attention(x, x, x, score_mod=lambda s, b, h, q, kv: bend(s * s + 1) * table[kv], layout="bhsd")


def formula(bend, x, table):
    return (bend((x @ x.mT / 2).square() + 1) * table).softmax(-1) @ x


def inputs():
    torch.compiler.reset()
    return [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in ((1, 2, 5, 4), 5)]


def gradients(function, tensors, **options):
    return torch.autograd.grad(function(*tensors).sin().sum(), tensors, **options)


def test_a_tangent_inside_compile(bend):
    def tangent(function, *tensors):
        return torch.func.jvp(functools.partial(function, bend), tensors, tuple(x.cos() for x in tensors))

    tensors = [x.detach() for x in inputs()]
    got = torch.compile(tangent, fullgraph=True, backend="aot_eager")(ours, *tensors)
    torch.testing.assert_close(got, tangent(formula, *tensors))


def test_compiled_and_selectively_checkpointed_gradients(bend):
    tensors, attend = inputs(), functools.partial(ours, bend)
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    for function in (
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
        functools.partial(checkpoint, attend, use_reentrant=False, context_fn=contexts),
    ):
        torch.testing.assert_close(gradients(function, tensors), gradients(functools.partial(formula, bend), tensors))


@pytest.mark.parametrize("counts_flops", [False, True])
def test_a_double_backward_under_hooks(bend, counts_flops):
    def second(function):
        first = gradients(functools.partial(function, bend), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    tensors, saved = inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        with FlopCounterMode(display=False) if counts_flops else contextlib.nullcontext():
            got = second(ours)
        saved.clear()
        tensors[0].sin()
    assert len(saved) == 1  # the caller's hooks are back
    torch.testing.assert_close(got, second(formula))
