"""The choice for a call, for people to read."""

import dataclasses
import io

from rich.console import Console
from rich.table import Table
from rich.text import Text

from unattn.device import describe_device
from unattn.dispatch.registry import all_backends
from unattn.dispatch.selection import Request, select
from unattn.problem import Problem


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None  # None if the call would raise UnsupportedError
    backward_backend: str | None  # None too if the call needs no gradient
    rewrites: list[str]
    refusals: dict[str, list[str]]
    _call: str
    _verdicts: dict[str, str]

    def __repr__(self) -> str:
        table = Table("backend", "verdict", box=None, pad_edge=False)
        for name, verdict in self._verdicts.items():
            table.add_row(Text(name), Text(verdict))
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(table)
        rewrites = [f"rewrite: {rewrite}" for rewrite in self.rewrites]
        return "\n".join([self._call, *map(str.rstrip, text.getvalue().splitlines()), *rewrites])


def explain_problem(problem: Problem, request: Request) -> Explanation:
    selection = select(problem, describe_device(problem.device), request)
    routes = {"forward": selection.forward, "backward": selection.backward}
    chosen = {which: route.backend.name for which, route in routes.items() if route}
    rewrites = [rewrite.description for route in routes.values() if route for rewrite, _ in route.rewrites]

    def verdict(name: str) -> str:
        # A name is not refused while another of its kernels can stand in for one that failed.
        failed = [f"its {x.kernel} kernel {why}" for x, why in selection.failed_checks.items() if x.name == name]
        refusals = selection.refusals.get(name, failed)
        if passes := [which for which in chosen if chosen[which] == name]:
            return "\n".join([f"runs {' and '.join(passes)}", *refusals])
        if refusals:
            return "\n".join(refusals)
        return f"could run it, but {selection.drawbacks.get(name, 'comes later in the order of preference')}"

    names = [backend.name for backend in all_backends() if request.backend in ("auto", backend.name)]
    return Explanation(
        chosen.get("forward"),
        chosen.get("backward"),
        list(dict.fromkeys(rewrites)),
        selection.refusals,
        str(problem),
        {name: verdict(name) for name in names},
    )
