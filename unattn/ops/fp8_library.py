"""The torch.library ops of computed float8. They wrap the arguments, the fakes and the saved list of `library`'s."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn.dispatch.plan import Plan
from unattn.ops import library
from unattn.ops.call import Options, normalise
from unattn.ops.delayed import History
from unattn.ops.eager import load_saved, refuse_second_derivative
from unattn.ops.fp8 import Quantised, Recipe, choose_gradient_descale, measure_gradient, measure_inputs, plan_passes
from unattn.problem import Inputs, Problem

_CALL = f"{', '.join(f'bool {name}' for name in Recipe._fields)}, {library.CALL_SCHEMA}"
_RECIPE = len(Recipe._fields)


def run_ops(
    recipe: Recipe,
    inputs: Inputs,
    options: Options,
    choose_descales: Callable[[Tensor], Tensor],
    gradient_history: History | None,
) -> tuple[Any, ...]:
    """`run_directly`, for a call that is watched."""
    call = (*recipe, *library.op_arguments(inputs, options))  # what the arguments of all these ops end with
    descales = None if recipe.by_block else choose_descales(_measure(None, call))
    return torch.ops.unattn.attention_fp8.default(descales, *gradient_history or (None, None), *call)


def _measure(grad_out: Tensor | None, call: tuple[Any, ...]) -> Tensor:
    """The amax of `grad_out`, or without it those of query, key and value."""
    return torch.ops.unattn.fp8_amax.default(*[x.detach() if isinstance(x, Tensor) else x for x in (grad_out, *call)])


def _plan(call: tuple[Any, ...]) -> tuple[Recipe, Problem, Inputs, Plan]:
    recipe, (inputs, options) = Recipe(*call[:_RECIPE]), library.split_call(call[_RECIPE:])
    problem, inputs = normalise(inputs, options)
    problem = problem._replace(needs_lse=True)
    return recipe, problem, inputs, plan_passes(problem, recipe, options)


def _amax(grad_out: Tensor | None, *call: Any) -> Tensor:
    _, problem, inputs, _ = _plan(call)  # so that a call which cannot run raises before the history moves
    return measure_inputs(problem, inputs) if grad_out is None else measure_gradient(problem, inputs, grad_out)


def _fake_amax(grad_out: Tensor | None, *call: Any) -> Tensor:
    return call[_RECIPE].new_empty(3 if grad_out is None else 1, dtype=torch.float32)


def _forward(
    descales: Tensor | None, saved_history: Tensor | None, own_history: Tensor | None, *call: Any
) -> tuple[Tensor, ...]:
    recipe, problem, inputs, plan = _plan(call)
    return library.forward_results(Quantised(problem, recipe, plan, descales).as_plan(), problem, inputs)


def _backward(
    descales: Tensor | None, gradient_descale: Any, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor,
    lse: Tensor, rng_state: Tensor, *call: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    recipe, problem, inputs, plan = _plan(call)
    plan = Quantised(problem, recipe, plan, descales, lambda *_: gradient_descale).as_plan()
    return library.backward_results(plan, inputs, grad_out, grad_lse, out, lse, rng_state)


def _fake_backward(descales: Tensor | None, gradient_descale: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return library.fake_backward(*rest[:5], *rest[5 + _RECIPE :])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # Not among the saved tensors: other calls move the history before this one's backward.
    ctx.descales, saved, own, *call = inputs
    ctx.gradient_history = None if saved is None else History(saved, own)
    ctx.recipe = Recipe(*call[:_RECIPE])
    library.setup_context(ctx, tuple(call[_RECIPE:]), output)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    inputs, (out, lse, _max_logit, rng_state) = load_saved(ctx)
    recipe, options = ctx.recipe, ctx.options
    call = (*recipe, *inputs, *options)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = grad_lse if options.return_lse else None  # torch.compile may send zeros
    descale = None
    if recipe.rounds_gradient and not recipe.by_block:
        descale = choose_gradient_descale(_measure(grad_out, call), ctx.gradient_history, recipe)
    backward = torch.ops.unattn.attention_fp8_backward.default
    grads = backward(ctx.descales, descale, grad_out, grad_lse, out, lse, rng_state, *call)
    return *[None] * (3 + _RECIPE), *library.gradients_of_call(inputs, options, grads)


library.define("unattn::fp8_amax", f"(Tensor? grad_out, {_CALL}) -> Tensor", _amax, _fake_amax)
library.define(
    "unattn::attention_fp8",
    f"(Tensor? descales, Tensor? saved_history, Tensor? own_history, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    lambda _descales, _saved, _own, *call: library.fake_forward(*call[_RECIPE:]),
    (torch.Tag.nondeterministic_seeded,),
)
library.define(
    "unattn::attention_fp8_backward",
    "(Tensor? descales, Tensor? gradient_descale, Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
    f"Tensor rng_state, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
torch.library.register_autograd("unattn::attention_fp8", _differentiate, setup_context=_setup_context)
torch.library.register_autograd("unattn::attention_fp8_backward", refuse_second_derivative)
