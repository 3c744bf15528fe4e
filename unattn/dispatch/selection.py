"""Problem + Device -> the backend for each pass, with the reasons against the others."""

from collections.abc import Iterator
from typing import NamedTuple

from unattn.backends import BUILT_IN, Backend
from unattn.backends.cudnn import Cudnn
from unattn.device import Device
from unattn.dispatch.guard import Guard
from unattn.dispatch.order import in_order
from unattn.dispatch.registry import all_backends, backends_named, label_of, relevant_kernels, why_unusable
from unattn.dispatch.rewrites import Dequantise
from unattn.dispatch.routes import Route, route_for
from unattn.dispatch.rules import leaders
from unattn.dispatch.tuning import timings_for
from unattn.problem import FLOAT8, Problem

_LAST_RESORT = "math"
_MANY_QUERIES = 1024  # for each KV head of a sequence


class Request(NamedTuple):
    """What the caller has said about backends."""

    backend: str = "auto"
    switched_off: str = ""  # those of torch's enable_*_sdp flags that are False, separated by spaces


class Selection(NamedTuple):
    forward: Route | None  # None if no backend can run the call
    backward: Route | None
    refusals: dict[str, list[str]]  # by name, for the backends that cannot run the whole call
    drawbacks: dict[str, str]  # by name, for those that can but that `auto` put later
    failed_checks: dict[Backend, str]  # the kernels that `auto` passed over as wrong on this device
    is_provisional: bool  # graph capture put off a first-use check, so this choice must not be remembered
    source: str  # of the choice: "rules", "tuning file" or "user"


def select(problem: Problem, device: Device, request: Request, thorough: bool = True) -> Selection:
    """Unless `thorough`, the refusals are left out where a fused kernel is found.

    They take a probe of every backend, and importing a vendor's package can take seconds.
    """
    search = _Search(problem, device, request)
    forward, backward = search.choose(False, search.candidates), None
    if forward and problem.backward:
        backward = search.choose(True, [forward.backend] if search.keeps_one_kernel else search.candidates)
        forward = forward if backward else None
    is_fused = forward and all(route.backend.name != _LAST_RESORT for route in (forward, backward) if route)
    refusals = {} if is_fused and not thorough else search.refusals()
    guard = search.guard
    is_provisional = guard.has_put_off_a_check
    return Selection(forward, backward, refusals, search.drawbacks, guard.objections, is_provisional, search.source)


