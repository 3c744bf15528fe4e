"""Checks a fused kernel before `auto` first uses a variant of it that we have never run on such a GPU."""

import functools
import logging
import threading
import warnings
from collections.abc import Callable

from unattn.backends import Backend
from unattn.device import Device, is_capturing
from unattn.dispatch.checks import verdicts
from unattn.dispatch.checks.accuracy import Measurement, measure, measure_higher, takes
from unattn.dispatch.checks.samples import Operands, name_of, operands_of, samples_like, samples_with
from unattn.dispatch.checks.verified import is_verified
from unattn.dispatch.registry import label_of
from unattn.dispatch.routes import Route
from unattn.problem import Problem

_log = logging.getLogger(__name__)
_faults: dict[tuple[Backend, Device, Problem, verdicts.Pass], str] = {}  # by sample and pass; empty if it was right
_warned: set[tuple[Backend, Device, Operands, bool]] = set()
_lock = threading.RLock()


class FirstUse:
    """The checks behind one selection."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.has_put_off_a_check = False
        self.objections: dict[Backend, str] = {}

    def objection(self, route: Route, backward: bool) -> str | None:
        """Why `auto` must pass over this route, or None."""
        backend, _, problem = route
        if self.device.type in ("cpu", "meta") or problem.is_empty or is_verified(backend, problem, self.device):
            return None
        # A backend whose forward is wrong is not trusted with the backward either.
        for each in (False, True)[: 1 + backward]:
            if fault := self._fault(backend, problem, each, is_required=each == backward):
                self.objections[backend] = fault
                return fault
        return None

    def _fault(self, backend: Backend, problem: Problem, backward: bool, is_required: bool) -> str | None:
        operands = operands_of(problem)
        due = [sample for sample in samples_like(problem) if takes(backend, sample, self.device, backward)]
        due = due or [x for x in samples_with(problem.device, operands) if takes(backend, x, self.device, backward)]
        with _lock:
            fault = next(filter(None, (self._verdict(backend, sample, backward) for sample in due)), None)
            if not due and is_required:
                fault = "it takes none of the sample calls, so it runs only when named"
            if fault is None:
                return None
            is_news = (backend, self.device, operands, backward) not in _warned
            _warned.add((backend, self.device, operands, backward))
        fault = f"failed its first-use check for {operands}: {fault}"
        if is_news:
            warnings.warn(
                f"unattn is passing over {'the backward pass of ' if backward else ''}{label_of(backend)} on "
                f"{self.device}, which {fault}. `unattn check` tests every backend.",
                stacklevel=2,
            )
        return fault

    def _verdict(self, backend: Backend, sample: Problem, backward: bool) -> str | None:
        fault = _verdict(backend, self.device, sample, backward, functools.partial(measure, backend, sample, backward))
        self.has_put_off_a_check |= fault is None
        return fault


def higher_objection(backend: Backend, problem: Problem, device: Device, second_order: bool) -> str | None:
    """Why the tangent or the second-order pass must not be used. No variant of them is taken on trust."""
    sample = samples_like(problem)[0]
    run = functools.partial(measure_higher, backend, sample, second_order)
    with _lock:
        fault = _verdict(backend, device, sample, "second-order" if second_order else "tangent", run)
    return f"failed its first-use check for {operands_of(problem)}: {fault}" if fault else None


def _verdict(
    backend: Backend, device: Device, sample: Problem, which: verdicts.Pass, run: Callable[[], Measurement]
) -> str | None:
    """Empty if the pass is right, and None if graph capture puts off the check."""
    subject = (backend, device, sample, which)
    fault = _faults[subject] if subject in _faults else verdicts.recall(*subject)
    if fault is None:
        if is_capturing(sample.device):
            return None
        _log.info("checking %s on %s", label_of(backend), name_of(sample))
        measurement = run()
        fault = measurement.fault or ""
        if measurement.errors:  # a crash may have a cause that passes
            verdicts.record(*subject, fault)
    _faults[subject] = fault
    return fault
