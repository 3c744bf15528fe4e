"""Problem + Device -> the backend for each pass, with the reasons against the others."""

from typing import NamedTuple

from unattn.backends import Backend
from unattn.device import Device
from unattn.dispatch.guard import Guard
from unattn.dispatch.registry import all_backends, backends_named, why_unusable
from unattn.dispatch.routes import Route, route_for
from unattn.problem import Problem

_LAST_RESORT = "math"


class Request(NamedTuple):
    """What the caller has said about backends."""

    backend: str = "auto"
    switched_off: str = ""  # those of torch's enable_*_sdp flags that are False, separated by spaces


class Selection(NamedTuple):
    forward: Route | None  # None if no backend can run the call
    backward: Route | None
    refusals: dict[str, list[str]]  # by name, for the backends that cannot run the whole call
    drawbacks: dict[str, str]  # by name, for those that can but that `auto` tries late
    failed_checks: dict[Backend, str]  # the kernels that `auto` passed over as wrong on this device
    is_provisional: bool  # graph capture put off a first-use check, so this choice must not be remembered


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
    guard = Guard(device)

    def get_ready(route: Route, backward: bool) -> list[str]:
        failures = _prepare(route, backward)
        if failures or not is_auto or route.backend.name == _LAST_RESORT:
            return failures
        objection = guard.objection(route, backward)
        return [objection] if objection else []

    def choose(backward: bool, among: list[Backend]) -> Route | None:
        needed = passes if one_kernel else (backward,)
        routes = [
            route_for(backend, problem, backward) for backend in among if not any(reasons[backend, p] for p in needed)
        ]
        against = {route.backend: _drawback(route, device, backward) for route in routes}
        drawbacks.update({backend.name: drawback for backend, drawback in against.items() if drawback})
        routes.sort(key=lambda route: (route.backend.name == _LAST_RESORT, against[route.backend] is not None))
        for route in routes:
            for each in needed:
                reasons[route.backend, each] += get_ready(route_for(route.backend, problem, each), each)
            if not any(reasons[route.backend, each] for each in needed):
                return route
        return None

    forward, backward = choose(False, candidates), None
    if forward and problem.backward:
        backward = choose(True, [forward.backend] if one_kernel else candidates)
        forward = forward if backward else None
    refusals = _by_name(candidates, reasons, device)
    return Selection(forward, backward, refusals, drawbacks, guard.objections, guard.has_put_off_a_check)


def _reasons(backend: Backend, problem: Problem, device: Device, request: Request, backward: bool) -> list[str]:
    if unusable := why_unusable(backend, device):
        return [unusable]
    reasons = []
    if backend.approximate and request.backend == "auto":
        reasons.append("is approximate, so it runs only when named")
    if backend.torch_switch in request.switched_off.split():
        reasons.append(f"is switched off by torch.backends.cuda.enable_{backend.torch_switch}_sdp(False)")
    if not problem.is_empty:
        reasons += backend.refusals(route_for(backend, problem, backward).problem, device, backward)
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
