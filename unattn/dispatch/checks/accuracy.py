"""How far one pass of a backend lies from `math` in float64 on the CPU."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.backends import Backend
from unattn.backends.common.precision import rounds_float32_matmul
from unattn.backends.math import Math
from unattn.device import Device
from unattn.dispatch.checks.dropout import RecoveredDropout, recover_kept
from unattn.dispatch.checks.samples import draw, make_inputs, name_of, with_nan_past_lengths
from unattn.dispatch.routes import Route, route_for
from unattn.errors import is_out_of_memory
from unattn.problem import FLOAT8, Gradients, Inputs, Outputs, Problem, Tangents, map_tensors

QUANTITIES = ("out", "lse", "dq", "dk", "dv")  # those of every call
GRADIENTS = ("dq", "dk", "dv", "dmask", "dsinks", "dcapture")
# A right kernel errs by about 3e-3 in bfloat16 and 4e-4 in float16. Zeros err by 1.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_COARSE_TOLERANCE = 0.2  # for kernels that may round probabilities to 8 bits
_ROW_ALLOWANCE = 10  # how many times the tolerance one row may err by; the whole would hide it
_DROPOUT_RATE_TOLERANCE = 0.1
_NEGLIGIBLE = 1e-3  # for inputs near 1
_ZERO = 1e-9  # in a float64 reference


class Measurement(NamedTuple):
    errors: dict[str, float]  # by quantity; infinite for NaN
    fault: str | None  # None if the pass is right


class _Reference(NamedTuple):
    grad_out: Tensor
    grad_lse: Tensor | None
    exact: dict[str, Tensor]


def takes(backend: Backend, sample: Problem, device: Device, backward: bool) -> bool:
    if backward and not sample.backward:
        return False
    return not backend.refusals(route_for(backend, sample, backward).problem, device, backward)


def measure(backend: Backend, sample: Problem, backward: bool) -> Measurement:
    """Runs one pass. Whatever it raises is a fault, except a full GPU, which says nothing of the kernel."""
    return _guarded(_measure, backend, sample, backward)


def measure_higher(backend: Backend, sample: Problem, second_order: bool) -> Measurement:
    """Likewise, the tangent or the second-order pass."""
    return _guarded(_measure_higher, backend, sample, second_order)


def _guarded(run: Callable[..., Measurement], backend: Backend, sample: Problem, backward: bool) -> Measurement:
    with _torch.apart_from_caller():
        try:
            errors, fault = run(backend, sample, backward)
        except (Exception, SystemExit) as error:  # a broken install can raise anything
            if is_out_of_memory(error):
                raise
            return Measurement({}, f"{name_of(sample)} raised {error!r}{' in its backward pass' * backward}")
    return Measurement(errors, fault and f"{name_of(sample)} {fault}")


def compare(backend: Backend, problem: Problem, results: dict[str, Tensor], exact: dict[str, Tensor]) -> Measurement:
    errors = {name: _error(name, result, exact[name]) for name, result in results.items()}
    limit = _tolerance(backend, problem)
    wrong = ", ".join(f"{name} by {error:.1e}" for name, error in errors.items() if error > limit)
    return Measurement(errors, f"is off in {wrong} (limit {limit:.0e})" if wrong else None)


def _measure(backend: Backend, sample: Problem, backward: bool) -> Measurement:
    route, inputs, rng_state = route_for(backend, sample, backward), make_inputs(sample), None
    backend.prepare(route.problem, backward)
    if sample.dropout_p:
        forward = functools.partial(_forward, route_for(backend, sample, False), sample)
        kept, rng_state = recover_kept(sample, inputs, lambda given: forward(given).out), forward(inputs).rng_state
        if fault := _wrong_dropout_rate(sample, inputs, kept):
            return Measurement({"out": math.inf}, fault)
        reference = _reference(sample, Math(functools.partial(RecoveredDropout, kept)))
    else:
        reference = _plain_reference(sample)
    if backward:
        return compare(backend, sample, _backward(route, sample, inputs, reference, rng_state), reference.exact)
    if sample.kv.form == "paged" and not backend.reads_padding:
        inputs = with_nan_past_lengths(inputs)
    out, lse, max_logit, _ = _forward(route, sample, inputs)
    results: dict[str, Any] = {"out": out} | ({"lse": lse} if sample.needs_lse else {})
    results |= {"max_logit": max_logit} if sample.max_logit else {}
    return compare(backend, sample, results, reference.exact)


def _measure_higher(backend: Backend, sample: Problem, second_order: bool) -> Measurement:
    inputs, generator, reference = make_inputs(sample), torch.Generator("cpu").manual_seed(1), Math()
    if sample.dropout_p:
        kept = recover_kept(sample, inputs, lambda x: _forward(route_for(backend, sample, False), sample, x).out)
        reference = Math(functools.partial(RecoveredDropout, kept))
    moving = [*inputs[:3], inputs.mask if sample.mask_grad else None, inputs.sinks]
    moving += [x if "capture_grad" in sample.features else None for x in inputs.captures or ()]
    tangents = [x if x is None else draw(generator, x.dtype, x.shape) for x in moving]
    grad_out = draw(generator, sample.out_dtype, (*inputs.query.shape[:3], sample.dim_v))

    def run(backend: Backend, problem: Problem, inputs: Inputs) -> dict[str, Tensor]:
        query, key, value, mask, sinks, *captures = (_send(x, problem) for x in tangents)
        given = problem, inputs, Tangents(query, key, value, mask, sinks, captures)
        if second_order:
            return _wanted_gradients(sample, backend._second_order(*given, _send(grad_out, problem), None)[2])
        return dict(zip(("out", "t_lse"), backend._tangent(*given), strict=True))

    results = run(backend, sample, _send_inputs(inputs, sample))
    return compare(backend, sample, results, run(reference, *_in_float64(sample, inputs)))


def _forward(route: Route, sample: Problem, inputs: Inputs) -> Outputs:
    """Each call draws the same dropout, and leaves torch's generators as they were."""
    gpus = [sample.device] if sample.device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=sample.dropout_p > 0):
        return route.chain().forward(_send_inputs(inputs, sample))


