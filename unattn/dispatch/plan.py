"""The cached choice for a problem, ready to run."""

import functools
import logging
import threading
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.backends import Backend
from unattn.device import describe_device, is_capturing
from unattn.dispatch.autotune import tuning
from unattn.dispatch.autotune.timing import time_backends
from unattn.dispatch.registry import generation, label_of
from unattn.dispatch.rewrites import Rewrite
from unattn.dispatch.routes import Route
from unattn.dispatch.selection import Request, Selection, kind_of, select, untimed_kernels
from unattn.dispatch.steps import BackendStep, Step
from unattn.errors import UnsupportedError
from unattn.kernels.launch import BackwardLaunch, Launch
from unattn.problem import Gradients, Inputs, Outputs, Problem

_LARGE_CALL_SCORES = 1 << 24
_MOST_KINDS = 4096

_log = logging.getLogger(__name__)
_routes_by_kind: dict[tuple[Any, ...], tuple[Route, Route | None]] = {}
_has_warned_of_math = False
_warned_of: set[str] = set()
_timing_lock = threading.Lock()


class Plan(NamedTuple):
    forward_chain: Step
    backward_chain: Step | None
    is_provisional: bool = False  # these two are as in Selection
    holds_for_kind: bool = False

    def forward(self, inputs: Inputs) -> Outputs:
        """Whichever backend runs, `out` and `lse` are contiguous."""
        outputs = self.forward_chain.forward(inputs)
        out, lse, max_logit, rng_state = outputs
        if out.is_contiguous() and (lse is None or lse.is_contiguous()):
            return outputs
        return Outputs(out.contiguous(), lse if lse is None else lse.contiguous(), max_logit, rng_state)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor | None, grad_lse: Tensor | None) -> Gradients:
        assert self.backward_chain is not None
        if grad_out is None:
            grad_out = torch.zeros_like(outputs.out)
        return self.backward_chain.backward(inputs, outputs, grad_out, grad_lse)

    @property
    def forward_backend(self) -> Backend | None:
        """None if the call is empty, or yet to be timed."""
        return _backend_of(self.forward_chain)

    @property
    def backward_backend(self) -> Backend | None:
        """Also None if the call needs no gradients."""
        return _backend_of(self.backward_chain)

    def bind(self, inputs: Inputs) -> Launch | None:
        """The forward kernel's own launch, if no rewrite stands before it."""
        step = self.forward_chain
        return step.backend._bind(step.problem, inputs) if isinstance(step, BackendStep) else None

    def bind_backward(self, inputs: Inputs, grad_out: Tensor) -> BackwardLaunch | None:
        step = self.backward_chain
        return step.backend._bind_backward(step.problem, inputs, grad_out) if isinstance(step, BackendStep) else None


class _Uncached(Exception):
    """Carries a plan out of lru_cache, which remembers whatever is returned."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def plan_for(problem: Problem, backend: str = "auto", switched_off: str = "") -> Plan:
    try:
        # True == 1, though a vendor's keyword may take only one of them.
        return _cached_plan(problem, backend, switched_off, generation(), problem.kwargs and repr(problem.kwargs))
    except _Uncached as uncached:
        return uncached.plan


def forget_plans() -> None:
    _cached_plan.cache_clear()
    _routes_by_kind.clear()


@functools.lru_cache(maxsize=2048)
def _cached_plan(problem: Problem, backend: str, switched_off: str, *state: Any) -> Plan:
    kind = (kind_of(problem), backend, switched_off, state)
    if routes := _routes_by_kind.get(kind):
        forward, backward = routes
        backward_chain = backward and backward.for_lengths_of(problem).chain()
        return Plan(forward.for_lengths_of(problem).chain(), backward_chain, holds_for_kind=True)
    request = Request(backend, switched_off)
    if backend == "auto" and _is_due(problem, request):
        step = _TuneFirst(problem, request)
        raise _Uncached(Plan(step, step, is_provisional=True))
    plan, selection = _make_plan(problem, request)
    if plan.is_provisional:
        raise _Uncached(plan)
    if selection.holds_for_kind and selection.forward:
        if len(_routes_by_kind) >= _MOST_KINDS:
            _routes_by_kind.clear()
        _routes_by_kind[kind] = selection.forward, selection.backward
    return plan


def _make_plan(problem: Problem, request: Request) -> tuple[Plan, Selection]:
    selection = select(problem, describe_device(problem.device), request, thorough=False)
    if selection.forward is None:
        reasons = _list_refusals(selection)
        raise UnsupportedError(f"backend={request.backend!r} cannot run this call ({problem}):\n{reasons}")
    if request.backend == "auto":
        _warn_once_of_functions(problem, selection)
        _warn_once_of_math(problem, selection)
    chosen = " and ".join(label_of(route.backend) for route in (selection.forward, selection.backward) if route)
    _log.info("chose %s for %s", chosen, problem)
    backward_chain = selection.backward.chain() if selection.backward else None
    plan = Plan(selection.forward.chain(), backward_chain, selection.is_provisional, selection.holds_for_kind)
    return plan, selection


class _TuneFirst:
    """Stands for both passes of a call that is yet to be timed, since timing needs its tensors."""

    def __init__(self, problem: Problem, request: Request) -> None:
        self.problem, self._request = problem, request

    def forward(self, inputs: Inputs) -> Outputs:
        return self._tuned_plan(inputs).forward(inputs)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return self._tuned_plan(inputs).backward(inputs, outputs, grad_out, grad_lse)

    def _tuned_plan(self, inputs: Inputs) -> Plan:
        problem, device = self.problem, describe_device(self.problem.device)
        with _timing_lock:
            if not is_capturing(problem.device) and _is_due(problem, self._request):
                tuning.current_file().add(problem, device, time_backends(problem, device, self._request, inputs))
        return _make_plan(problem, self._request)[0]


def _is_due(problem: Problem, request: Request) -> bool:
    device = describe_device(problem.device)
    return tuning.is_due(problem, device, lambda timings: untimed_kernels(timings, problem, device, request))


def _warn_once_of_functions(problem: Problem, selection: Selection) -> None:
    """Where nothing but the functions keeps the call from one of our kernels."""
    reasons = problem.mods.refusals if problem.mods else []
    if reasons and reasons in selection.refusals.values() and (message := " and ".join(reasons)) not in _warned_of:
        _warned_of.add(message)
        warnings.warn(f"unattn is using its slow math backend, because it {message}.", stacklevel=2)


def _warn_once_of_math(problem: Problem, selection: Selection) -> None:
    global _has_warned_of_math
    uses_math = any(route and route.backend.name == "math" for route in (selection.forward, selection.backward))
    scores = problem.q.batch * problem.q.tokens * problem.heads * problem.kv.longest
    is_explained = problem.mods and problem.mods.refusals
    if (
        uses_math
        and not is_explained
        and problem.device.type == "cuda"
        and scores >= _LARGE_CALL_SCORES
        and not _has_warned_of_math
    ):
        _has_warned_of_math = True
        warnings.warn(
            f"unattn is using its slow math backend, because no fused kernel takes this call ({problem}):\n"
            + _list_refusals(selection),
            stacklevel=2,
        )


def _list_refusals(selection: Selection) -> str:
    return "\n".join(f"  {name}: {'; '.join(reasons)}" for name, reasons in selection.refusals.items())


def _backend_of(step: Step | None) -> Backend | None:
    while isinstance(step, Rewrite):
        step = step.inner
    return step.backend if isinstance(step, BackendStep) else None
