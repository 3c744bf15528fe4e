"""The torch.library ops of computed float8. Each has arguments of its own before those of a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.arguments.table import Options
from unattn.dispatch.plan import Plan
from unattn.fp8.delayed import History
from unattn.fp8.step import Quantised, Recipe, choose_gradient_descale, measure_gradient, measure_inputs, plan_passes
from unattn.ops import library
from unattn.ops.duals import refuse_tangents
from unattn.ops.schema import CALL_SCHEMA, call_op, to_arguments
from unattn.problem import Inputs, Problem

_RECIPE_AND_CALL = f"{', '.join(f'bool {name}' for name in Recipe._fields)}, {CALL_SCHEMA}"
_RECIPE = len(Recipe._fields)


def run_ops(
    recipe: Recipe,
    inputs: Inputs,
    options: Options,
    choose_descales: Callable[[Tensor], Tensor],
    gradient_history: History | None,
) -> tuple[Any, ...]:
    """`run_directly`, for a call that is traced."""
    refuse_tangents(inputs)
    without_functions = inputs._replace(captures=None), options._replace(tape="", block_shape=())
    descales = (
        None if recipe.by_block else choose_descales(_measure(None, (*recipe, *to_arguments(*without_functions))))
    )
    return call_op("attention_fp8", (descales, *(gradient_history or (None, None)), *recipe), inputs, options)


class _Fp8Passes(library.OpPasses):
    def __init__(self, descales: Tensor | None, history: tuple[Any, Any], recipe: Recipe, options: Options) -> None:
        super().__init__(options)
        # Not among the saved tensors: other calls move the history before this one's backward.
        self._descales, self._history, self._recipe = descales, history, recipe

    def run_forward(self, call: tuple[Any, ...]) -> Sequence[Tensor]:
        return torch.ops.unattn.attention_fp8.default(self._descales, *self._history, *self._recipe, *call)

    def run_backward(self, grad_out: Tensor | None, saved: tuple[Any, ...], call: tuple[Any, ...]) -> Sequence[Tensor]:
        recipe, descale = self._recipe, None
        grad_out = torch.zeros_like(saved[1]) if grad_out is None else grad_out
        if recipe.rounds_gradient and not recipe.by_block:
            history = None if self._history[0] is None else History(*self._history)
            descale = choose_gradient_descale(_measure(grad_out, (*recipe, *call)), history, recipe)
        return self.backward_op("attention_fp8_backward")(self._descales, descale, grad_out, *saved, *recipe, *call)


def _measure(grad_out: Tensor | None, call: tuple[Any, ...]) -> Tensor:
    """The amax of `grad_out`, or without it those of query, key and value."""
    return torch.ops.unattn.fp8_amax.default(*map(_detached, (grad_out, *call)))


def _detached(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_detached(item) for item in argument]
    return argument.detach() if isinstance(argument, Tensor) else argument


def _plan(call: tuple[Any, ...]) -> tuple[Recipe, Problem, Inputs, Plan]:
    recipe, (problem, inputs, options) = Recipe(*call[:_RECIPE]), library.read_arguments(call[_RECIPE:])
    return recipe, problem, inputs, plan_passes(problem, recipe, options)


def _amax(grad_out: Tensor | None, *call: Any) -> Tensor:
    _, problem, inputs, _ = _plan(call)  # so that a call which cannot run raises before the history moves
    return measure_inputs(problem, inputs) if grad_out is None else measure_gradient(problem, inputs, grad_out)


def _fake_amax(grad_out: Tensor | None, *call: Any) -> Tensor:
    return call[_RECIPE].new_empty(3 if grad_out is None else 1, dtype=torch.float32)


def _forward(descales: Tensor | None, saved: Tensor | None, own: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    recipe, problem, inputs, plan = _plan(call)
    return library.forward_results(Quantised(problem, recipe, plan, descales).as_plan(), inputs)


def _differentiate(descales: Tensor | None, saved: Tensor | None, own: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    passes_for = functools.partial(_Fp8Passes, descales, (saved, own), Recipe(*call[:_RECIPE]))
    return library.differentiate(passes_for, call[_RECIPE:])


def _backward(descales: Tensor | None, gradient_descale: Any, *rest: Any) -> tuple[Tensor, ...]:
    recipe, problem, inputs, plan = _plan(rest[5:])
    plan = Quantised(problem, recipe, plan, descales, lambda *_: gradient_descale).as_plan()
    return library.backward_results(plan, inputs, rest[:5], rest[5 + _RECIPE :])


library.define("fp8_amax", f"(Tensor? grad_out, {_RECIPE_AND_CALL}) -> Tensor", _amax, _fake_amax)
library.define_forward(
    "attention_fp8",
    f"Tensor? descales, Tensor? saved_history, Tensor? own_history, {_RECIPE_AND_CALL}",
    _forward,
    lambda _descales, _saved, _own, *call: library.fake_forward(*call[_RECIPE:]),
    _differentiate,
)
library.define_backward(
    "attention_fp8_backward",
    f"Tensor? descales, Tensor? gradient_descale, Tensor grad_out, {library.SAVED_SCHEMA}, {_RECIPE_AND_CALL}",
    _backward,
    lambda _descales, _descale, *rest: library.fake_backward(*rest[:5], *rest[5 + _RECIPE :]),
)