def _backward(
    route: Route, sample: Problem, inputs: Inputs, reference: _Reference, rng_state: Tensor | None
) -> dict[str, Tensor]:
    # The passes are chosen separately, so this one must be right given anyone's outputs.
    out, lse = reference.exact["out"].to(sample.out_dtype), reference.exact["lse"].to(sample.lse_dtype)
    out, lse, grad_out, grad_lse = (_send(x, sample) for x in (out, lse, *reference[:2]))
    grads = route.chain().backward(_send_inputs(inputs, sample), Outputs(out, lse, None, rng_state), grad_out, grad_lse)
    return _wanted_gradients(sample, grads)


def _wanted_gradients(sample: Problem, grads: Gradients) -> dict[str, Tensor]:
    # A mask that is constant along the keys has no gradient but rounding errors.
    has_dmask = sample.mask_grad and sample.mask is not None and sample.mask.shape[3] > 1
    wanted = (True, True, True, has_dmask, sample.sinks, "capture_grad" in sample.features)
    return dict(itertools.compress(_by_name(grads).items(), wanted))


def _send(tensor: Any, sample: Problem) -> Any:
    """A copy, since a wrong kernel may write to its inputs."""
    return tensor if tensor is None else tensor.contiguous().to(sample.device, copy=True)


def _send_inputs(inputs: Inputs, sample: Problem) -> Inputs:
    sent = map_tensors(functools.partial(_send, sample=sample), inputs)
    is_latent = inputs.value.data_ptr() == inputs.key.data_ptr()
    return sent._replace(value=sent.key[..., : sample.dim_v]) if is_latent else sent


