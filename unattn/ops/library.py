"""The torch.library ops, for calls that are compiled, exported or otherwise traced.

Whatever depends on sizes, strides, values or the grad mode is decided in here, when the op runs.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import Options
from unattn.dispatch.plan import Plan, plan_for
from unattn.ops.autograd import PLAIN_TENSORS, refuse_second_derivative, run_passes
from unattn.ops.duals import has_tangents, no_forward_mode
from unattn.ops.flops import tell_flop_counters
from unattn.ops.normalise import normalise
from unattn.ops.schema import CALL_SCHEMA, from_arguments, to_arguments
from unattn.ops.validate import validate, with_gradient_needs
from unattn.ops.watchers import tell_watchers
from unattn.problem import FIXED_GRADIENTS, Gradients, Inputs, Outputs, Problem, lse_dtype, out_dtype

FORWARD_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"  # the fields of Outputs, empty where those are None
BACKWARD_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"  # likewise, of Gradients
SAVED_SCHEMA = "Tensor? grad_lse, Tensor out, Tensor lse, Tensor rng_state"

_WITH_CAPTURES = "_with_captures"
_PLAIN_INPUTS = {*PLAIN_TENSORS, list, float, type(None)}
_library = torch.library.Library("unattn", "FRAGMENT")


def are_plain(inputs: Inputs) -> bool:
    """Whether a kernel can read these tensors' memory directly."""
    return not inputs.query.is_meta and _PLAIN_INPUTS.issuperset(map(type, inputs[:-1] + (inputs.captures or ())))


def read_arguments(call: Sequence[Any]) -> tuple[Problem, Inputs, Options]:
    inputs, options = from_arguments(call)
    validate(inputs, options)
    problem, inputs = normalise(inputs, options)
    return problem._replace(needs_lse=True), inputs, options


def forward_results(plan: Plan, inputs: Inputs) -> tuple[Tensor, ...]:
    out, lse, max_logit, rng_state = plan.forward(inputs)
    if max_logit is None:
        max_logit = out.new_empty(0, dtype=torch.float32)
    if rng_state is None:
        rng_state = out.new_zeros(2 if plan.forward_chain.problem.dropout_p else 0, dtype=torch.int64)
    return out, lse, max_logit, rng_state


def backward_results(plan: Plan, inputs: Inputs, saved: Sequence[Any], call: Sequence[Any]) -> tuple[Tensor, ...]:
    """`saved` are the gradients of the output and the LSE, then those two and the RNG state."""
    grad_out, grad_lse, out, lse, rng_state = saved
    grads = plan.backward(inputs, Outputs(out.contiguous(), lse.contiguous(), None, rng_state), grad_out, grad_lse)
    return gradient_results(grads, call)


def gradient_results(grads: Gradients, call: Sequence[Any]) -> tuple[Tensor, ...]:
    wanted = differentiated(*from_arguments(call))
    pairs = itertools.zip_longest((*grads[:-1], *(grads.captures or ()))[: len(wanted)], wanted)
    return tuple(
        call[0].new_empty(0)
        if x is None
        else x.new_zeros(x.shape)
        if grad is None
        else grad.to(x.dtype).contiguous().view(x.shape)
        for grad, x in pairs
    )


def fake_forward(*call: Any) -> tuple[Tensor, ...]:
    (query, _, value, *_), options = from_arguments(call)
    batch, tokens, heads, _ = query.shape
    return (
        query.new_empty((batch, tokens, heads, value.shape[3]), dtype=out_dtype(query.dtype)),
        query.new_empty((batch, heads, tokens), dtype=lse_dtype(query.dtype)),
        query.new_empty(heads if options.return_max_logit else 0, dtype=torch.float32),
        query.new_empty(2 if options.dropout_p else 0, dtype=torch.int64),
    )


def fake_backward(
    grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, lse: Tensor, rng_state: Tensor, *call: Any
) -> tuple[Tensor, ...]:
    return fake_gradients(call)


