"""How far one pass of a backend lies from `math` in float64 on the CPU."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from unattn.backends import Backend
from unattn.backends.math import Math
from unattn.backends.precision import rounds_float32_matmul
from unattn.device import Device
from unattn.dispatch.routes import Route, route_for
from unattn.dispatch.samples import Sample, make_inputs
from unattn.problem import FLOAT8, Inputs, Outputs, Problem

QUANTITIES = ("out", "lse", "dq", "dk", "dv")
# A right kernel errs by about 3e-3 in bfloat16 and 4e-4 in float16. Zeros err by 1.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_COARSE_TOLERANCE = 0.2  # for kernels that may round probabilities to 8 bits
_ROW_ALLOWANCE = 10  # how many times the tolerance one row may err by; the whole would hide it
_NEGLIGIBLE = 1e-3  # for inputs near 1


class Measurement(NamedTuple):
    errors: dict[str, float]  # by quantity; infinite for NaN
    fault: str | None  # None if the pass is right


def takes(backend: Backend, sample: Sample, device: Device, backward: bool) -> bool:
    problem = sample.problem
    if backward and (not problem.needs_lse or problem.key_dtype in FLOAT8):  # such calls are for inference
        return False
    return not backend.refusals(_route(backend, problem, backward).problem, device, backward)


def measure(backend: Backend, sample: Sample, backward: bool) -> Measurement:
    """Runs one pass. Whatever it raises is a fault, except a full GPU, which says nothing of the kernel."""
    problem = sample.problem
    with apart_from_caller():
        inputs, grad_out, exact = _reference(problem)
        try:
            results = _run(_route(backend, problem, backward), problem, inputs, grad_out, exact, backward)
            errors, fault = compare(backend, problem, results, exact)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:  # a broken install can raise anything
            return Measurement({}, f"the {sample.name} call's {'back' if backward else 'for'}ward raised {error!r}")
    return Measurement(errors, fault and f"the {sample.name} call {fault}")


def compare(backend: Backend, problem: Problem, results: dict[str, Tensor], exact: dict[str, Tensor]) -> Measurement:
    errors = {name: _error(name, result, exact[name]) for name, result in results.items()}
    limit = _tolerance(backend, problem)
    wrong = ", ".join(f"{name} by {error:.1e}" for name, error in errors.items() if error > limit)
    return Measurement(errors, f"is off in {wrong} (limit {limit:.0e})" if wrong else None)


@contextlib.contextmanager
def apart_from_caller() -> Iterator[None]:
    """Sets aside autograd, autocast, the default device, and whatever is tracing or faking tensors."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def _route(backend: Backend, problem: Problem, backward: bool) -> Route:
    return route_for(backend, problem._replace(backward=backward), backward)


@functools.lru_cache(maxsize=2)
def _reference(problem: Problem) -> tuple[Inputs, Tensor, dict[str, Tensor]]:
    """The inputs, the gradient of the output, and the exact quantities for those very inputs."""
    inputs, grad_out = make_inputs(problem)
    wide = Inputs._make(x.double() if x is not None and x.is_floating_point() else x for x in inputs)
    double = torch.float64
    problem = problem._replace(device=torch.device("cpu"), dtype=double, key_dtype=double, value_dtype=double)
    outputs = Math().forward(problem, wide)
    grads = Math().backward(problem, wide, outputs, grad_out.double(), None)
    return inputs, grad_out, dict(zip(QUANTITIES, (*outputs[:2], *grads[:3]), strict=True))


def _run(
    route: Route, problem: Problem, inputs: Inputs, grad_out: Tensor, exact: dict[str, Tensor], backward: bool
) -> dict[str, Tensor]:
    def send(tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(problem.device, copy=True)  # a wrong kernel may write to its inputs

    route.backend.prepare(route.problem, backward)
    inputs = Inputs._make(x if x is None else send(x) for x in inputs)
    if not backward:
        out, lse, *_ = route.chain().forward(inputs)
        return {"out": out, "lse": lse} if problem.needs_lse else {"out": out}
    # The passes are chosen separately, so this one must be right given anyone's outputs.
    outputs = Outputs(send(exact["out"].to(problem.out_dtype)), send(exact["lse"].to(problem.lse_dtype)))
    grads = route.chain().backward(inputs, outputs, send(grad_out), None)
    return {"dq": grads.query, "dk": grads.key, "dv": grads.value}


def _error(name: str, result: Tensor, exact: Tensor) -> float:
    if result.shape != exact.shape:
        raise ValueError(f"{name} must have the shape {list(exact.shape)}, got {list(result.shape)}")
    exact = exact.to(torch.promote_types(exact.dtype, torch.float32))
    result = result.to(exact)
    difference = torch.where(result == exact, 0, result - exact)  # both have an LSE of -inf where no key is seen
    # The LSE is a logarithm, so its absolute error is already a relative one.
    misses = difference.abs() if name == "lse" else difference.norm(dim=-1)
    sizes = torch.ones_like(misses) if name == "lse" else exact.norm(dim=-1)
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