def _by_name(grads: Gradients) -> dict[str, Any]:
    """Of the samples' captures, only the first can get a gradient."""
    return dict(zip(GRADIENTS, (*grads[:-1], grads.captures and grads.captures[0]), strict=True))


def _in_float64(sample: Problem, inputs: Inputs) -> tuple[Problem, Inputs]:
    double = torch.float64
    problem = sample._replace(device=torch.device("cpu"), dtype=double, key_dtype=double, value_dtype=double)
    return problem, map_tensors(
        lambda x: x.double() if x.is_floating_point() else x, inputs._replace(captures=None)
    )._replace(captures=inputs.captures)


def _reference(sample: Problem, math_backend: Math) -> _Reference:
    problem, inputs = _in_float64(sample, make_inputs(sample))
    outputs, generator = math_backend.forward(problem, inputs), torch.Generator("cpu").manual_seed(1)
    exact = {"out": outputs.out, "lse": outputs.lse, "max_logit": outputs.max_logit}
    grad_out = draw(generator, sample.out_dtype, outputs.out.shape)
    grad_lse = draw(generator, sample.lse_dtype, outputs.lse.shape) if sample.lse_grad else None
    if sample.backward:
        exact |= _by_name(math_backend.backward(problem, inputs, outputs, grad_out, grad_lse))
    return _Reference(grad_out, grad_lse, {name: x for name, x in exact.items() if x is not None})


@functools.lru_cache(maxsize=4)
def _plain_reference(sample: Problem) -> _Reference:
    return _reference(sample, Math())


def _wrong_dropout_rate(sample: Problem, inputs: Inputs, kept: Tensor) -> str | None:
    undropped = sample._replace(dropout_p=0.0)
    visible = recover_kept(sample, inputs, lambda given: Math().forward(*_in_float64(undropped, given)).out).sum()
    rate, noise = float(1 - kept.sum() / visible), 3 / float(visible) ** 0.5
    is_right = abs(rate - sample.dropout_p) <= _DROPOUT_RATE_TOLERANCE + noise
    return None if is_right else f"drops {rate:.0%} of the probabilities, not {sample.dropout_p:.0%}"


def _error(name: str, result: Tensor, exact: Tensor) -> float:
    if result.shape != exact.shape:
        raise ValueError(f"{name} must have the shape {list(exact.shape)}, got {list(result.shape)}")
    exact = exact.to(torch.promote_types(exact.dtype, torch.float32))
    result = result.to(exact)
    difference = torch.where(result == exact, 0, result - exact)  # both have an LSE of -inf where no key is seen
    # The LSE is a logarithm, so its absolute error is already a relative one.
    is_logarithm = name in ("lse", "max_logit")
    misses = difference.abs() if is_logarithm else difference.norm(dim=-1)
    # Where each query sees one key, dq and dk are zero, and a right kernel leaves the rounding of terms near 1.
    cancels = name in GRADIENTS and bool((exact.abs() < _ZERO).all())
    sizes = torch.ones_like(misses) if is_logarithm or cancels else exact.norm(dim=-1)
    overall, worst_row = relative_errors(misses, sizes)
    error = float(torch.maximum(overall, worst_row / _ROW_ALLOWANCE))
    return math.inf if math.isnan(error) else error


def relative_errors(misses: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Of the whole and of the worst row, given the norms of each row's error and of its right value."""
    # A gradient can cancel to nothing, as dq does over one key.
    typical = sizes.square().mean().sqrt().clamp(min=_NEGLIGIBLE)
    return misses.square().mean().sqrt() / typical, (misses / sizes.clamp(min=typical)).max()


def _tolerance(backend: Backend, problem: Problem) -> float:
    if backend.approximate or problem.key_dtype in FLOAT8:
        return _COARSE_TOLERANCE
    if problem.dtype == torch.float32 and rounds_float32_matmul(problem.device):
        return _TOLERANCES[torch.bfloat16]
    return _TOLERANCES[problem.dtype]
