"""Finds the causal mask or the window within a mask, so that kernels can take that part as they do `window_size`."""

import functools
import operator
from collections.abc import Iterable

from unattn.arguments.scalars import UNBOUNDED
from unattn.mods.graph import BOOL, Node, constant, in_order

_Linear = tuple[int, int, int]  # the factors of q and kv, and a constant


def split_band(mask: Node) -> tuple[int, int, Node | None]:
    """`left` and `right`, aligned top-left, and whatever else the mask hides."""
    lefts: list[int] = []
    rights: list[int] = []
    rest = []
    for condition in conjuncts(mask):
        limits = [_linear(difference) for difference in _differences(condition)]
        is_band = bool(limits)
        for limit in limits:  # each is at most 0
            if limit is None or limit[:2] not in ((1, -1), (-1, 1)):
                is_band = False
                continue
            (lefts if limit[0] == 1 else rights).append(max(-limit[2], 0))
            is_band &= limit[2] <= 0  # a band always holds the diagonal
        if not is_band and not condition.is_constant(True):
            rest.append(condition)
    remaining = all_of(rest) if rest else None
    return min(lefts, default=UNBOUNDED), min(rights, default=UNBOUNDED), remaining


def conjuncts(mask: Node) -> list[Node]:
    """The conditions that must all hold."""
    found, pending = [], [mask]
    while pending:
        each = pending.pop()
        if each.operation == "and":
            pending += reversed(each.operands)
        else:
            found.append(each)
    return found


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, conditions, constant(True, BOOL))


def _differences(condition: Node) -> list[Node]:
    """Integers that are all at most 0 just where the condition holds; or none."""
    is_negated = condition.operation == "xor" and condition.operands[1].is_constant(True)
    comparison = condition.operands[0] if is_negated else condition
    if comparison.operation not in ("less", "at_most") or comparison.operands[0].dtype.is_floating_point:
        return []
    small, large = comparison.operands[::-1] if is_negated else comparison.operands
    is_strict = (comparison.operation == "less") != is_negated
    sides = [small.operands[0], -small.operands[0]] if small.operation == "abs" else [small]
    return [side - large + int(is_strict) for side in sides if side.dtype != BOOL]


def _linear(value: Node) -> _Linear | None:
    forms: dict[Node, _Linear] = {}
    for each in in_order([value]):
        signs = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,), "cast": (1,)}.get(each.operation)
        if each.dtype.is_floating_point or max(map(abs, each.bounds)) >= 2**62:
            return None
        if each.operation == "constant":
            forms[each] = (0, 0, int(each.value))
        elif each.operation == "input" and each.value in ("q", "kv"):
            forms[each] = (int(each.value == "q"), int(each.value == "kv"), 0)
        elif signs and (each.operation != "cast" or each.bounds == each.operands[0].bounds):
            q, kv, number = (
                sum(sign * forms[x][i] for sign, x in zip(signs, each.operands, strict=True)) for i in range(3)
            )
            forms[each] = q, kv, number
        else:
            return None
    return forms[value]
