"""Our own kernels that failed to compile or load in this process. `auto` says so once, and does not try them again."""

import warnings
from typing import Any

from unattn.backends import Backend
from unattn.device import Device
from unattn.dispatch.checks.samples import operands_of
from unattn.dispatch.registry import label_of
from unattn.dispatch.routes import Route
from unattn.errors import is_out_of_memory

_reasons: dict[tuple[Any, ...], str] = {}  # by backend, device and kind of call
_warned: set[tuple[str, Device]] = set()


def prepare_route(route: Route, device: Device, backward: bool) -> str | None:
    """Why its kernel could not be compiled or loaded, or None."""
    backend, _, problem = route
    if problem.is_empty:
        return None
    is_ours = backend._is_ours_for(device)
    kind = (backend, device, operands_of(problem), problem.features, backward)
    if is_ours and kind in _reasons:
        return _reasons[kind]
    try:
        backend.prepare(problem, backward)
    except Exception as error:
        if is_out_of_memory(error):  # which says nothing of the kernel, and must not pin a slower one
            raise
        reason = f"could not prepare its kernel: {error}"
        if is_ours:
            _reasons[kind] = reason
        return reason
    return None


def warn_once(backend: Backend, device: Device, reason: str) -> None:
    if backend._is_ours_for(device) and (backend.name, device) not in _warned:
        _warned.add((backend.name, device))
        warnings.warn(
            f"unattn is slower than it should be on {device}, because {label_of(backend)} {reason[:2000]}\n"
            "`unattn info` shows the state of every backend.",
            stacklevel=2,
        )


def last_failure(backend: Backend, device: Device) -> str | None:
    return next((reason for kind, reason in reversed(_reasons.items()) if kind[:2] == (backend, device)), None)
