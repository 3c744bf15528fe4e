"""Counts the stand-ins' calls for each open patch."""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from unattn import _torch
from unattn.arguments.table import Options
from unattn.device import describe_device
from unattn.dispatch.plan import Plan
from unattn.dispatch.registry import all_backends, why_unusable
from unattn.dispatch.selection import Request, select
from unattn.ops.watchers import WATCHERS
from unattn.problem import Problem

ORIGINAL = "original"
_COMPILED = "compiled"  # the op does not know which function was called
_FUNCTIONS = {"sdpa": "scaled_dot_product_attention", "flex": "flex_attention", _COMPILED: "compiled code"}


class Kind(NamedTuple):
    """Calls that differ only in their batches and lengths."""

    backend: str
    description: str


class Tally:
    def __init__(self, targets: list[str]) -> None:
        self.targets = targets
        self.by_backend = collections.Counter[str]()
        self.by_kind = collections.Counter[Kind]()


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls = collections.deque[tuple[Plan, Options]](maxlen=1)


patched: frozenset[str] = frozenset()  # a module global, because torch.compile guards on those
reasons: dict[Kind, list[str]] = {}  # why no fused kernel ran
_tallies: list[Tally] = []
_running, _lock = _Running(), threading.Lock()


def start(tally: Tally) -> None:
    global patched
    if not _tallies:
        WATCHERS.append(_watch)
    _tallies.append(tally)
    patched |= set(tally.targets)


def stop(tally: Tally) -> frozenset[str]:
    """Returns the targets that are patched no longer."""
    global patched
    if tally not in _tallies:
        return frozenset()
    _tallies.remove(tally)
    if not _tallies:
        WATCHERS.remove(_watch)
    before, patched = patched, frozenset(target for each in _tallies for target in each.targets)
    return before - patched


def counted(target: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    calls = _running.calls
    calls.clear()
    try:
        return function(*args, **kwargs)
    finally:  # checkpointing ends its second run with an exception, after the kernel
        if calls:
            plan, options = calls.pop()
            _count(target, _kind_of(target, plan, options.backend, options.switched_off))  # type: ignore[arg-type]


@_torch.constant_when_compiled  # so it counts once, when it is traced
def count_original(target: str, reason: str) -> None:
    _count(target, Kind(ORIGINAL, f"{_FUNCTIONS[target]}: {reason}"))


def _watch(plan: Plan, options: Options) -> None:
    if options.compiled:
        _count(_COMPILED, _kind_of(_COMPILED, plan, options.backend, options.switched_off))  # type: ignore[arg-type]
    else:
        _running.calls.append((plan, options))


def _count(target: str, kind: Kind) -> None:
    with _lock:
        for tally in _tallies:
            if target in tally.targets or (target == _COMPILED and tally.targets):
                tally.by_backend[kind.backend] += 1
                tally.by_kind[kind] += 1


@functools.lru_cache(maxsize=2048)
def _kind_of(target: str, plan: Plan, *settings: str) -> Kind:
    problem, request = plan.forward_chain.problem, Request(*settings)
    forward, backward = (each and each.name for each in (plan.forward_backend, plan.backward_backend))
    if forward is None:  # an empty call, or one that was yet to be timed
        selection = select(problem, describe_device(problem.device), request, thorough=False)
        forward, backward = (route and route.backend.name for route in selection[:2])
    words = [
        f"{str(problem.dtype).removeprefix('torch.')} on {problem.device}",
        f"{problem.heads}/{problem.heads_kv} heads of {problem.dim}/{problem.dim_v}",
        *sorted(problem.features),
        *(["with gradients" + (f" from {backward}" if backward != forward else "")] if backward else []),
    ]
    kind = Kind(forward or "none", f"{_FUNCTIONS.get(target, target)}: {', '.join(words)}")
    if "math" in (forward, backward) and kind not in reasons:
        reasons[kind] = _why_math(problem, request)
    return kind


def _why_math(problem: Problem, request: Request) -> list[str]:
    if request.backend != "auto":
        return ["use_backend or UNATTN_BACKEND names it"]
    device = describe_device(problem.device)
    selection = select(problem, device, request)
    if selection.source != "rules":
        return ["the tuning file has it as the fastest"]
    usable = {backend.name for backend in all_backends() if not why_unusable(backend, device)} - {"math"}
    against = {name: [drawback] for name, drawback in selection.drawbacks.items()} | selection.refusals
    lines = [f"{name} {'; '.join(faults)}" for name, faults in against.items() if name in usable]
    return lines or [f"no other backend is usable on {device}"]
