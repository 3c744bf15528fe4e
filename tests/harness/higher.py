"""Runs the tangent and second-order passes of a Case on a backend, and holds them against the oracle."""

import functools
import math

import torch

import unattn
from tests.harness.call import Call, restride, to_bshd
from tests.harness.checker import EPSILON, poisoned_memory, recover_dropout
from tests.harness.functions import SCORE_MODS
from tests.harness.reference import attend_each, inputs_of


def check_higher(case, backend, device):
    """The limit is the conformance suite's: twice the error of the formula in the call's dtype, plus one step."""
    __tracebackhide__ = True
    call = Call(case.but(lse=True), device)
    leaves = {name: x.detach() for name, x in call.leaves().items()}
    layouts = {"dq": case.layout, "dk": call.kv_layout, "dv": call.kv_layout}
    layouts |= dict.fromkeys(("out", "lse", "dgrad_out", "dgrad_lse"), case.layout)

    def in_bshd(named):
        return {name: to_bshd(x, layouts[name]) if name in layouts else x for name, x in named.items()}

    def ours(given):
        options = call.kwargs | {"attn_mask": given.get("dmask", call.mask), "sinks": given.get("dsinks")}
        if case.score_mod:
            captures = {name: given.get(f"d{name}", x) for name, x in call.captures.items()}
            options["score_mod"] = functools.partial(SCORE_MODS[case.score_mod], captures)
        torch.manual_seed(case.seed)
        return unattn.attention(given["dq"], given["dk"], given["dv"], backend=backend, **options)[:2]

    # Padding and hidden pairs have NaN for a tangent.
    tangents = {name: call.make_gradient(x).masked_fill(~x.isfinite(), math.nan) for name, x in leaves.items()}
    tangents = {name: restride(x, case.grad_strides) if x.ndim else x for name, x in tangents.items()}
    with poisoned_memory(call.args):
        results, moved = torch.func.jvp(ours, (leaves,), (tangents,))
        upstream = dict(zip(("out", "lse"), map(call.make_gradient, results), strict=True))
        got = in_bshd(dict(zip(upstream, moved, strict=True)) | _second_order(ours, leaves, tangents, upstream))

    keeps = recover_dropout(call, backend) if case.dropout else None
    given = in_bshd({name: x.nan_to_num() for name, x in tangents.items()}), in_bshd(upstream)
    right, plain = (_reference(call, dtype, *given, keeps) for dtype in (torch.float64, case.dtype))
    faults = []
    for name in (name for name in got if got[name].numel()):
        error, excused = ((x[name].double() - right[name]).abs() for x in (got, plain))
        peak, epsilon = right[name].abs().max().item(), max(EPSILON[case.dtype], EPSILON[got[name].dtype])
        limit = 2 * excused.nan_to_num(0, 0).max().item() + epsilon * peak
        limit = limit + 16 * epsilon if peak < 1e-9 else min(limit, peak / 2)
        if not error.max() <= limit:
            faults.append(f"{name} is off by {error.max():.2g} > {limit:.2g} in {(~(error <= limit)).sum()} places")
    if faults:
        raise AssertionError(f"{backend}: {'; '.join(faults)} in {case}")


def _second_order(function, inputs, tangents, upstream):
    """The gradients of the backward pass's results, weighted by the tangents."""
    inputs, upstream = ({name: x.detach().requires_grad_() for name, x in each.items()} for each in (inputs, upstream))
    sources = inputs | {f"dgrad_{name}": x for name, x in upstream.items()}
    results = function(inputs)
    if not results[0].requires_grad:
        return {name: torch.zeros_like(x) for name, x in sources.items()}
    options = {"create_graph": True, "materialize_grads": True}
    grads = torch.autograd.grad(results, [*inputs.values()], [*upstream.values()], **options)
    seconds = torch.autograd.grad(grads, [*sources.values()], [*tangents.values()], materialize_grads=True)
    return dict(zip(sources, seconds, strict=True))


def _reference(call, dtype, tangents, upstream, keeps):
    inputs = inputs_of(call, dtype)
    results = _second_order(
        lambda given: attend_each(call, inputs | given, keeps)[:2],
        {name: inputs[name] for name in tangents},
        {name: x.to(inputs[name].dtype) for name, x in tangents.items()},
        {name: x.to(dtype) for name, x in upstream.items()},
    )
    return results | {"out": results["dgrad_out"], "lse": results["dgrad_lse"]}
