"""Checks a fused kernel before `auto` first uses it where we have never run it."""

import functools
import threading
import warnings
from typing import NamedTuple

import torch

from unattn.backends import Backend
from unattn.backends.vendors.base import Vendor
from unattn.device import HOPPER, Device, is_capturing
from unattn.dispatch.accuracy import measure, takes
from unattn.dispatch.registry import label_of
from unattn.dispatch.routes import Route
from unattn.dispatch.samples import PLAIN_SAMPLES, Operands, Sample, samples_for
from unattn.problem import Problem

# Features that take a kernel down a path of their own, and so call for the samples that have them.
_PATHS = frozenset({"packed", "padded", "paged", "window", "mask", "softcap", "alibi", "neighborhood"})


class _Subject(NamedTuple):
    backend: Backend
    device: Device
    place: torch.device
    operands: Operands
    backward: bool


_faults: dict[tuple[_Subject, str], str | None] = {}  # by sample; None for one that was found right
_warned: set[_Subject] = set()
_lock = threading.RLock()


class Guard:
    """The checks behind one selection. Their verdicts last as long as the process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.has_put_off_a_check = False
        self.objections: dict[Backend, str] = {}

    def objection(self, route: Route, backward: bool) -> str | None:
        """Why `auto` must pass over this route, or None."""
        if self._is_proven(route) or route.problem.is_empty:
            return None
        # A backend whose forward is wrong is not trusted with the backward either.
        for each in (False, True)[: 1 + backward]:
            if fault := self._fault(route.backend, route.problem, each):
                self.objections[route.backend] = fault
                return fault
        return None

    def _is_proven(self, route: Route) -> bool:
        """A vendor's package is never, since its build may be anything."""
        has_run_here = self.device.arch in HOPPER and not isinstance(route.backend, Vendor)
        return self.device.type in ("cpu", "meta") or has_run_here

    def _fault(self, backend: Backend, problem: Problem, backward: bool) -> str | None:
        operands = Operands(problem.dtype, problem.key_dtype, problem.value_dtype, problem.dim, problem.dim_v)
        subject = _Subject(backend, self.device, problem.device, operands, backward)
        taken, paths = _samples_taken(subject), problem.features & _PATHS
        due = taken[:PLAIN_SAMPLES] + [each for each in taken[PLAIN_SAMPLES:] if each.problem.features & paths]
        with _lock:
            faults = filter(None, (self._verdict(subject, sample) for sample in due))
            fault = next(faults, None) if due else "it takes none of the sample calls, so it runs only when named"
            if fault is None:
                return None
            is_news = subject not in _warned
            _warned.add(subject)
        fault = f"failed its first-use check for {operands}: {fault}"
        if is_news:
            warnings.warn(
                f"unattn is passing over {'the backward pass of ' if backward else ''}{label_of(backend)} on "
                f"{self.device}, which {fault}. `unattn check` tests every backend.",
                stacklevel=2,
            )
        return fault

    def _verdict(self, subject: _Subject, sample: Sample) -> str | None:
        if (subject, sample.name) not in _faults:
            if is_capturing(subject.place):
                self.has_put_off_a_check = True
                return None
            _faults[subject, sample.name] = measure(subject.backend, sample, subject.backward).fault
        return _faults[subject, sample.name]


@functools.lru_cache(maxsize=256)
def _samples_taken(subject: _Subject) -> list[Sample]:
    backend, device, place, operands, backward = subject
    return [sample for sample in samples_for(place, operands) if takes(backend, sample, device, backward)]
