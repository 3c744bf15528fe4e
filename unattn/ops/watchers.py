"""Functions that are told the plan of each call, for `unattn.patch` to count."""

from collections.abc import Callable

from unattn.arguments.table import Options
from unattn.dispatch.plan import Plan

WATCHERS: list[Callable[[Plan, Options], None]] = []


def tell_watchers(plan: Plan, options: Options) -> None:
    for watch in WATCHERS:
        watch(plan, options)