def fake_gradients(call: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple(
        call[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in differentiated(*from_arguments(call))
    )


class OpPasses:
    """A forward op and a backward op, for the autograd rule. A subclass has other arguments before the call's."""

    def __init__(self, options: Options) -> None:
        self.options, self._below_autograd = options, _torch.below_this_autograd()

    @classmethod
    def like(cls, plan: Plan, options: Options) -> "OpPasses":
        """For an eager call that ran on `plan`. Only its own backend can repeat a dropout draw."""
        backend = plan.forward_backend if options.dropout_p else None
        return cls(options if backend is None else options._replace(backend=backend.name))

    def attend(self, inputs: Inputs) -> tuple[Any, ...]:
        return tuple(self.run_forward(to_arguments(inputs, self.options)))

    def forward(self, inputs: Inputs) -> Outputs:
        return Outputs(*self._below_autograd(self.attend, inputs))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor | None, grad_lse: Tensor | None) -> Gradients:
        grad_lse = grad_lse if self.options.return_lse else None  # torch.compile may send zeros
        saved = (grad_lse, outputs.out, outputs.lse, outputs.rng_state)
        grads = self.run_backward(grad_out, saved, to_arguments(inputs, self.options))
        return wanted_gradients(grads, inputs, self.options)

    def run_forward(self, call: tuple[Any, ...]) -> Sequence[Tensor]:
        return torch.ops.unattn.attention.default(*call)

    def run_backward(self, grad_out: Tensor | None, saved: tuple[Any, ...], call: tuple[Any, ...]) -> Sequence[Tensor]:
        return self.backward_op("attention_backward")(grad_out, *saved, *call)

    def backward_op(self, name: str) -> Any:
        return getattr(torch.ops.unattn, name + _WITH_CAPTURES if self.options.capture_grads else name).default


def differentiate(passes_for: Callable[[Options], OpPasses], call: Sequence[Any]) -> tuple[Tensor, ...]:
    """The autograd kernel of a forward op that has only a backward pass."""
    inputs, options = from_arguments(call)
    if has_tangents(inputs):
        raise no_forward_mode("with fp8=")
    needs = with_gradient_needs(inputs, options._replace(backward=False))
    return tuple(run_passes(passes_for(needs if needs.backward else options), inputs, needs.backward))


def define(name: str, schema: str, kernel: Any, fake: Any, tags: tuple[torch.Tag, ...] = ()) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    # Under torch.func, Dynamo may pass over the caller and then compile the op's own Python.
    _library.impl(name, _torch.not_compiled(torch.no_grad()(kernel)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"unattn::{name}", fake, lib=_library)


def define_autograd(name: str, kernel: Any) -> None:
    names = list(_torch.op_defaults(getattr(torch.ops.unattn, name)))
    lists = [place for place, each in enumerate(names) if each in ("neighborhood", "block_shape")]

    def prepared(*given: Any) -> Any:
        tell_flop_counters()  # a recorded program has no other code of ours that runs before they look
        arguments = list(given)
        for place in lists:
            if place < len(given) and given[place] is None:  # as AOTInductor passes an empty list
                arguments[place] = []
        return kernel(*arguments)

    # register_autograd would drop a tangent, and could not tell the forward pass that gradients are needed.
    _library.impl(name, _torch.not_compiled(prepared), "Autograd")


def define_vmap(name: str, rule: Any) -> None:
    torch.library.register_vmap(f"unattn::{name}", _torch.not_compiled(rule), lib=_library)


def define_autograds_vmap(name: str, kernel: Any) -> None:
    _library.impl(name, _torch.not_compiled(kernel), "Batched")


def define_forward(name: str, schema: str, kernel: Any, fake: Any, autograd_kernel: Any = None) -> None:
    define(name, f"({schema}) -> {FORWARD_RESULTS}", kernel, fake, (torch.Tag.nondeterministic_seeded,))
    if autograd_kernel is not None:
        define_autograd(name, autograd_kernel)


def define_backward(name: str, schema: str, kernel: Any, fake: Any, is_last_derivative: bool = True) -> None:
    """And a twin whose results go on with the captures' gradients, since those of a released op cannot grow."""
    define(name, f"({schema}) -> {BACKWARD_RESULTS}", kernel, fake)
    define(name + _WITH_CAPTURES, f"({schema}) -> Tensor[]", lambda *x: list(kernel(*x)), lambda *x: list(fake(*x)))
    for each in (name, name + _WITH_CAPTURES) if is_last_derivative else ():
        torch.library.register_autograd(f"unattn::{each}", refuse_second_derivative, lib=_library)


def differentiated(inputs: Inputs, options: Options) -> list[Tensor | None]:
    """For each result of a backward op, its input, or None if it is not wanted."""
    captures = enumerate(inputs.captures or () if options.capture_grads else ())
    wanted = [x if options.capture_grads >> number & 1 else None for number, x in captures]
    return [*inputs[:3], inputs.mask if options.mask_grad else None, inputs.sinks, *wanted]


def wanted_gradients(results: Sequence[Tensor], inputs: Inputs, options: Options) -> Gradients:
    """From those of a backward op."""
    wanted = [None if x is None else grad for x, grad in zip(differentiated(inputs, options), results, strict=True)]
    return Gradients(*wanted[:FIXED_GRADIENTS], wanted[FIXED_GRADIENTS:])  # type: ignore[arg-type,call-arg]


def _forward(*call: Any) -> tuple[Tensor, ...]:
    problem, inputs, options = read_arguments(call)
    plan = plan_for(problem, options.backend, options.switched_off)
    results = forward_results(plan, inputs)
    tell_watchers(plan, options)
    return results


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    saved, call = arguments[:5], arguments[5:]
    problem, inputs, options = read_arguments(call)
    return backward_results(plan_for(problem, options.backend, options.switched_off), inputs, saved, call)


# ops/derivatives.py has their autograd kernels.
define_forward("attention", CALL_SCHEMA, _forward, fake_forward)
define_backward(
    "attention_backward",
    f"Tensor? grad_out, {SAVED_SCHEMA}, {CALL_SCHEMA}",
    _backward,
    fake_backward,
    is_last_derivative=False,
)
