"""Problem + Device -> the backend for each pass, with the reasons against the others."""

from typing import NamedTuple

from unattn.backends import Backend
from unattn.device import Device
from unattn.dispatch.registry import all_backends, backends_named, why_unusable
from unattn.dispatch.rewrites import REWRITES, Rewrite, SinksThroughLse
from unattn.dispatch.steps import Kernel, NoScores, Step
from unattn.problem import Problem

_LAST_RESORT = "math"


class Request(NamedTuple):
    """What the caller has said about backends."""

    backend: str = "auto"
    switched_off: str = ""  # those of torch's enable_*_sdp flags that are False, separated by spaces


class Route(NamedTuple):
    """How one backend would run one pass."""

    backend: Backend
    rewrites: tuple[tuple[type[Rewrite], Problem], ...]  # outermost first, each with the problem that it is given
    problem: Problem  # what reaches the backend

    def chain(self) -> Step:
        step: Step = NoScores(self.problem) if self.problem.is_empty else Kernel(self.problem, self.backend)
        for rewrite, problem in reversed(self.rewrites):
            step = rewrite(problem, step)
        return step


class Selection(NamedTuple):
    forward: Route | None  # None if no backend can run the call
    backward: Route | None
    refusals: dict[str, list[str]]  # by name, for the backends that cannot run the whole call
    drawbacks: dict[str, str]  # by name, for those that can but that `auto` tries late


def select(problem: Problem, device: Device, request: Request) -> Selection:
    is_auto = request.backend == "auto"
    candidates = all_backends() if is_auto else backends_named(request.backend)
    passes = (False, True) if problem.backward else (False,)
    # Dropout's backward must redraw the mask of its forward.
    one_kernel = not is_auto or problem.dropout_p > 0
    # Reentrant checkpointing hides from the first run that a mask is learned, and both runs must get one kernel.
    may_learn_mask = problem.mask is not None and problem.mask.dtype.is_floating_point and problem.backward
    judged = problem._replace(mask_grad=True) if is_auto and problem.dropout_p > 0 and may_learn_mask else problem
    reasons = {
        (backend, backward): _reasons(backend, judged, device, request, backward)
        for backend in candidates
        for backward in passes
    }
    drawbacks: dict[str, str] = {}

    def choose(backward: bool, among: list[Backend]) -> Route | None:
        needed = passes if one_kernel else (backward,)
        routes = [
            _route(backend, problem, backward) for backend in among if not any(reasons[backend, p] for p in needed)
        ]
        against = {route.backend: _drawback(route, device, backward) for route in routes}
        drawbacks.update({backend.name: drawback for backend, drawback in against.items() if drawback})
        routes.sort(key=lambda route: (route.backend.name == _LAST_RESORT, against[route.backend] is not None))
        for route in routes:
            for each in needed:
                reasons[route.backend, each] += _prepare(_route(route.backend, problem, each), each)
            if not any(reasons[route.backend, each] for each in needed):
                return route
        return None

    forward, backward = choose(False, candidates), None
    if forward and problem.backward:
        backward = choose(True, [forward.backend] if one_kernel else candidates)
        forward = forward if backward else None
    return Selection(forward, backward, _by_name(candidates, reasons, device), drawbacks)


def _route(backend: Backend, problem: Problem, backward: bool) -> Route:
    if problem.is_empty:
        sinks = ((SinksThroughLse, problem),) if problem.sinks else ()
        return Route(backend, sinks, problem)
    applied = []
    for rewrite in REWRITES:
        if rewrite.is_needed(problem, backend, backward):
            applied.append((rewrite, problem))
            problem = rewrite.simplify(problem, backend)
    return Route(backend, tuple(applied), problem)


def _reasons(backend: Backend, problem: Problem, device: Device, request: Request, backward: bool) -> list[str]:
    if unusable := why_unusable(backend, device):
        return [unusable]
    reasons = []
    if backend.approximate and request.backend == "auto":
        reasons.append("is approximate, so it runs only when named")
    if backend.torch_switch in request.switched_off.split():
        reasons.append(f"is switched off by torch.backends.cuda.enable_{backend.torch_switch}_sdp(False)")
    if not problem.is_empty:
        reasons += backend.refusals(_route(backend, problem, backward).problem, device, backward)
    return reasons


def _drawback(route: Route, device: Device, backward: bool) -> str | None:
    for rewrite, _ in route.rewrites:
        if rewrite.copies_keys:
            return f"would {rewrite.description}"
    return route.backend.drawback(route.problem, device, backward)


def _prepare(route: Route, backward: bool) -> list[str]:
    try:
        if not route.problem.is_empty:
            route.backend.prepare(route.problem, backward)
    except Exception as error:
        return [f"could not prepare its kernel: {error}"]
    return []


def _by_name(
    candidates: list[Backend], reasons: dict[tuple[Backend, bool], list[str]], device: Device
) -> dict[str, list[str]]:
    """A name is refused when every kernel that bears it is."""
    refusals = {}
    for name in dict.fromkeys(backend.name for backend in candidates):
        kernels = [backend for backend in candidates if backend.name == name]
        kernels = [kernel for kernel in kernels if not why_unusable(kernel, device)] or kernels
        each = {kernel: reasons[kernel, False] + reasons.get((kernel, True), []) for kernel in kernels}
        if all(each.values()):
            lines = (
                f"its {kernel.kernel} kernel {reason}" if len(kernels) > 1 else reason
                for kernel in kernels
                for reason in each[kernel]
            )
            refusals[name] = list(dict.fromkeys(lines))
    return refusals
