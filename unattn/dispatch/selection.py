"""Problem + Device -> the backend for each pass, with the reasons against the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from unattn.backends import BUILT_IN, Backend
from unattn.device import Device
from unattn.dispatch import failures, rules
from unattn.dispatch.autotune import tuning
from unattn.dispatch.autotune.file import DISCARDED, Timings
from unattn.dispatch.checks.first_use import FirstUse
from unattn.dispatch.checks.samples import has_few_queries
from unattn.dispatch.order import in_order
from unattn.dispatch.registry import all_backends, backends_named, label_of, relevant_kernels, why_unusable
from unattn.dispatch.rewrites import Dequantise, GatherPages, RepeatKvHeads, Rewrite
from unattn.dispatch.routes import Route, route_for
from unattn.problem import FLOAT8, Problem

_LAST_RESORT = "math"
_SHARED_PREFIX = Problem._fields.index("shared_prefix")  # a length, which chooses no kernel
_MANY_QUERIES = 1024  # for each KV head of a sequence
_LARGEST_ORDINARY = 2**28  # queries times heads, or keys; kernels' limits on sizes lie beyond it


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
    holds_for_kind: bool  # every call with the same `kind_of` would get this choice


def select(problem: Problem, device: Device, request: Request, thorough: bool = True) -> Selection:
    """Unless `thorough`, the refusals are left out where a fused kernel is found.

    They take a probe of every backend, and importing a vendor's package can take seconds.
    """
    search = _Search(problem, device, request)
    forward, backward = search.choose(False, search.candidates), None
    if forward and problem.backward:
        backward = search.choose(True, [forward.backend] if search.keeps_one_kernel else search.candidates)
        forward = forward if backward else None
    holds_for_kind = search.asked_only_about_kind()
    is_fused = forward and all(route.backend.name != _LAST_RESORT for route in (forward, backward) if route)
    refusals = {} if is_fused and not thorough else search.refusals()
    checks = search.first_use
    return Selection(
        forward, backward, refusals, search.drawbacks, checks.objections, checks.has_put_off_a_check, search.source,
        holds_for_kind,
    )  # fmt: skip


def kind_of(problem: Problem) -> tuple[Any, ...]:
    """The problem with each length reduced to what the rules, the tuning file and the first-use check see of it."""
    (q_form, q_batch, q_tokens, queries), (kv_form, kv_batch, kv_tokens, keys) = problem.q, problem.kv
    if q_tokens * problem.heads > _LARGEST_ORDINARY or kv_tokens + keys > _LARGEST_ORDINARY:
        return problem
    mask, sizes = problem.mask, (problem.sequences, q_tokens, queries, kv_tokens, keys)
    return (
        problem[:4], problem[7:18], problem[19:_SHARED_PREFIX], problem[_SHARED_PREFIX + 1 :],
        mask and (mask.dtype, *[size > 1 for size in mask.shape]),
        q_form, q_batch, kv_form, kv_batch, kv_form == "paged" and kv_tokens, has_few_queries(problem) and queries,
        *[x.bit_length() + (x - 1).bit_length() if x else 0 for x in sizes],  # the powers of two around each
        rules.size_of(problem), problem.key_dtype.itemsize == 1 and _rereads_cache_often(problem),
    )  # fmt: skip


class _Search:
    """Goes down the order of preference, no further than it must."""

    def __init__(self, problem: Problem, device: Device, request: Request) -> None:
        self._problem, self._device, self._request = problem, device, request
        self._is_auto = request.backend == "auto"
        self._passes = (False, True) if problem.backward else (False,)
        self._known_routes: dict[tuple[Backend, bool], Route] = {}
        self._reasons: dict[tuple[Backend, bool], list[str]] = {}
        named = all_backends() if self._is_auto else backends_named(request.backend)
        self.candidates = in_order(named, device, problem)
        self.keeps_one_kernel = not self._is_auto or problem.dropout_p > 0  # backward must redraw the forward's mask
        self.drawbacks: dict[str, str] = {}
        self.first_use = FirstUse(device)
        self.source = "rules" if self._is_auto else "user"
        self._timings = (current_timings(problem, device, request) if self._is_auto else None) or {}

    def choose(self, backward: bool, among: list[Backend]) -> Route | None:
        needed = self._passes if self.keeps_one_kernel else (backward,)
        if self._problem.batch_invariant and not backward:  # rules, times and drawbacks all depend on sizes
            in_place_first = sorted(
                among, key=lambda x: (x.name == _LAST_RESORT, Dequantise.is_needed(self._problem, x, False))
            )
            able = (x for x in in_place_first if not any(self._against(x, each) for each in needed))
            return next((self._route(x, False) for x in able if self._get_ready(x, False)), None)
        for route in self._timed_routes(among, backward):
            if self._get_ready(route.backend, backward):
                self.source = "tuning file"
                return route
        for route in self._ranked_routes(among, backward, needed):
            if all(self._get_ready(route.backend, each) for each in needed):
                return route
        return None

    def asked_only_about_kind(self) -> bool:
        asked = {backend for backend, _ in self._reasons if not why_unusable(backend, self._device)}
        return all(backend._judges_by_kind and backend in BUILT_IN for backend in asked)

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
        entry = self._timings.get("backward" if backward else "forward", {})
        times = {label: time for label, time in entry.items() if time < DISCARDED}
        for backend in sorted((x for x in among if label_of(x) in times), key=lambda x: times[label_of(x)]):
            if not self._against(backend, backward):
                route = self._route(backend, backward)
                if not backend._replanning(route.problem, gains_little=False):
                    yield route

    def _ranked_routes(self, among: list[Backend], backward: bool, needed: tuple[bool, ...]) -> Iterator[Route]:
        """Of the backends that take the call: those with no drawback, then those with one, then the last resort."""
        later: list[Route] = []
        last: list[Route] = []
        leading = rules.leaders(self._problem, self._device, backward, among) if self._is_auto else []
        if leading:
            among = [*(backend for backend in among if backend not in BUILT_IN), *leading, *among]
        for backend in dict.fromkeys(among):
            if self._is_auto and (unusable := why_unusable(backend, self._device)):
                failures.warn_once(backend, self._device, unusable)
            if any(self._against(backend, each) for each in needed):
                continue
            route = self._route(backend, backward)
            if drawback := self._drawback(route, backward, backend in leading):
                self.drawbacks[backend.name] = drawback
            if backend.name == _LAST_RESORT:
                last.insert(0, route)
            elif drawback:
                (last if self._is_slower_than_math(route, backward) else later).append(route)
            else:
                yield route
        yield from later + last

    def _drawback(self, route: Route, backward: bool, leads: bool) -> str | None:
        for rewrite, given in route.rewrites:
            if rewrite.copies_keys and not _is_worth_its_copy(rewrite, given):
                return f"would {rewrite.description}"
        # What a backend expects of itself is beside other backends, and yields to a rule's measurement.
        may_demur = self._is_auto and not leads
        replanning = route.backend._replanning(route.problem, gains_little=leads)
        return replanning or (route.backend.drawback(route.problem, self._device, backward) if may_demur else None)

    def _is_slower_than_math(self, route: Route, backward: bool) -> bool:
        """On a CPU `math` is nearly as fast as a fused kernel, and it pads no sequence to the longest."""
        if self._device.type != "cpu":
            return False
        gathers = any(rewrite is GatherPages for rewrite, _ in route.rewrites)
        return gathers or bool(
            route.backend in BUILT_IN and route.backend.drawback(route.problem, self._device, backward)
        )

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
        failure = failures.prepare_route(route, self._device, backward)
        if failure and self._is_auto:
            failures.warn_once(backend, self._device, failure)
        elif self._is_auto and backend.name != _LAST_RESORT:
            failure = self.first_use.objection(route, backward)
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
    if request.backend == "auto" and (fault := backend._why_only_when_named()):
        reasons.append(f"runs only when named, since auto {fault}")
    if request.backend == "auto" and backend.reads_padding and problem.features & {"padded", "paged"}:
        reasons.append("could let NaN in the padding through, so it gets padded or paged input only when named")
    if backend.torch_switch in request.switched_off.split():
        reasons.append(f"is switched off by torch.backends.cuda.enable_{backend.torch_switch}_sdp(False)")
    if not problem.is_empty:
        reasons += backend.refusals(route_for(backend, problem, backward).problem, device, backward)
    return reasons


def current_timings(problem: Problem, device: Device, request: Request) -> Timings | None:
    """The call's entry in the tuning file, unless it was made before a kernel of ours could take the call."""
    timings = tuning.timings_for(problem, device)
    if timings and (missing := untimed_kernels(timings, problem, device, request)):
        tuning.current_file().warn_of_outdated(problem, missing)
        return None
    return timings


def untimed_kernels(timings: Timings, problem: Problem, device: Device, request: Request) -> list[str]:
    return sorted(
        {
            label_of(backend)
            for backend in all_backends()
            for name, backward in (("forward", False), ("backward", True))
            if backend._is_ours_for(device)
            and label_of(backend) not in timings.get(name, [label_of(backend)])
            and not declared_reasons(backend, problem, device, request, backward)
        }
    )


def _is_worth_its_copy(rewrite: type[Rewrite], problem: Problem) -> bool:
    if rewrite is RepeatKvHeads:  # a copy no larger than the query costs little beside float32 products
        is_slow = problem.dtype == torch.float32 and problem.device.type == "cuda"
        return is_slow and problem.kv.tokens <= problem.q.tokens
    return rewrite is Dequantise and _rereads_cache_often(problem)


def _rereads_cache_often(problem: Problem) -> bool:
    """Then one pass to widen a float8 cache beats widening it again for every tile of queries."""
    queries = problem.q.batch * problem.q.tokens * problem.heads
    is_many = queries >= _MANY_QUERIES * problem.sequences * problem.heads_kv
    return is_many and problem.dtype not in FLOAT8 and problem.kv.form in ("dense", "packed")
