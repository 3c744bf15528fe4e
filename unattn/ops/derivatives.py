"""The derivatives of the ops, each in terms of the others.

They are the ops' autograd kernels, as with torch's own ops. So every transform and recorded program reaches them.

    op            in reverse mode             in forward mode
    forward       backward                    tangent
    backward      second-order                second-order + backward
    tangent       second-order + backward     an error
    second-order  an error                    an error

The second-order pass gives total derivatives, so nothing flows to the output and the LSE that the backward op is given.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import Options
from unattn.ops import duals, library
from unattn.ops.autograd import Tensors, differentiable, flat_gradients, record_in_op, with_differentiable
from unattn.ops.higher import in_places, run_second_order, run_tangent
from unattn.ops.schema import from_arguments, to_arguments
from unattn.ops.validate import with_gradient_needs
from unattn.problem import FIXED_GRADIENTS, FLOAT8, Inputs, Outputs, map_tensors

# From the inputs, a pass's other tensors and its results' gradients, to the gradients of the first two.
_Rule = Callable[[Inputs, Tensors, Tensors], Tensors]
_SECOND_FORWARD = "of a forward-mode or second derivative; jacfwd(jacrev(f)) and jacrev(jacfwd(f)) work"


def _forward(*call: Any) -> tuple[Tensor, ...]:
    inputs, options = from_arguments(call)
    if not duals.has_tangents(inputs):
        return _record_forward(call, inputs, options, inputs)
    if (
        options.compiled
        and _torch.is_forward_ad_active()
        and not (_torch.is_transformed() or _torch.is_fake(inputs.query))
    ):
        # The generated kernels before the op have dropped their share of the tangents.
        raise duals.no_forward_mode("for dual tensors given to a compiled or exported program; use torch.func.jvp")
    if inputs.page_table is not None or inputs.key.dtype in FLOAT8:
        raise duals.no_forward_mode("for paged or float8 inputs, which are for inference")
    if duals.has_tangents([inputs.alibi]):
        raise duals.no_forward_mode("by alibi_slopes; detach it, or use a float attn_mask")
    primals, tangents = duals.unpack(differentiable(inputs))
    plain = with_differentiable(inputs, primals)
    results = _record_forward(to_arguments(plain, options), inputs, options, plain)
    return *map(duals.make_dual, results[:2], run_tangent(plain, options, tangents)), *results[2:]


def _record_forward(call: Sequence[Any], inputs: Inputs, options: Options, primals: Inputs) -> tuple[Any, ...]:
    """`call` holds `primals`. A program may need gradients although its example did not."""
    needs = with_gradient_needs(primals, options._replace(backward=False))
    if not needs.backward:
        return _torch.below_this_autograd()(torch.ops.unattn.attention.default, *call)
    return record_in_op(library.OpPasses(needs), inputs, primals)


def _backward(op: Any, *arguments: Any) -> Sequence[Tensor]:
    upstream, saved, (inputs, options) = arguments[:2], arguments[2:5], from_arguments(arguments[5:])
    if not duals.has_tangents((*inputs, *upstream)):
        rule = functools.partial(_backward_of_backward, options)
        return _record(op, arguments, rule, inputs, upstream)
    primals, tangents = duals.unpack(differentiable(inputs))
    upstream_primals, upstream_tangents = duals.unpack(upstream)
    inputs = with_differentiable(inputs, primals)
    rest = (*(x.detach() for x in saved), *to_arguments(inputs, options))
    terms = []
    if _has_any(tangents):
        terms.append(run_second_order(inputs, options, tangents, *upstream_primals)[1])
    if _has_any(upstream_tangents):
        terms.append(op(*upstream_tangents, *rest))
    results = op(*upstream_primals, *rest)
    return [duals.make_dual(x, functools.reduce(torch.add, parts)) for x, *parts in zip(results, *terms, strict=True)]


def _backward_of_backward(options: Options, inputs: Inputs, upstream: Tensors, grads: Tensors) -> Tensors:
    # The Hessian is symmetric, so the gradients of the gradients serve as tangents.
    needs = _with_needs(inputs, options)
    of_upstream, of_inputs = run_second_order(inputs, needs, _wanted(grads, inputs, options), *upstream)
    return *_wanted(of_inputs, inputs, needs), *of_upstream


def _tangent(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options = from_arguments(arguments[2:])
    if duals.has_tangents(arguments):
        raise duals.no_forward_mode(_SECOND_FORWARD)
    op, rule = torch.ops.unattn.attention_tangent.default, functools.partial(_backward_of_tangent, options)
    return tuple(_record(op, arguments, rule, inputs, in_places(arguments[0], arguments[1], inputs)))


def _backward_of_tangent(options: Options, inputs: Inputs, tangents: Tensors, grads: Tensors) -> Tensors:
    of_inputs: Tensors = [None] * len(tangents)
    of_tangents = of_inputs
    if _requires_grad(differentiable(inputs)):
        needs = _with_needs(inputs, options)
        of_inputs = _wanted(run_second_order(inputs, needs, tangents, *grads)[1], inputs, needs)
    if _requires_grad(tangents):
        passes = library.OpPasses(_with_needs(with_differentiable(inputs, tangents), options))
        outputs = Outputs(*passes.attend(map_tensors(Tensor.detach, inputs)))
        of_tangents = flat_gradients(passes.backward(inputs, outputs, *grads), inputs)
    return *of_inputs, *of_tangents


def _second_order(*arguments: Any) -> list[Tensor]:
    if duals.has_tangents(arguments):
        raise duals.no_forward_mode(_SECOND_FORWARD)
    op, inputs = torch.ops.unattn.attention_second_order.default, from_arguments(arguments[4:])[0]
    return list(_record(op, arguments, _refuse_third, inputs, (*arguments[:2], *arguments[2])))


def _refuse_third(*_: Any) -> NoReturn:
    raise RuntimeError("unattn.attention has no third derivative")


def _record(op: Any, arguments: Sequence[Any], rule: _Rule, inputs: Inputs, others: Tensors) -> Sequence[Tensor]:
    run, sources = functools.partial(_torch.below_this_autograd(), op, *arguments), (*differentiable(inputs), *others)
    if torch.is_grad_enabled() and _requires_grad(sources):
        return _apply_pass((run, rule, inputs, others), *sources)
    return run()


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, _Rule, Inputs, Tensors], *sources: Tensor | None) -> tuple[Tensor, ...]:
        run, ctx.rule, inputs, others = call
        ctx.save_for_backward(*inputs[:-1], *(inputs.captures or ()), *others)
        ctx.others = len(others)
        ctx.set_materialize_grads(False)
        return tuple(x.detach() if _torch.is_view(x) else x for x in run())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not _has_any(grads):
            return (None,) * len(ctx.needs_input_grad)
        saved, fixed = ctx.saved_tensors, len(Inputs._fields) - 1
        inputs = Inputs._make((*saved[:fixed], tuple(saved[fixed : -ctx.others]) or None))
        results = ctx.rule(inputs, saved[-ctx.others :], grads)
        return None, *(x if is_needed else None for x, is_needed in zip(results, ctx.needs_input_grad[1:], strict=True))


_apply_pass = _torch.apply_in_op(_Pass)


def _with_needs(inputs: Inputs, options: Options) -> Options:
    """For the gradients of those that require one, whatever the grad mode."""
    captures = sum(1 << number for number, x in enumerate(inputs.captures or ()) if _requires_grad([x]))
    return options._replace(backward=True, mask_grad=_requires_grad([inputs.mask]), capture_grads=captures)


def _wanted(results: Tensors, inputs: Inputs, options: Options) -> Tensors:
    """From an entry for each result of a backward op, to one for each differentiable tensor."""
    wanted = [None if x is None else y for x, y in zip(library.differentiated(inputs, options), results, strict=True)]
    return wanted + [None] * (FIXED_GRADIENTS + len(inputs.captures or ()) - len(wanted))


def _has_any(tensors: Tensors) -> bool:
    return any(x is not None for x in tensors)


def _requires_grad(tensors: Tensors) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)


def _register() -> None:
    ops = torch.ops.unattn
    library.define_autograd("attention", _forward)
    library.define_autograd("attention_backward", lambda *x: tuple(_backward(ops.attention_backward.default, *x)))
    with_captures = ops.attention_backward_with_captures.default
    library.define_autograd("attention_backward_with_captures", lambda *x: list(_backward(with_captures, *x)))
    library.define_autograd("attention_tangent", _tangent)
    library.define_autograd("attention_second_order", _second_order)


_register()
