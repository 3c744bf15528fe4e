"""The cached choice for a problem, ready to run."""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.device import describe_device
from unattn.dispatch.registry import registered_count
from unattn.dispatch.selection import Request, Selection, select
from unattn.dispatch.steps import Step
from unattn.errors import UnsupportedError
from unattn.problem import Gradients, Inputs, Outputs, Problem

_LARGE_CALL_SCORES = 1 << 24
_has_warned_of_math = False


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
        return _cached_plan(problem, backend, switched_off, registered_count())
    except _Uncached as uncached:
        return uncached.plan


@functools.lru_cache(maxsize=2048)
def _cached_plan(problem: Problem, backend: str, switched_off: str, registered: int) -> Plan:
    selection = select(problem, describe_device(problem.device), Request(backend, switched_off), thorough=False)
    if selection.forward is None:
        raise UnsupportedError(f"backend={backend!r} cannot run this call ({problem}):\n{_list_refusals(selection)}")
    if backend == "auto":
        _warn_once_of_math(problem, selection)
    backward_chain = selection.backward.chain() if selection.backward else None
    plan = Plan(selection.forward.chain(), backward_chain, selection.is_provisional)
    if plan.is_provisional:
        raise _Uncached(plan)
    return plan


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
