"""The cached choice for a problem, ready to run."""

import functools
import threading
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.device import describe_device, is_capturing
from unattn.dispatch import tuning
from unattn.dispatch.contest import hold_contest
from unattn.dispatch.registry import generation
from unattn.dispatch.selection import Request, Selection, select
from unattn.dispatch.steps import Step
from unattn.errors import UnsupportedError
from unattn.problem import Gradients, Inputs, Outputs, Problem

_LARGE_CALL_SCORES = 1 << 24
_has_warned_of_math = False
_timing_lock = threading.Lock()


class Plan(NamedTuple):
    forward_chain: Step
    backward_chain: Step | None
    is_provisional: bool = False  # as in Selection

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


class _Uncached(Exception):
    """Carries a plan out of lru_cache, which remembers whatever is returned."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def plan_for(problem: Problem, backend: str = "auto", switched_off: str = "") -> Plan:
    try:
        return _cached_plan(problem, backend, switched_off, generation())
    except _Uncached as uncached:
        return uncached.plan


@functools.lru_cache(maxsize=2048)
def _cached_plan(problem: Problem, backend: str, switched_off: str, generation: int) -> Plan:
    request = Request(backend, switched_off)
    if backend == "auto" and tuning.is_due(problem, describe_device(problem.device)):
        step = _TuneFirst(problem, request)
        plan = Plan(step, step, is_provisional=True)
    else:
        plan = _make_plan(problem, request)
    if plan.is_provisional:
        raise _Uncached(plan)
    return plan


def _make_plan(problem: Problem, request: Request) -> Plan:
    selection = select(problem, describe_device(problem.device), request, thorough=False)
    if selection.forward is None:
        reasons = _list_refusals(selection)
        raise UnsupportedError(f"backend={request.backend!r} cannot run this call ({problem}):\n{reasons}")
    if request.backend == "auto":
        _warn_once_of_math(problem, selection)
    backward_chain = selection.backward.chain() if selection.backward else None
    return Plan(selection.forward.chain(), backward_chain, selection.is_provisional)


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
            if not is_capturing(problem.device) and tuning.is_due(problem, device):
                tuning.current_file().add(problem, device, hold_contest(problem, device, self._request, inputs))
        return _make_plan(problem, self._request)


def _warn_once_of_math(problem: Problem, selection: Selection) -> None:
    global _has_warned_of_math
    uses_math = any(route and route.backend.name == "math" for route in (selection.forward, selection.backward))
    scores = problem.q.batch * problem.q.tokens * problem.heads * problem.kv.longest
    if uses_math and problem.device.type == "cuda" and scores >= _LARGE_CALL_SCORES and not _has_warned_of_math:
        _has_warned_of_math = True
        warnings.warn(
            f"unattn is using its slow math backend, because no fused kernel takes this call ({problem}):\n"
            + _list_refusals(selection),
            stacklevel=2,
        )


def _list_refusals(selection: Selection) -> str:
    return "\n".join(f"  {name}: {'; '.join(reasons)}" for name, reasons in selection.refusals.items())
