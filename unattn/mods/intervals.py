"""Bounds on a mask over a rectangle of pairs, which decide most tiles without a look at each pair.

A term is a largest subexpression that depends on only one of the two positions. A kernel finds each term's exact range
over the rectangle's queries or keys, and interval arithmetic carries those ranges to the result. Every bound is a
float64, which holds a bool as 0 or 1. NaN means that nothing is known.
"""

import functools
import math
import operator
from typing import NamedTuple

from unattn.mods.graph import BOOL, FLOAT64, Node, apply, cast, constant, in_order, node, where

Interval = tuple[Node, Node]

_LARGEST_EXACT = 2.0**52  # beyond it an integer may have wrapped around, or be rounded in a float64
_UNKNOWN = constant(math.nan, FLOAT64)


class MaskBounds(NamedTuple):
    terms: dict[str, list[Node]]  # for "q" and "kv". The rest takes inputs named by `input_name`
    is_full: Node  # every pair is certainly visible
    is_hidden: Node  # no pair is


def input_name(side: str, term: int, end: str) -> str:
    """Of the "low" or "high" end of a term's range. It must be NaN if the term is NaN anywhere."""
    return f"{side}_{end}_{term}"


def bound_mask(mask: Node) -> MaskBounds:
    terms: dict[str, list[Node]] = {"q": [], "kv": []}
    intervals: dict[Node, Interval] = {}

    def interval_of(each: Node) -> Interval:
        if each not in intervals:
            low = high = cast(each, FLOAT64)
            for side in each.inputs & terms.keys():
                low, high = (
                    node("input", FLOAT64, value=input_name(side, len(terms[side]), x)) for x in ("low", "high")
                )
                terms[side].append(cast(each, FLOAT64))
            intervals[each] = _checked(each, low, high)
        return intervals[each]

    for each in in_order([mask]):
        if each.inputs >= terms.keys():
            intervals[each] = _checked(each, *_propagate(each, *map(interval_of, each.operands)))
    low, high = interval_of(mask)
    return MaskBounds(terms, low > 0, high < 1)


def _checked(result: Node, low: Node, high: Node) -> Interval:
    if result.dtype == BOOL:
        return cast(low > 0, FLOAT64), cast(~(high < 1), FLOAT64)
    if result.dtype.is_floating_point:  # rounding keeps the order
        low, high = (cast(cast(x, result.dtype), FLOAT64) for x in (low, high))
        least, most = -_LARGEST_EXACT, _LARGEST_EXACT
    else:
        least, most = max(result.bounds[0], -_LARGEST_EXACT), min(result.bounds[1], _LARGEST_EXACT)
    is_exact = (low >= float(least)) & (high <= float(most))
    return where(is_exact, low, _UNKNOWN), where(is_exact, high, _UNKNOWN)


def _propagate(result: Node, a: Interval, *rest: Interval) -> Interval:
    b = rest[0] if rest else a
    match result.operation, result.dtype == BOOL:
        case "add", _:
            return a[0] + b[0], a[1] + b[1]
        case "subtract", _:
            return a[0] - b[1], a[1] - b[0]
        case "multiply", _:
            return _hull(*(x * y for x in a for y in b))
        case "negate", _:
            return -a[1], -a[0]
        case "abs", _:
            return _hull(a[0], -a[1], constant(0, FLOAT64))[1], _hull(-a[0], a[1])[1]
        case ("minimum", _) | ("and", True):
            return apply("minimum", a[0], b[0]), apply("minimum", a[1], b[1])
        case ("maximum", _) | ("or", True):
            return apply("maximum", a[0], b[0]), apply("maximum", a[1], b[1])
        case "xor", True:
            return _truth((a[1] < b[0]) | (b[1] < a[0]), (a[1] <= b[0]) & (b[1] <= a[0]))
        case "equal", _:
            return _truth((a[1] <= b[0]) & (b[1] <= a[0]), (a[1] < b[0]) | (b[1] < a[0]))
        case "less", _:
            return _truth(a[1] < b[0], b[1] <= a[0])
        case "at_most", _:
            return _truth(a[1] <= b[0], b[1] < a[0])
        case "where", _:
            either = _hull(*b, *rest[1])
            low, high = (where(a[0] > 0, x, where(a[1] < 1, y, z)) for x, y, z in zip(b, rest[1], either, strict=True))
            return low, high
        case "divide" | "floor_divide" | "truncate_divide", _:
            rounding = {"divide": "detach", "floor_divide": "floor", "truncate_divide": "truncate"}[result.operation]
            low, high = _hull(*(apply(rounding, x / y) for x in a for y in b))
            return where((b[0] > 0) | (b[1] < 0), low, _UNKNOWN), high
        case "floor" | "truncate" | "round" | "detach", _:
            return apply(result.operation, a[0]), apply(result.operation, a[1])
        case "cast", _:
            return a if result.dtype.is_floating_point else (apply("truncate", a[0]), apply("truncate", a[1]))
    # Any other operation is known only where each of its operands is one number.
    points = [where(low.equals(high), low, 0.0) for low, high in (a, *rest)]
    operands = [_as_operand(point, like) for point, like in zip(points, result.operands, strict=True)]
    if result.operation in ("modulo", "fmod") and not result.dtype.is_floating_point:
        operands[1] = where(operands[1].equals(0), 1, operands[1])
    value = cast(node(result.operation, result.dtype, *operands, value=result.value), FLOAT64)
    value = where(functools.reduce(operator.and_, (low.equals(high) for low, high in (a, *rest))), value, _UNKNOWN)
    return value, value


def _as_operand(point: Node, like: Node) -> Node:
    return cast(point, like.dtype) if like.inputs & {"q", "kv"} else like


def _hull(*values: Node) -> Interval:
    low, high = (functools.reduce(functools.partial(apply, name), values) for name in ("minimum", "maximum"))
    return low, high


def _truth(is_true: Node, is_false: Node) -> Interval:
    return cast(is_true, FLOAT64), cast(~is_false, FLOAT64)
