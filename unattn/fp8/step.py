"""Computed float8 as a step around the usual plans: stored float8 forward, and its values in 16 bits backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.table import Options
from unattn.dispatch.plan import Plan, plan_for
from unattn.dispatch.rewrites import Dequantise
from unattn.fp8 import delayed
from unattn.fp8.quantise import (
    E4M3,
    E5M2,
    descale_of,
    exponent_for,
    largest,
    quantise,
    round_blocks,
    round_tensor,
    token_amax,
)
from unattn.ops.autograd import run_passes
from unattn.ops.normalise import normalise
from unattn.problem import FLOAT8, Gradients, Inputs, Outputs, Problem, Side
from unattn.tokens import locate_tokens

DESCALES = ("q_descale", "k_descale", "v_descale")
# Doublings left free above a delayed gradient. Its peak jumps between steps, and e5m2 has range to spare.
_GRADIENT_HEADROOM = 6


class Recipe(NamedTuple):
    """What an `Fp8` asks of a call, in types that an op's schema can carry."""

    by_block: bool
    rounds_gradient: bool
    is_training: bool

    def stored_problem(self, problem: Problem) -> Problem | None:
        """The forward pass on float8 tensors; or None if it must take their values in 16 bits."""
        # With dropout one kernel must run both passes, and none has a float8 backward.
        if self.by_block or ((problem.dropout_p or problem.is_empty) and problem.key_dtype not in FLOAT8):
            return None
        dtypes = {name: E4M3 for name in ("dtype", "key_dtype", "value_dtype") if getattr(problem, name) not in FLOAT8}
        return problem._replace(**dtypes, backward=False, lse_grad=False, mask_grad=False)  # type: ignore[arg-type]


def run_directly(
    recipe: Recipe,
    inputs: Inputs,
    options: Options,
    choose_descales: Callable[[Tensor], Tensor],
    gradient_history: delayed.History | None,
) -> tuple[Any, ...]:
    """The eager path. `choose_descales` is given the amaxes of query, key and value."""
    problem, inputs = normalise(inputs, options)
    plan = plan_passes(problem, recipe, options)  # first, so that a call which cannot run leaves the history alone
    descales = None if recipe.by_block else choose_descales(measure_inputs(problem, inputs))

    def gradient_descale(saved: Inputs, grad_out: Tensor) -> Tensor:
        return choose_gradient_descale(measure_gradient(problem, saved, grad_out), gradient_history, recipe)

    return run_passes(Quantised(problem, recipe, plan, descales, gradient_descale).as_plan(), inputs, options.backward)


def plan_passes(problem: Problem, recipe: Recipe, options: Options) -> Plan:
    """Both passes take what `Quantised` makes of the inputs."""
    stored = recipe.stored_problem(problem)
    if stored is None:
        return plan_for(problem, options.backend, options.switched_off)
    forward = plan_for(stored, options.backend, options.switched_off).forward_chain
    backward = plan_for(problem, options.backend, options.switched_off).backward_chain if problem.backward else None
    return Plan(forward, backward and Dequantise(problem, backward))


def measure_inputs(problem: Problem, inputs: Inputs) -> Tensor:
    """The amaxes of query, key and value, without their padding. 0 for one that is in float8 already."""
    q_inside = _inside(problem.q, inputs.q_offsets, inputs.q_lens)
    kv_inside = None if inputs.key.dtype in FLOAT8 else _inside(problem.kv, inputs.kv_offsets, inputs.kv_lens)
    return torch.stack(
        [
            x.new_zeros((), dtype=torch.float32) if x.dtype in FLOAT8 else largest(token_amax(x), inside)
            for x, inside in ((inputs.query, q_inside), (inputs.key, kv_inside), (inputs.value, kv_inside))
        ]
    )


def measure_gradient(problem: Problem, inputs: Inputs, grad_out: Tensor) -> Tensor:
    return largest(token_amax(grad_out), _inside(problem.q, inputs.q_offsets, inputs.q_lens))[None]


def choose_gradient_descale(amax: Tensor, history: delayed.History | None, recipe: Recipe) -> Tensor:
    exponent = exponent_for(amax, E5M2)
    if history is not None:
        exponent = (delayed.advance if recipe.is_training else delayed.recall)(exponent, history)
        exponent = torch.where(exponent > 0, exponent + _GRADIENT_HEADROOM, 0)
    return descale_of(exponent)[0]


def _inside(side: Side, offsets: Tensor | None, lens: Tensor | None) -> Tensor | None:
    given = lens if offsets is None else offsets
    return None if given is None else locate_tokens(side, offsets, lens, given.device)[1]


class Quantised:
    """A step that quantises its inputs for `inner`. Rounding counts as the identity in the gradient.

    `descales` holds those of query, key and value, and `gradient_descale` gives the one for the output's gradient.
    Block scaling uses neither.
    """

    def __init__(
        self,
        problem: Problem,
        recipe: Recipe,
        inner: Plan,
        descales: Tensor | None,
        gradient_descale: Callable[[Inputs, Tensor], Tensor] | None = None,
    ) -> None:
        self.problem = problem
        self._recipe, self._inner, self._descales, self._gradient_descale = recipe, inner, descales, gradient_descale

    def as_plan(self) -> Plan:
        return Plan(self, self)

    def forward(self, inputs: Inputs) -> Outputs:
        outputs = self._inner.forward(self._convert(inputs))
        return outputs._replace(out=outputs.out.to(self.problem.out_dtype))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if self._recipe.rounds_gradient and self._recipe.by_block:
            grad_out = round_blocks(grad_out, 3, E5M2)
        elif self._recipe.rounds_gradient:
            assert self._gradient_descale is not None
            grad_out = round_tensor(grad_out, self._gradient_descale(inputs, grad_out), E5M2)
        return self._inner.backward(self._convert(inputs), outputs, grad_out, grad_lse)

    def _convert(self, inputs: Inputs) -> Inputs:
        problem = self.problem
        if self._descales is None:
            return self._round_blocks(inputs)
        is_stored = self._inner.forward_chain.problem.dtype in FLOAT8
        changes = {}
        for name, descale_name, tensor, descale in zip(inputs._fields, DESCALES, inputs, self._descales, strict=False):
            if tensor is None or tensor.itemsize == 1:
                continue
            changes[name] = (quantise if is_stored else round_tensor)(tensor, descale, E4M3)
            if is_stored:
                changes[descale_name] = descale.expand(problem.sequences, problem.heads_kv)
        return inputs._replace(**changes)

    def _round_blocks(self, inputs: Inputs) -> Inputs:
        """Blocks lie along the axis that a product sums over. For values that is the tokens, so padding is zeroed."""
        inside = _inside(self.problem.kv, inputs.kv_offsets, inputs.kv_lens)
        value = inputs.value if inside is None else torch.where(inside[..., None, None], inputs.value, 0)
        return inputs._replace(
            query=round_blocks(inputs.query, 3, E4M3),
            key=round_blocks(inputs.key, 3, E4M3),
            value=round_blocks(value, 1, E4M3),
        )
