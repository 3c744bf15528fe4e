"""Typed graphs of scalar operations. Equal nodes are one object, so common subexpressions are shared."""

import math
import threading
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch

BOOL, INT32, INT64, FLOAT32, FLOAT64 = torch.bool, torch.int32, torch.int64, torch.float32, torch.float64
Bounds = tuple[int, int]

LARGEST_POSITION = 2**29 + 2**10  # kernels take no longer sequence, and look at most a tile past its end
_COMPARISONS = ("less", "at_most", "equal")
_nodes: weakref.WeakValueDictionary[tuple[Any, ...], "Node"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Node:
    """`operation` is a key of OPERATIONS, or one of these, whose `value` is:

    constant  the number
    input     its name in the printed code
    last      (capture, axis), for the last index along that axis
    load      the capture; its operands are indices within range
    cast      nothing

    Arithmetic is in bool, int32, int64, float32 or float64. Only a load or a cast has another dtype. An integer that
    torch would hold in int64 has int32 where its bounds allow.
    """

    __slots__ = ("__weakref__", "bounds", "dtype", "inputs", "operands", "operation", "value")
    operation: str
    dtype: torch.dtype
    operands: tuple["Node", ...]
    value: Any
    inputs: frozenset[str]  # that it depends on
    bounds: Bounds  # of an integer or a bool

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return apply("negate", self)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("less", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return apply("at_most", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("at_most", other, self)

    def __and__(self, other: "Operand") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return apply("or", self, other)

    def __invert__(self) -> "Node":
        return apply("xor", self, True if self.dtype == BOOL else -1)

    def equals(self, other: "Operand") -> "Node":
        return apply("equal", self, other)

    def is_constant(self, value: float) -> bool:
        return self.operation == "constant" and self.value == value


Operand = Node | bool | int | float


def node(operation: str, dtype: torch.dtype, *operands: Node, value: Any = None, bounds: Bounds | None = None) -> Node:
    key = (operation, dtype, operands, repr(value))
    with _lock:
        if (found := _nodes.get(key)) is None:
            found = _nodes[key] = Node()
            found.operation, found.dtype, found.operands, found.value = operation, dtype, operands, value
            found.inputs = frozenset([value] if operation == "input" else ()).union(*(x.inputs for x in operands))
            found.bounds = bounds or _range_of(dtype)
    return found


def position(name: str) -> Node:
    return node("input", INT32, value=name, bounds=(0, LARGEST_POSITION))


def constant(value: float, dtype: torch.dtype) -> Node:
    if dtype.is_floating_point:
        return node("constant", dtype, value=float(torch.tensor(value, dtype=dtype, device="cpu")))
    if dtype == BOOL:
        return node("constant", BOOL, value=bool(value), bounds=(int(bool(value)),) * 2)
    return node("constant", dtype, value=int(value), bounds=(int(value), int(value)))


def load(capture: int, dtype: torch.dtype, indices: Iterable[Node]) -> Node:
    """A negative index wraps. One that is still out of range is clamped, since hidden pairs are evaluated too."""
    within = []
    for axis, index in enumerate(indices):
        last = node("last", INT32, value=(capture, axis), bounds=(0, 2**31 - 2))
        if index.bounds[0] < 0:
            index = apply("maximum", where(index < 0, index + last + 1, index), 0)
        within.append(cast(apply("minimum", index, last), INT32))
    return node("load", dtype, *within, value=capture)


def cast(operand: Operand, dtype: torch.dtype) -> Node:
    if not isinstance(operand, Node):
        return constant(operand, dtype)
    if operand.dtype == dtype:
        return operand
    keeps_value = not operand.dtype.is_floating_point and not dtype.is_floating_point and _fit(operand.bounds, dtype)
    if operand.operation == "constant" and (keeps_value or dtype.is_floating_point or dtype == BOOL):
        return constant(operand.value, dtype)
    if dtype == BOOL:
        return ~cast(operand, arithmetic_dtype(operand.dtype)).equals(0)
    return node("cast", dtype, operand, bounds=operand.bounds if keeps_value else None)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return FLOAT64 if dtype == FLOAT64 else FLOAT32
    return dtype if dtype in (BOOL, INT64) else INT32


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return apply("where", condition, chosen, other)


def apply(operation: str, *given: Operand) -> Node:
    """Floats must share a dtype. Integers are exact, up to int64's wrapping around."""
    condition, values = (given[:1], given[1:]) if operation == "where" else ((), given)
    dtypes = [x.dtype if isinstance(x, Node) else {bool: BOOL, int: INT64, float: FLOAT32}[type(x)] for x in values]
    dtype, bounds = max(dtypes, key=lambda x: (x.is_floating_point, x != BOOL, x.itemsize)), None
    if dtype != BOOL and not dtype.is_floating_point:
        ranges = [x.bounds if isinstance(x, Node) else (int(x), int(x)) for x in values]
        bounds = _bounds_of(operation, *ranges)
        bounds = bounds if bounds and _fit(bounds, INT64) else _range_of(INT64)
        dtype = INT32 if all(_fit(each, INT32) for each in (bounds, *ranges)) else INT64
    operands = (*(cast(x, BOOL) for x in condition), *(cast(x, arithmetic_dtype(dtype)) for x in values))
    if operation in _COMPARISONS:
        return node(operation, BOOL, *operands)
    return _simplified(operation, *operands) or node(operation, operands[-1].dtype, *operands, bounds=bounds)


def in_order(results: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Every node that the results need beyond the `known` ones, each after its operands."""
    ordered: dict[Node, None] = {}
    pending = [each for each in results if each not in known][::-1]
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in ordered and operand not in known]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _simplified(operation: str, first: Node, *rest: Node) -> Node | None:
    if operation == "where" and first.operation == "constant":
        return rest[0] if first.value else rest[1]
    neutral = {"add": 0, "multiply": 1, "or": 0, "and": 1 if first.dtype == BOOL else -1}.get(operation, math.nan)
    return rest[0] if first.is_constant(neutral) else first if rest and rest[0].is_constant(neutral) else None


def _bounds_of(operation: str, a: Bounds, b: Bounds = (0, 0)) -> Bounds | None:
    size = max(-a[0], a[1])
    match operation:
        case "less" | "at_most" | "equal":
            return 0, 1
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "subtract":
            return a[0] - b[1], a[1] - b[0]
        case "multiply":
            return min(corners := [x * y for x in a for y in b]), max(corners)
        case "negate":
            return -a[1], -a[0]
        case "abs":
            return 0, size
        case "minimum":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum":
            return max(a[0], b[0]), max(a[1], b[1])
        case "where":
            return min(a[0], b[0]), max(a[1], b[1])
        case "floor_divide" | "truncate_divide" | "shift_right":
            return (0 if min(a[0], b[0]) >= 0 else -size), size
        case "modulo" | "fmod":
            is_positive = b[0] >= 0 if operation == "modulo" else a[0] >= 0
            return 0 if is_positive else -max(-b[0], b[1]), max(-b[0], b[1])
        case "shift_left":
            return (min(a[0], 0) << b[1], max(a[1], 0) << b[1]) if 0 <= b[0] <= b[1] < 64 else None
        case "and" if max(a[0], b[0]) >= 0:
            return 0, min(each[1] for each in (a, b) if each[0] >= 0)
        case "and" | "or" | "xor":
            limit = 1 << max(x.bit_length() for x in (*a, *b) if x != -(2**31) and x != -(2**63))
            return (0 if min(a[0], b[0]) >= 0 else min(-limit, a[0], b[0])), max(limit - 1, -1 - min(a[0], b[0]))
    return None


def _range_of(dtype: torch.dtype) -> Bounds:
    return (0, 1) if dtype == BOOL or dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _fit(bounds: Bounds, dtype: torch.dtype) -> bool:
    low, high = _range_of(dtype)
    return low <= bounds[0] and bounds[1] <= high
