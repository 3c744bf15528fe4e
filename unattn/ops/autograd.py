"""The one autograd rule. It differentiates a plan in an eager call, and a pair of ops in a traced one."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from unattn import _torch
from unattn.problem import DIFFERENTIABLE, Inputs, Outputs

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_differentiable = operator.itemgetter(*DIFFERENTIABLE)


class Passes(Protocol):
    def forward(self, inputs: Inputs) -> Outputs: ...

    def backward(
        self, inputs: Inputs, outputs: Outputs, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> Sequence[Tensor | None]:
        """The fields of Gradients."""


def run_passes(passes: Passes, inputs: Inputs, needs_gradients: bool, is_eager: bool = False) -> tuple[Any, ...]:
    """The fields of Outputs."""
    refuse_tangents(inputs)
    if needs_gradients:
        apply = _apply_plainly if is_eager else _Attention.apply
        return apply(passes, inputs, *_differentiable(inputs))
    return passes.forward(inputs)


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """A kernel would drop them without a word."""
    for argument in arguments if _torch.is_forward_ad_active() else ():
        if isinstance(argument, Tensor) and torch.autograd.forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError("unattn.attention has no forward-mode derivative")


def refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError("unattn.attention has no second derivative")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, inputs: Inputs, *differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, max_logit, rng_state = passes.forward(inputs)
        # Autograd forbids in-place edits of a view that was made in here.
        out = out.detach() if _torch.is_view(out) else out
        lse = lse.detach() if lse is not None and _torch.is_view(lse) else lse
        # One list whatever the backend, as activation checkpointing requires.
        saved = (*inputs, out, lse, rng_state)
        ctx.save_for_backward(*saved)
        ctx.passes, ctx.descriptions = passes, _describe(saved)
        if max_logit is not None or rng_state is not None:
            ctx.mark_non_differentiable(*(x for x in (max_logit, rng_state) if x is not None))
        ctx.set_materialize_grads(False)
        return out, lse, max_logit, rng_state

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        refuse_tangents((grad_out, grad_lse))
        if not _torch.is_traced():
            if _describe(saved) != ctx.descriptions:
                saved = _restore(saved, ctx.descriptions)
            grad_out, grad_lse = _in_memory(grad_out, saved[0]), _in_memory(grad_lse, saved[0])
        inputs, (out, lse, rng_state) = Inputs._make(saved[:-3]), saved[-3:]
        arguments = (inputs, Outputs(out, lse, None, rng_state), grad_out, grad_lse)
        if not torch.is_grad_enabled():
            return None, None, *ctx.passes.backward(*arguments)
        sources = (grad_out, grad_lse, *_differentiable(inputs))
        return None, None, *_Gradients.apply(ctx.passes, arguments, *sources)


_apply_plainly = _torch.plain_apply(_Attention)


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph. once_differentiable would let a gradient penalty count it as constant."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, arguments: tuple[Any, ...], *sources: Tensor | None) -> tuple[Any, ...]:
        return tuple(grad if grad is None else grad.detach() for grad in passes.backward(*arguments))

    backward = staticmethod(refuse_second_derivative)


def _describe(tensors: Sequence[Tensor | None]) -> list[tuple[Any, ...]]:
    return [
        (x.shape, x.dtype, x.device, x.stride(), type(x) in PLAIN_TENSORS, x.is_neg(), _torch.is_zero_tensor(x))
        for x in tensors
        if x is not None
    ]


def _restore(saved: Sequence[Tensor | None], descriptions: list[tuple[Any, ...]]) -> list[Tensor | None]:
    """A saved-tensor hook may give back the values in any form, where kernels rely on what they were planned for."""
    restored, remaining = list(saved), iter(descriptions)
    for index, tensor in enumerate(saved):
        if tensor is None or [then := next(remaining)] == _describe([tensor]):
            continue
        if (tensor.shape, tensor.dtype, tensor.device) != then[:3]:
            now = (tensor.shape, tensor.dtype, tensor.device)
            raise RuntimeError(
                f"unattn.attention saved a tensor as {then[:3]} for its backward pass, but got back {now}"
            )
        restored[index] = torch.empty(then[0], dtype=then[1], device=then[2]).copy_(tensor)
    return restored


def _in_memory(grad: Tensor | None, query: Tensor) -> Tensor | None:
    """A gradient may be a lazy negation, a lazy zero, or a subclass that wraps its values."""
    if grad is None or type(query) not in PLAIN_TENSORS:
        return grad
    if type(grad) in PLAIN_TENSORS and not (grad.is_neg() or _torch.is_zero_tensor(grad)):
        return grad
    return torch.empty(grad.shape, dtype=grad.dtype, device=grad.device).copy_(grad)
