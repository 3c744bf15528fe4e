"""What a tape makes of its indices, for calls whose sequences or heads are renumbered."""

import functools
import json
from typing import Any

from unattn.mods.replay import Step, needed_steps, read_steps
from unattn.mods.trace import ARGUMENTS


@functools.lru_cache(maxsize=256)
def used_indices(tape: str) -> frozenset[str]:
    """Those of ARGUMENTS that its results depend on."""
    if not tape:
        return frozenset()
    steps = read_steps(tape)
    return frozenset(ARGUMENTS[x] for x in needed_steps(steps, ["tuple", *steps[-1][1:]]) if x < len(ARGUMENTS))


@functools.lru_cache(maxsize=256)
def shift_indices(tape: str, first_sequence: int, first_head: int) -> str:
    """The tape for a shard of the call, whose `b` and `h` count from 0 although it starts at these."""
    steps, used = read_steps(tape), used_indices(tape)
    shifts = {ARGUMENTS.index(name): x for name, x in (("b", first_sequence), ("h", first_head)) if x and name in used}
    added = [["Tensor.__add__", step, ["int", shift]] for step, shift in shifts.items()]
    return _with_steps(steps, added, {step: len(ARGUMENTS) + place for place, step in enumerate(shifts)})


@functools.lru_cache(maxsize=256)
def with_copy_of_first_capture(tape: str) -> str:
    """The tape with one more capture before the others, which is like the first and which nothing reads."""
    steps = read_steps(tape)
    first = next(step for step in steps if step[0] == "capture")
    steps = [["capture", ["int", step[1][1] + 1], *step[2:]] if step[0] == "capture" else step for step in steps]
    return _with_steps(steps, [first], {})


def _with_steps(steps: list[Step], added: list[Step], replaced: dict[int, int]) -> str:
    """Inserts `added` after the arguments. Later steps read the `replaced` arguments from elsewhere."""
    count = len(ARGUMENTS)

    def renumber(value: Any) -> Any:
        if isinstance(value, int):
            return replaced.get(value, value) if value < count else value + len(added)
        if isinstance(value, list) and value[0] in ("tuple", "list", "slice", "keyword"):
            return list(map(renumber, value))
        return value

    return json.dumps([*steps[:count], *added, *(list(map(renumber, step)) for step in steps[count:])])
