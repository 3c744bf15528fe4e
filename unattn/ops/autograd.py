"""The forward pass's autograd rule. It differentiates a plan in an eager call, and a pair of ops in a traced one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from unattn import _torch
from unattn.ops.duals import has_tangents, refuse_tangents
from unattn.problem import DIFFERENTIABLE, FIXED_GRADIENTS, Gradients, Inputs, Outputs

Tensors = Sequence[Tensor | None]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_fixed_differentiable, _FIXED = operator.itemgetter(*DIFFERENTIABLE[:-1]), len(Inputs._fields) - 1


class Passes(Protocol):
    def forward(self, inputs: Inputs) -> tuple[Any, ...]:
        """The fields of Outputs."""

    def backward(
        self, inputs: Inputs, outputs: Outputs, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> Gradients: ...


class Ops(Passes, Protocol):
    """Passes that are ops, and so have derivatives of their own."""

    def attend(self, inputs: Inputs) -> tuple[Any, ...]:
        """As `forward`, but seen by autograd."""


class SavedForm:
    """What the saved tensors were like in the forward pass. Calls with the same metadata may share one.

    A saved-tensor hook may give back the values in any form, where kernels rely on what they were planned for.
    """

    def __init__(self) -> None:
        self._descriptions: list[tuple[Any, ...]] = []
        self._checks: list[tuple[int, Callable[[Any], bool]]] = []
        self._has_been_seen = False

    def note(self, saved: Sequence[Tensor | None]) -> None:
        self._descriptions = self._descriptions or _describe(saved)

    def holds(self, saved: Sequence[Tensor | None]) -> bool:
        """False until `restore` has twice found them unchanged."""
        for index, is_alike in self._checks:
            if not is_alike(saved[index]):
                return False
        return bool(self._checks)

    def restore(self, saved: Sequence[Tensor | None]) -> Sequence[Any]:
        if self.holds(saved):
            return saved
        if _describe(saved) != self._descriptions:
            return _restore(saved, self._descriptions)
        if self._has_been_seen:  # the checks pay only if they are used again
            self._checks = [(index, _torch.metadata_check(x)) for index, x in enumerate(saved) if x is not None]
        self._has_been_seen = True
        return saved


def run_passes(
    passes: Passes, inputs: Inputs, needs_gradients: bool, form: SavedForm | None = None,
    as_ops: Callable[[], Ops] | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The fields of Outputs. Only an eager call may bring a `form`. Without `as_ops` it has only a backward pass."""
    if _torch.is_forward_ad_active():
        if as_ops is None:
            refuse_tangents(inputs)
        elif has_tangents(inputs):
            return as_ops().attend(inputs)
    if not needs_gradients:
        return passes.forward(inputs)
    apply = _Attention.apply if form is None else _apply_plainly
    return apply((passes, inputs, form or SavedForm(), as_ops), *differentiable(inputs))


def record_in_op(passes: Ops, inputs: Inputs, primals: Inputs) -> tuple[Any, ...]:
    """For the op's autograd kernel. `primals` lack the tangents, which the backward pass must still see."""
    return _apply_in_op((passes, inputs, SavedForm(), lambda: passes), *differentiable(primals))


def differentiable(inputs: Inputs) -> tuple[Tensor | None, ...]:
    return _fixed_differentiable(inputs) + (inputs.captures or ())


def with_differentiable(inputs: Inputs, tensors: Tensors) -> Inputs:
    fixed: dict[str, Any] = {Inputs._fields[index]: x for index, x in zip(DIFFERENTIABLE[:-1], tensors, strict=False)}
    return inputs._replace(**fixed, captures=tuple(tensors[FIXED_GRADIENTS:]) or None)


def flat_gradients(grads: Gradients, inputs: Inputs) -> tuple[Tensor | None, ...]:
    """In the order of `differentiable`. A capture that no function uses for a score has none."""
    if inputs.captures is None:
        return grads[:-1]
    return *grads[:-1], *(grads.captures or [None] * len(inputs.captures))


def refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError("unattn.attention has no second derivative with fp8= or context parallelism")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Passes, Inputs, SavedForm, Any], *sources: Tensor | None) -> tuple[Any, ...]:
        passes, inputs, form, ctx.as_ops = call
        out, lse, max_logit, rng_state = passes.forward(inputs)
        # Autograd forbids in-place edits of a view that was made in here.
        out = out.detach() if _torch.is_view(out) else out
        lse = lse.detach() if lse is not None and _torch.is_view(lse) else lse
        # One list whatever the backend, as activation checkpointing requires.
        saved = (*inputs[:_FIXED], *(inputs.captures or ()), out, lse, rng_state)
        ctx.save_for_backward(*saved)
        ctx.passes, ctx.form = passes, form
        form.note(saved)
        if max_logit is not None or rng_state is not None:
            ctx.mark_non_differentiable(*(x for x in (max_logit, rng_state) if x is not None))
        ctx.set_materialize_grads(False)
        return out, lse, max_logit, rng_state

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return None, *run_backward(ctx.passes, ctx.form, ctx.as_ops, ctx.saved_tensors, grad_out, grad_lse)


def run_backward(
    passes: Passes, form: SavedForm, as_ops: Callable[[], Ops] | None, saved: Sequence[Any], grad_out: Tensor | None,
    grad_lse: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """In the order of `differentiable`. `saved` has the inputs, the captures, `out`, `lse` and `rng_state`."""
    is_watched = torch.is_grad_enabled() or _torch.is_forward_ad_active()
    if _torch.is_traced():
        is_watched = is_watched or _torch.is_transformed()
    else:
        saved = form.restore(saved)
        is_watched = is_watched or _torch.is_mapped_by_autograd(grad_out) or _torch.is_mapped_by_autograd(grad_lse)
        grad_out, grad_lse = _in_memory(grad_out, saved[0]), _in_memory(grad_lse, saved[0])
    inputs, (out, lse, rng_state) = Inputs._make((*saved[:_FIXED], tuple(saved[_FIXED:-3]) or None)), saved[-3:]
    arguments = (inputs, Outputs(out, lse, None, rng_state), grad_out, grad_lse)
    if not is_watched:
        return flat_gradients(passes.backward(*arguments), inputs)
    if as_ops is not None:
        return flat_gradients(as_ops().backward(*arguments), inputs)
    refuse_tangents((grad_out, grad_lse))
    if not torch.is_grad_enabled():
        return flat_gradients(passes.backward(*arguments), inputs)
    sources = (grad_out, grad_lse, *differentiable(inputs))
    return _Gradients.apply(passes, arguments, *sources)


_apply_plainly, _apply_in_op = _torch.plain_apply(_Attention), _torch.apply_in_op(_Attention)


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph. once_differentiable would let a gradient penalty count it as constant."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, arguments: tuple[Any, ...], *sources: Tensor | None) -> tuple[Any, ...]:
        return tuple(
            grad if grad is None else grad.detach()
            for grad in flat_gradients(passes.backward(*arguments), arguments[0])
        )

    backward = staticmethod(refuse_second_derivative)


def _describe(tensors: Sequence[Tensor | None]) -> list[tuple[Any, ...]]:
    return [
        (x.shape, x.dtype, x.device, x.stride(), type(x) in PLAIN_TENSORS, x.is_neg(), _torch.is_zero_tensor(x))
        for x in tensors
        if x is not None
    ]


def _restore(saved: Sequence[Tensor | None], descriptions: list[tuple[Any, ...]]) -> list[Tensor | None]:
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
