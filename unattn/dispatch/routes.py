"""The rewrites that bring one pass of a problem to one backend."""

from typing import NamedTuple

from unattn.backends import Backend
from unattn.dispatch.rewrites import REWRITES, Rewrite, SinksThroughLse
from unattn.dispatch.steps import BackendStep, NoScores, Step
from unattn.problem import Problem


class Route(NamedTuple):
    """How one backend would run one pass."""

    backend: Backend
    rewrites: tuple[tuple[type[Rewrite], Problem], ...]  # outermost first, each with the problem that it is given
    problem: Problem  # what reaches the backend

    def chain(self) -> Step:
        step: Step = NoScores(self.problem) if self.problem.is_empty else BackendStep(self.problem, self.backend)
        for rewrite, problem in reversed(self.rewrites):
            step = rewrite(problem, step)
        return step

    def for_lengths_of(self, problem: Problem) -> "Route":
        """The same rewrites and backend, for another problem of the same kind."""
        applied = []
        for rewrite, _ in self.rewrites:
            applied.append((rewrite, problem))
            problem = problem if problem.is_empty else rewrite.simplify(problem, self.backend)
        return Route(self.backend, tuple(applied), problem)


def route_for(backend: Backend, problem: Problem, backward: bool) -> Route:
    if problem.is_empty:
        sinks = ((SinksThroughLse, problem),) if problem.sinks else ()
        return Route(backend, sinks, problem)
    applied = []
    for rewrite in REWRITES:
        if rewrite.is_needed(problem, backend, backward):
            applied.append((rewrite, problem))
            problem = rewrite.simplify(problem, backend)
    return Route(backend, tuple(applied), problem)
