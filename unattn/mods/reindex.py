"""Rewrites a tape for a part of a call, whose indices differ from those of the whole."""

import functools
import json
from typing import Any

from unattn.mods.graph import LARGEST_POSITION
from unattn.mods.replay import needed_steps, read_steps
from unattn.mods.trace import ARGUMENTS

_NESTED = ("tuple", "list", "slice", "keyword")


@functools.lru_cache(maxsize=256)
def indices_read(tape: str) -> frozenset[str]:
    """Those of ARGUMENTS that its results depend on."""
    steps = read_steps(tape)
    needed = needed_steps(steps, ["tuple", *steps[-1][1:]])
    return frozenset(name for number, name in enumerate(ARGUMENTS) if number in needed)


@functools.lru_cache(maxsize=256)
def reindexed(tape: str, lookups: tuple[tuple[str, ...], ...]) -> str:
    """Each lookup names the indices of an int32 table, whose entry then stands for the last of them.

    The tables become the last captures, in that order.
    """
    old = read_steps(tape)
    captures = [number for number, step in enumerate(old) if step[0] == "capture"]
    places = {number: place for place, number in enumerate([*range(len(ARGUMENTS)), *captures])}
    steps = [old[number] for number in places]
    for number, indices in enumerate(lookups, len(captures)):
        table = len(steps)
        steps += [
            ["capture", ["int", number], ["dtype", "int32"], ["int", len(indices)]],
            ["Tensor.__getitem__", table, ["tuple", *map(ARGUMENTS.index, indices)]],
            ["Tensor.long", table + 1],
            ["Tensor.clamp", table + 2, ["int", 0], ["int", LARGEST_POSITION]],  # so that kernels keep to 32 bits
        ]
        places[ARGUMENTS.index(indices[-1])] = table + 3

    def renumber(value: Any) -> Any:
        if isinstance(value, list) and value[0] in _NESTED:
            return list(map(renumber, value))
        return places[value] if isinstance(value, int) else value

    for number, step in enumerate(old):
        if number not in places:
            places[number] = len(steps)
            steps.append(list(map(renumber, step)))
    return json.dumps(steps)


@functools.lru_cache(maxsize=256)
def without_mask(tape: str) -> str:
    *steps, (name, score, _) = read_steps(tape)
    return json.dumps([*steps, [name, score, ["literal", None]]])
