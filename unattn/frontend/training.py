"""The autograd rule's short cut for a repeated call that has only `out` and the gradients of query, key and value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.dispatch.plan import Plan
from unattn.kernels.launch import RESULT_ALIGNMENT, BackwardLaunch
from unattn.ops.autograd import PLAIN_TENSORS, Ops, Passes, SavedForm, run_backward
from unattn.problem import Inputs


class BoundTraining:
    """Serves calls with the same metadata. Whatever is unusual about a backward pass goes to the whole rule."""

    def __init__(self, plan: Plan, passes: Passes, as_ops: Callable[[], Ops]) -> None:
        self._plan, self._passes, self._as_ops, self._form = plan, passes, as_ops, SavedForm()
        # For gradients that are like the last one.
        self._backward: tuple[Callable[[Tensor], bool], BackwardLaunch | None] = (lambda _: False, None)

    def attend(self, inputs: Inputs) -> Tensor:
        return _apply((self, inputs), inputs[0], inputs[1], inputs[2])

    def forward(self, ctx: Any, inputs: Inputs) -> Tensor:
        out, lse, _, _ = self._passes.forward(inputs)
        saved = (*inputs[:-1], out, lse, None)
        ctx.save_for_backward(*saved)
        self._form.note(saved)
        return out

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Sequence[Any]:
        is_watched = _torch.is_traced() or torch.is_grad_enabled() or _torch.is_forward_ad_active()
        if not is_watched and self._form.holds(saved) and not saved[-3].data_ptr() % RESULT_ALIGNMENT:
            inputs, (is_alike, launch) = Inputs._make((*saved[:-3], None)), self._backward
            if not is_alike(grad_out):
                launch = self._bind(inputs, grad_out)
            if grads := launch and launch.run(inputs, saved[-3], saved[-2], grad_out, None):
                return grads
        return run_backward(self._passes, self._form, self._as_ops, saved, grad_out, None)

    def _bind(self, inputs: Inputs, grad_out: Tensor) -> BackwardLaunch | None:
        is_lazy = grad_out.is_neg() or _torch.is_zero_tensor(grad_out) or _torch.is_mapped_by_autograd(grad_out)
        if is_lazy or type(grad_out) not in PLAIN_TENSORS:
            return None
        launch = self._plan.bind_backward(inputs, grad_out)
        self._backward = _torch.metadata_check(grad_out), launch
        return launch


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[BoundTraining, Inputs], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.training = call[0]
        return call[0].forward(ctx, call[1])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.training.backward(ctx.saved_tensors, grad_out)
        return None, grads[0], grads[1], grads[2]


_apply = _torch.plain_apply(_Attention)
