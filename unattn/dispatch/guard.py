"""Checks a fused backend before `auto` first uses it on hardware where we have never run one."""

import threading
import warnings

from unattn.backends import Backend
from unattn.device import Device, is_capturing
from unattn.dispatch.accuracy import measure, takes
from unattn.dispatch.registry import label_of
from unattn.dispatch.routes import Route
from unattn.dispatch.samples import Operands, samples_for
from unattn.problem import Problem

_SAMPLES = 2  # each may cost a compilation
_faults: dict[tuple[object, ...], str | None] = {}  # None for a pass that was found right
_lock = threading.RLock()


class Guard:
    """The checks behind one selection. Their verdicts last as long as the process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.has_put_off_a_check = False
        self.objections: dict[Backend, str] = {}

    def objection(self, route: Route, backward: bool) -> str | None:
        """Why `auto` must pass over this route, or None."""
        is_proven = self.device.type in ("cpu", "meta") or self.device.arch == "sm90"
        if is_proven or route.problem.is_empty:
            return None
        # A backend whose forward is wrong is not trusted with the backward either.
        for each in (False, True)[: 1 + backward]:
            if fault := self._fault(route.backend, route.problem, each):
                self.objections[route.backend] = fault
                return fault
        return None

    def _fault(self, backend: Backend, problem: Problem, backward: bool) -> str | None:
        operands = Operands(problem.dtype, problem.key_dtype, problem.value_dtype, problem.dim, problem.dim_v)
        key = (backend, self.device, problem.device, operands, backward)
        with _lock:
            if key in _faults:
                return _faults[key]
            if is_capturing(problem.device):
                self.has_put_off_a_check = True
                return None
            fault = self._check(backend, problem, operands, backward)
            _faults[key] = fault = fault and f"failed its first-use check for {operands}: {fault}"
        if fault:
            warnings.warn(
                f"unattn is passing over {'the backward pass of ' if backward else ''}{label_of(backend)} on "
                f"{self.device}, which {fault}. `unattn check` tests every backend.",
                stacklevel=2,
            )
        return fault

    def _check(self, backend: Backend, problem: Problem, operands: Operands, backward: bool) -> str | None:
        taken = [each for each in samples_for(problem.device, operands) if takes(backend, each, self.device, backward)]
        if not taken:
            return "it takes none of the sample calls, so it runs only when named"
        return next(filter(None, (measure(backend, sample, backward).fault for sample in taken[:_SAMPLES])), None)
