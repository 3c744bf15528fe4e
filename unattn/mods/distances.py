"""Finds what sees the positions only through q - kv, as a relative bias does. Kernels do that once for a diagonal."""

from collections.abc import Sequence

from unattn.mods.graph import FLOAT64, Node, in_order

_MOST_TERMS = 4  # each takes registers
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,), "cast": (1,)}


def depends_only_on_distance(index: Node) -> bool:
    return _steps([index])[index] == 0


def distance_terms(results: Sequence[Node]) -> list[Node]:
    """The largest parts of the results that vary with the distance alone, and that a float32 holds."""
    steps = _steps(results)
    terms, needed = [], set(results)
    for each in reversed(steps):
        if each not in needed:
            continue
        is_float = each.dtype.is_floating_point and each.dtype != FLOAT64
        if is_float and steps[each] == 0 and each.inputs >= {"q", "kv"}:
            terms.append(each)
        else:
            needed.update(each.operands)
    return terms[:_MOST_TERMS]


def _steps(results: Sequence[Node]) -> dict[Node, int | None]:
    """How far each node moves when both positions move by 1, or None if that varies. Operands come first."""
    steps: dict[Node, int | None] = {}
    for each in in_order(results):
        moves = [steps[operand] for operand in each.operands]
        may_wrap = each.operation == "cast" and each.bounds != each.operands[0].bounds
        if each.operation == "input":
            steps[each] = {"q": 1, "kv": 1, "score": None}.get(each.value, 0)
        elif not any(move != 0 for move in moves):
            steps[each] = 0
        elif None in moves or each.dtype.is_floating_point or may_wrap or each.operation not in _SIGNS:
            steps[each] = None
        else:
            steps[each] = sum(sign * (move or 0) for sign, move in zip(_SIGNS[each.operation], moves, strict=True))
    return steps
