"""The eager path, which goes from a cached plan straight to the kernel."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unattn.dispatch.plan import Plan
from unattn.problem import Inputs, Outputs

DIFFERENTIABLE = 5  # the leading fields of Inputs: query, key, value, mask, sinks


def run_plan(plan: Plan, inputs: Inputs, needs_gradients: bool) -> tuple[Any, ...]:
    # Forward-mode gradients must reach the Function, which refuses them, or they would be dropped.
    if needs_gradients or forward_ad._current_level >= 0:
        return _Attention.apply(*inputs[:DIFFERENTIABLE], inputs, plan)
    return plan.forward(inputs)


def save_for_backward(ctx: Any, inputs: Inputs, outputs: Outputs) -> None:
    """Saves one list whatever the backend, as activation checkpointing requires."""
    ctx.save_for_backward(*inputs, outputs.out, outputs.lse, outputs.rng_state)
    ctx.mark_non_differentiable(*(tensor for tensor in outputs[2:] if tensor is not None))
    ctx.set_materialize_grads(False)


def load_saved(ctx: Any) -> tuple[Inputs, Outputs]:
    *inputs, out, lse, rng_state = ctx.saved_tensors
    return Inputs(*inputs), Outputs(out, lse, None, rng_state)


def refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError("unattn.attention has no second derivative")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        inputs: Inputs = arguments[-2]
        plan: Plan = arguments[-1]
        out, lse, *rest = plan.forward(inputs)
        # Autograd forbids in-place edits of a view that was made in here.
        outputs = Outputs(out.detach(), lse if lse is None else lse.detach(), *rest)
        save_for_backward(ctx, inputs, outputs)
        ctx.plan = plan
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        inputs, outputs = load_saved(ctx)
        if not torch.is_grad_enabled():
            return *ctx.plan.backward(inputs, outputs, grad_out, grad_lse), None, None
        arguments = (inputs, outputs, grad_out, grad_lse)
        return *_Gradients.apply(ctx.plan, arguments, grad_out, grad_lse, *inputs[:DIFFERENTIABLE]), None, None


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph. once_differentiable would let a gradient penalty count it as constant."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, arguments: tuple[Any, ...], *sources: Tensor | None) -> tuple[Any, ...]:
        return tuple(grad if grad is None else grad.detach() for grad in plan.backward(*arguments))

    backward = staticmethod(refuse_second_derivative)