class _Search:
    """Goes down the order of preference, no further than it must."""

    def __init__(self, problem: Problem, device: Device, request: Request) -> None:
        self._problem, self._device, self._request = problem, device, request
        self._is_auto = request.backend == "auto"
        self._passes = (False, True) if problem.backward else (False,)
        self._known_routes: dict[tuple[Backend, bool], Route] = {}
        self._reasons: dict[tuple[Backend, bool], list[str]] = {}
        named = all_backends() if self._is_auto else backends_named(request.backend)
        self.candidates = in_order(named, device, bool(problem.neighborhood))
        self.keeps_one_kernel = not self._is_auto or problem.dropout_p > 0  # backward must redraw the forward's mask
        self.drawbacks: dict[str, str] = {}
        self.guard = Guard(device)
        self.source = "rules" if self._is_auto else "user"
        self._timings = (timings_for(problem, device) if self._is_auto else None) or {}

    def choose(self, backward: bool, among: list[Backend]) -> Route | None:
        needed = self._passes if self.keeps_one_kernel else (backward,)
        for route in self._timed_routes(among, backward):
            if self._get_ready(route.backend, backward):
                self.source = "tuning file"
                return route
        for route in self._routes(among, backward, needed):
            if all(self._get_ready(route.backend, each) for each in needed):
                return route
        return None

    def refusals(self) -> dict[str, list[str]]:
        """A name is refused when every kernel that bears it is."""
        refusals = {}
        for name in dict.fromkeys(backend.name for backend in self.candidates):
            kernels = relevant_kernels(name, self._device)
            each = {kernel: [x for p in self._passes for x in self._against(kernel, p)] for kernel in kernels}
            if all(each.values()):
                shared = set.intersection(*map(set, each.values()))
                lines = (x if x in shared else f"its {k.kernel or 'main'} kernel {x}" for k in kernels for x in each[k])
                refusals[name] = list(dict.fromkeys(lines))
        return refusals

    def _timed_routes(self, among: list[Backend], backward: bool) -> Iterator[Route]:
        times = self._timings.get("backward" if backward else "forward", {})
        for backend in sorted((x for x in among if label_of(x) in times), key=lambda x: times[label_of(x)]):
            if not self._against(backend, backward):
                route = self._route(backend, backward)
                if not _would_stall(route):
                    yield route

    def _routes(self, among: list[Backend], backward: bool, needed: tuple[bool, ...]) -> Iterator[Route]:
        """Of the backends that take the call: those with no drawback, then those with one, then the last resort."""
        later = []
        leading = leaders(self._problem, self._device, backward, among) if self._is_auto else []
        if leading:
            among = [*(backend for backend in among if backend not in BUILT_IN), *leading, *among]
        for backend in dict.fromkeys(among):
            if any(self._against(backend, each) for each in needed):
                continue
            route = self._route(backend, backward)
            if drawback := self._drawback(route, backward, backend in leading):
                self.drawbacks[backend.name] = drawback
            if drawback or backend.name == _LAST_RESORT:
                later.append(route)
            else:
                yield route
        yield from sorted(later, key=lambda route: route.backend.name == _LAST_RESORT)

    def _drawback(self, route: Route, backward: bool, leads: bool) -> str | None:
        for rewrite, given in route.rewrites:
            if rewrite.copies_keys and not (rewrite is Dequantise and _rereads_cache_often(given)):
                return f"would {rewrite.description}"
        # What a backend expects of itself is beside other backends, and yields to a rule's measurement.
        may_demur = self._is_auto and not leads
        stall = _would_stall(route, leads)
        return stall or (route.backend.drawback(route.problem, self._device, backward) if may_demur else None)

    def _route(self, backend: Backend, backward: bool) -> Route:
        if (backend, backward) not in self._known_routes:
            self._known_routes[backend, backward] = route_for(backend, self._problem, backward)
        return self._known_routes[backend, backward]

    def _against(self, backend: Backend, backward: bool) -> list[str]:
        if (backend, backward) not in self._reasons:
            problem = self._problem
            # Reentrant checkpointing hides from the first run that a mask is learned. Both runs must get one kernel.
            if self._is_auto and problem.dropout_p and problem.backward and problem.mask:
                problem = problem._replace(mask_grad=problem.mask.dtype.is_floating_point)
            self._reasons[backend, backward] = declared_reasons(backend, problem, self._device, self._request, backward)
        return self._reasons[backend, backward]

    def _get_ready(self, backend: Backend, backward: bool) -> bool:
        route = self._route(backend, backward)
        failure = prepare_route(route, backward)
        if not failure and self._is_auto and backend.name != _LAST_RESORT:
            failure = self.guard.objection(route, backward)
        if failure:
            self._against(backend, backward).append(failure)
        return not failure


def declared_reasons(backend: Backend, problem: Problem, device: Device, request: Request, backward: bool) -> list[str]:
    """Why `backend` may not run that pass, as far as can be told without compiling or running anything."""
    if unusable := why_unusable(backend, device):
        return [unusable]
    reasons = []
    if request.backend == "auto" and backend.approximate:
        reasons.append("is approximate, so it runs only when named")
    if request.backend == "auto" and backend.reads_padding and problem.features & {"padded", "paged"}:
        reasons.append("could let NaN in the padding through, so it gets padded or paged input only when named")
    if backend.torch_switch in request.switched_off.split():
        reasons.append(f"is switched off by torch.backends.cuda.enable_{backend.torch_switch}_sdp(False)")
    if not problem.is_empty:
        reasons += backend.refusals(route_for(backend, problem, backward).problem, device, backward)
    return reasons


def _rereads_cache_often(problem: Problem) -> bool:
    """Then one pass to widen a float8 cache beats widening it again for every tile of queries."""
    queries = problem.q.batch * problem.q.tokens * problem.heads // (problem.sequences * problem.heads_kv)
    return problem.dtype not in FLOAT8 and problem.kv.form in ("dense", "packed") and queries >= _MANY_QUERIES


def _would_stall(route: Route, gains_little: bool = False) -> str | None:
    return route.backend.stall(route.problem, gains_little) if isinstance(route.backend, Cudnn) else None


def prepare_route(route: Route, backward: bool) -> str | None:
    """Why its kernel could not be compiled or loaded, or None."""
    try:
        if not route.problem.is_empty:
            route.backend.prepare(route.problem, backward)
    except Exception as error:
        return f"could not prepare its kernel: {error}"
    return None
