"""What a tape makes of its indices, for calls whose sequences or heads are renumbered."""

import functools

from unattn.mods.replay import needed_steps, read_steps
from unattn.mods.trace import ARGUMENTS


@functools.lru_cache(maxsize=256)
def used_indices(tape: str) -> frozenset[str]:
    """Those of ARGUMENTS that its results depend on."""
    if not tape:
        return frozenset()
    steps = read_steps(tape)
    return frozenset(ARGUMENTS[x] for x in needed_steps(steps, ["tuple", *steps[-1][1:]]) if x < len(ARGUMENTS))
