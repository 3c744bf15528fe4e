"""Chooses the backend of the tangent and second-order passes."""

import warnings
from typing import Any, NamedTuple

from torch import Tensor

from unattn.backends import BUILT_IN, Backend
from unattn.backends.math import Math
from unattn.device import describe_device
from unattn.dispatch.checks.first_use import higher_objection
from unattn.dispatch.checks.samples import operands_of
from unattn.dispatch.plan import Plan
from unattn.dispatch.registry import why_unusable
from unattn.dispatch.rewrites import PadHeadDims, pad_head_dim
from unattn.errors import UnsupportedError, is_out_of_memory
from unattn.problem import Gradients, Inputs, Problem, Tangents

_failures: dict[tuple[Any, ...], str] = {}  # by backend, kind of call and pass


class HigherPasses(NamedTuple):
    backend: Backend
    problem: Problem  # with its head dims padded for the backend

    def tangent(self, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        out, lse = self.backend._tangent(self.problem, self._padded(inputs), self._padded(tangents))
        return out[..., : inputs.value.shape[3]], lse

    def second_order(
        self, inputs: Inputs, tangents: Tangents, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Gradients]:
        padded = self._padded(inputs), self._padded(tangents), pad_head_dim(grad_out, self.problem.dim_v)
        out, lse, (dq, dk, dv, *rest) = self.backend._second_order(self.problem, *padded, grad_lse)
        dim, dim_v = inputs.key.shape[3], inputs.value.shape[3]
        return out[..., :dim_v], lse, Gradients(dq[..., :dim], dk[..., :dim], dv[..., :dim_v], *rest)

    def _padded(self, tensors: Any) -> Any:
        dims = self.problem.dim, self.problem.dim, self.problem.dim_v
        qkv = (x if x is None else pad_head_dim(x, dim) for x, dim in zip(tensors, dims, strict=False))
        return tensors._make((*qkv, *tensors[3:]))


def higher_passes(problem: Problem, named: str, drew_dropout: Plan | None, second_order: bool) -> HigherPasses:
    """The named backend's if it has them, else the best of ours. They must repeat the forward pass's dropout."""
    candidates = [x for x in BUILT_IN if x._has_higher_passes and (x.name == named or not x.approximate)]
    candidates.sort(key=lambda x: x.name != named)
    drew, reasons = None, []
    if drew_dropout is not None and not problem.is_empty:
        drew = drew_dropout.forward_backend
        candidates = [x for x in candidates if drew and x.name == (drew._draws_like or drew.name)]
    for backend in [] if problem.is_empty else candidates:
        padded = PadHeadDims.simplify(problem, backend)
        if not (reason := _why_not(backend, padded, backend.name == named, second_order)):
            return HigherPasses(backend, padded)
        reasons.append(f", since {backend.name} {reason}")
    if drew_dropout is None or problem.is_empty:
        return HigherPasses(Math(), problem)
    raise UnsupportedError(
        f"with dropout_p, forward-mode and second derivatives need backend='math': no other pass can repeat "
        f"the draw of {drew.name if drew else 'a kernel that is yet to be chosen'}{''.join(reasons)}"
    )


def _why_not(backend: Backend, problem: Problem, is_named: bool, second_order: bool) -> str | None:
    if backend.name == "math":
        return None
    device = describe_device(problem.device)
    if refusal := why_unusable(backend, device) or "; ".join(backend._higher_refusals(problem, device)):
        return refusal
    kind = (backend, device, operands_of(problem), problem.features, is_named, second_order)
    if kind in _failures:
        return _failures[kind]
    try:
        backend._prepare_higher(problem, second_order)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        failure: str | None = f"could not prepare its kernel: {error}"
    else:
        failure = None if is_named else higher_objection(backend, problem, device, second_order)
    if failure:
        _failures[kind] = failure
        name = "second-order" if second_order else "tangent"
        warnings.warn(f"unattn is passing over the {name} pass of {backend.name}, which {failure[:2000]}", stacklevel=2)
    return failure
