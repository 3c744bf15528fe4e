"""The ops of the tangent and second-order passes. Each computes the output and the LSE again for itself.

They take the tangents that exist, and the places of those among the call's differentiable tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.arguments.table import Options
from unattn.dispatch.higher import HigherPasses, higher_passes
from unattn.dispatch.plan import plan_for
from unattn.ops import library
from unattn.ops.autograd import Tensors, differentiable
from unattn.ops.normalise import normalise
from unattn.ops.schema import CALL_SCHEMA, from_arguments, to_arguments
from unattn.problem import FIXED_GRADIENTS, Inputs, Tangents

_TANGENTS_AND_CALL = f"Tensor[] tangents, int[] places, {CALL_SCHEMA}"


def run_tangent(inputs: Inputs, options: Options, tangents: Tensors) -> Sequence[Tensor]:
    """The tangents of the output and the LSE."""
    return torch.ops.unattn.attention_tangent.default(*_present(tangents), *to_arguments(inputs, options))


def run_second_order(
    inputs: Inputs, options: Options, tangents: Tensors, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The results of `run_tangent`, and the tangents of the backward op's results."""
    arguments = (grad_out, grad_lse, *_present(tangents), *to_arguments(inputs, options))
    results = torch.ops.unattn.attention_second_order.default(*arguments)
    return results[:2], results[2:]


def in_places(tangents: Sequence[Tensor], places: Sequence[int], inputs: Inputs) -> list[Tensor | None]:
    """An entry for each differentiable tensor."""
    by_place = dict(zip(places, tangents, strict=True))
    return [by_place.get(place) for place in range(len(differentiable(inputs)))]


def _present(tangents: Tensors) -> tuple[list[Tensor], list[int]]:
    return [x for x in tangents if x is not None], [place for place, x in enumerate(tangents) if x is not None]


def _read(
    given: Sequence[Tensor], places: Sequence[int], call: Sequence[Any], second_order: bool
) -> tuple[HigherPasses, Inputs, Tangents]:
    problem, inputs, options = library.read_arguments(call)
    drew_dropout = plan_for(problem, options.backend, options.switched_off) if problem.dropout_p else None
    query, key, value, mask, sinks, *captures = in_places(given, places, inputs)
    moving = sum(1 << place - FIXED_GRADIENTS for place in places if place >= FIXED_GRADIENTS)
    if mask is not None or moving:
        mask_grad, capture_grads = options.mask_grad or mask is not None, options.capture_grads | moving
        options = options._replace(mask_grad=mask_grad, capture_grads=capture_grads)
        problem, inputs = normalise(from_arguments(call)[0], options)
    mask = mask if mask is None else mask[(None,) * (4 - mask.ndim)]
    sinks = sinks if sinks is None else sinks.to(problem.lse_dtype)
    passes = higher_passes(problem, options.backend, drew_dropout, second_order)
    return passes, inputs, Tangents(query, key, value, mask, sinks, captures)


def _tangent(given: Sequence[Tensor], places: Sequence[int], *call: Any) -> tuple[Tensor, ...]:
    passes, inputs, tangents = _read(given, places, call, second_order=False)
    return tuple(map(_as_result, passes.tangent(inputs, tangents)))


def _second_order(
    grad_out: Tensor | None, grad_lse: Tensor | None, given: Sequence[Tensor], places: Sequence[int], *call: Any
) -> list[Tensor]:
    passes, inputs, tangents = _read(given, places, call, second_order=True)
    if grad_out is None:
        grad_out = library.fake_forward(*call)[0].zero_()
    out, lse, grads = passes.second_order(inputs, tangents, grad_out, grad_lse)
    return [_as_result(out), _as_result(lse), *library.gradient_results(grads, call)]


def _as_result(tensor: Tensor) -> Tensor:
    """With the strides that the fake kernels promise, on axes of size 1 too."""
    return tensor.contiguous().flatten().view(tensor.shape)


def _fake_tangent(given: Sequence[Tensor], places: Sequence[int], *call: Any) -> tuple[Tensor, ...]:
    return library.fake_forward(*call)[:2]


def _fake_second_order(grad_out: Tensor | None, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    return [*_fake_tangent(*rest), *library.fake_gradients(rest[2:])]


library.define("attention_tangent", f"({_TANGENTS_AND_CALL}) -> (Tensor, Tensor)", _tangent, _fake_tangent)
library.define(
    "attention_second_order",
    f"(Tensor? grad_out, Tensor? grad_lse, {_TANGENTS_AND_CALL}) -> Tensor[]",
    _second_order,
    _fake_second_order,
)
