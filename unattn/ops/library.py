"""The torch.library ops, for calls that are compiled, exported or otherwise watched, and the way past them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unattn.dispatch.plan import Plan, plan_for
from unattn.ops.call import Options, normalise
from unattn.ops.eager import DIFFERENTIABLE, load_saved, refuse_second_derivative, run_plan, save_for_backward
from unattn.problem import Inputs, Outputs, Problem, lse_dtype, out_dtype

_TENSORS = len(Inputs._fields)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "SymInt",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
    bool: "bool",
    str: "str",
}
CALL_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in (Inputs.__annotations__ | Options.__annotations__).items()
)
_PLAIN_TENSORS = {Tensor, torch.nn.Parameter, list, type(None)}
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_watched() -> bool:
    """Whether something is tracing calls, or must see each as one op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def are_plain(inputs: Inputs) -> bool:
    """Whether a kernel can read these tensors' memory directly."""
    return not inputs.query.is_meta and _PLAIN_TENSORS.issuperset(map(type, inputs))


def run_call(
    inputs: Inputs, options: Options, is_eager: bool, remember: Callable[[Plan, Inputs], None] | None = None
) -> tuple[Any, ...]:
    """The fields of Outputs. A call that can go past the op does, and gives `remember` what it ran."""
    if not (is_eager and are_plain(inputs)):
        return torch.ops.unattn.attention.default(*op_arguments(inputs, options))
    problem, inputs = normalise(inputs, options)
    plan = plan_for(problem, options.backend, options.switched_off)
    outputs = run_plan(plan, inputs, options.backward)
    if remember is not None:
        remember(plan, inputs)
    return outputs


def op_arguments(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    # The op would drop a tangent without a word.
    if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs[:DIFFERENTIABLE])):
        raise NotImplementedError("unattn.attention has no forward-mode derivative")
    tensors = [torch.tensor(x, dtype=torch.int64, device="cpu") if isinstance(x, list) else x for x in inputs]
    return *tensors, *options


def _has_tangent(tensor: Any) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def split_call(call: tuple[Any, ...]) -> tuple[Inputs, Options]:
    return Inputs(*call[:_TENSORS]), Options(*call[_TENSORS:])


def _forward(*call: Any) -> tuple[Tensor, ...]:
    inputs, options = split_call(call)
    problem, inputs = normalise(inputs, options)
    plan = plan_for(problem._replace(needs_lse=True), options.backend, options.switched_off)
    return forward_results(plan, problem, inputs)


def forward_results(plan: Plan, problem: Problem, inputs: Inputs) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    out, lse, max_logit, rng_state = plan.forward(inputs)
    if max_logit is None:
        max_logit = out.new_empty(0, dtype=torch.float32)
    if rng_state is None:
        rng_state = out.new_zeros(2 if problem.dropout_p else 0, dtype=torch.int64)
    return out, lse, max_logit, rng_state


def fake_forward(*call: Any) -> tuple[Tensor, ...]:
    (query, _, value, *_), options = split_call(call)
    batch, tokens, heads, _ = query.shape
    return (
        query.new_empty((batch, tokens, heads, value.shape[3]), dtype=out_dtype(query.dtype)),
        query.new_empty((batch, heads, tokens), dtype=lse_dtype(query.dtype)),
        query.new_empty(heads if options.return_max_logit else 0, dtype=torch.float32),
        query.new_empty(2 if options.dropout_p else 0, dtype=torch.int64),
    )


def _wanted_gradients(inputs: Inputs, options: Options) -> list[Tensor | None]:
    return [*inputs[:3], inputs.mask if options.mask_grad else None, inputs.sinks]


def _backward(
    grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, lse: Tensor, rng_state: Tensor, *call: Any
) -> tuple[Tensor, ...]:
    inputs, options = split_call(call)
    problem, inputs = normalise(inputs, options)
    plan = plan_for(problem, options.backend, options.switched_off)
    return backward_results(plan, inputs, grad_out, grad_lse, out, lse, rng_state)


def backward_results(
    plan: Plan, inputs: Inputs, grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, lse: Tensor,
    rng_state: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    grads = plan.backward(inputs, Outputs(out.contiguous(), lse.contiguous(), None, rng_state), grad_out, grad_lse)
    return tuple(out.new_empty(0) if grad is None else grad.contiguous() for grad in grads)


def fake_backward(
    grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, lse: Tensor, rng_state: Tensor, *call: Any
) -> tuple[Tensor, ...]:
    return tuple(out.new_empty(0) if x is None else x.new_empty(x.shape) for x in _wanted_gradients(*split_call(call)))


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, options = split_call(inputs)
    save_for_backward(ctx, tensors, Outputs(*output))
    # An exported program may be differentiated although its example inputs needed no gradients.
    ctx.options = options._replace(backward=True, mask_grad=tensors.mask is not None and tensors.mask.requires_grad)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    inputs, (out, lse, _max_logit, rng_state) = load_saved(ctx)
    options = ctx.options
    grad_lse = grad_lse if options.return_lse else None  # torch.compile may send zeros
    grads = torch.ops.unattn.attention_backward.default(grad_out, grad_lse, out, lse, rng_state, *inputs, *options)
    return gradients_of_call(inputs, options, grads)


def gradients_of_call(inputs: Inputs, options: Options, grads: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """A backward op's results, as autograd wants them: a gradient or None for each argument in CALL_SCHEMA."""
    wanted = [None if x is None else grad for x, grad in zip(_wanted_gradients(inputs, options), grads, strict=True)]
    return *wanted, *[None] * (_TENSORS + len(options) - DIFFERENTIABLE)


def define(name: str, schema: str, kernel: Any, fake: Any, tags: tuple[torch.Tag, ...] = ()) -> None:
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(name, "default", torch.no_grad()(kernel))
    torch.library.register_fake(name, fake)


define(
    "unattn::attention",
    f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    fake_forward,
    (torch.Tag.nondeterministic_seeded,),
)
define(
    "unattn::attention_backward",
    f"(Tensor? grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor rng_state, {CALL_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    fake_backward,
)
torch.library.register_autograd("unattn::attention", _differentiate, setup_context=setup_context)
torch.library.register_autograd("unattn::attention_backward", refuse_second_derivative)
