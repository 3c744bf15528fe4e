"""torch's elementwise functions, written in the operations of a graph.

Each takes torch's arguments, with every tensor and number as a node of the type that the function computes in.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from unattn.mods.graph import BOOL, INT32, INT64, Node, Operand, apply, cast, constant, node, where
from unattn.mods.operations import sign

_LARGEST_UNROLLED_POWER = 16


def _is_float(x: Node) -> bool:
    return x.dtype.is_floating_point


def _arithmetic(operation: str, of_bools: str) -> Callable[..., Node]:
    def compute(a: Node, other: Node, alpha: Node | None = None) -> Node:
        return apply(of_bools if a.dtype == BOOL else operation, a, other if alpha is None else other * alpha)

    return compute


def _integer_division(floored: str, truncated: str, a: Node, b: Node) -> Node:
    """Where nothing is negative the two agree, and hardware truncates."""
    b = where(b.equals(0), 1, b) if b.bounds[0] <= 0 <= b.bounds[1] else b
    return apply(truncated if min(a.bounds[0], b.bounds[0]) >= 0 else floored, a, b)


def _remainder(a: Node, other: Node) -> Node:
    if not _is_float(a):
        return _integer_division("modulo", "fmod", a, other)
    rest = apply("fmod", a, other)
    return where(rest * sign(other) < 0, rest + other, rest)


def _fmod(a: Node, other: Node) -> Node:
    return apply("fmod", a, other) if _is_float(a) else _integer_division("fmod", "fmod", a, other)


def _floor_divide(a: Node, other: Node) -> Node:
    if not _is_float(a):
        return _integer_division("floor_divide", "truncate_divide", a, other)
    return apply("round", (a - _remainder(a, other)) / other)  # a / other could round up to a whole number


def _divide(a: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(a, other)
    if not _is_float(a):
        return _integer_division("truncate_divide", "truncate_divide", a, other)
    return apply("truncate", a / other) if rounding_mode else a / other


def _power(base: Node, exponent: Node) -> Node:
    if exponent.operation == "constant" and exponent.value in range(_LARGEST_UNROLLED_POWER + 1):
        return functools.reduce(operator.mul, [base] * int(exponent.value), constant(1, base.dtype))
    if _is_float(base):
        return apply("exp2", exponent) if base.is_constant(2) else apply("power", base, exponent)
    if base.is_constant(2):
        return _shift("shift_left", constant(1, INT32), exponent)
    raise TypeError("an integer power needs a small constant exponent, or a base of 2")


def _shift(operation: str, a: Node, other: Node) -> Node:
    """torch takes a count beyond the width as shifting everything out."""
    if 0 <= other.bounds[0] <= other.bounds[1] < 31:
        return apply(operation, a, other)
    is_within, wide = (other >= 0) & (other < 64), cast(a, INT64)
    shifted = node(operation, INT64, wide, cast(where(is_within, other, 63), INT64))
    return shifted if operation == "shift_right" else where(is_within, shifted, 0)


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """Unlike `maximum`, it gives a tie's whole gradient to `x`."""
    if min is not None:
        x = where(x < min, min, x) if _is_float(x) else apply("maximum", x, min)
    if max is not None:
        x = where(x > max, max, x) if _is_float(x) else apply("minimum", x, max)
    return x


def _extreme(operation: str, of_bools: str) -> Callable[..., Node]:
    return lambda a, other: apply(of_bools if a.dtype == BOOL else operation, a, other)


def _rounding(operation: str) -> Callable[[Node], Node]:
    return lambda x: apply(operation, x) if _is_float(x) else x


def _sigmoid(x: Node) -> Node:
    decay = apply("exp", where(x < 0, x, -x))  # which never overflows, so its derivative is never NaN
    return where(x < 0, decay, 1.0) / (decay + 1)


def _softplus(x: Node, beta: Operand = 1.0, threshold: Operand = 20.0) -> Node:
    scaled = x * beta
    return where(scaled > threshold, x, apply("log1p", apply("exp", where(scaled > threshold, 0.0, scaled))) / beta)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _elu(x: Node, alpha: Operand = 1.0, inplace: Any = None) -> Node:
    return where(x > 0, x, apply("expm1", where(x > 0, 0.0, x)) * alpha)


_UNARY = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "erf", "detach", "abs")

COMPOSITES: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply, name) for name in _UNARY},
    "add": _arithmetic("add", "or"),
    "sub": _arithmetic("subtract", "xor"),
    "rsub": lambda a, other: other - a,
    "mul": _arithmetic("multiply", "and"),
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "neg": operator.neg,
    "sign": sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    **dict.fromkeys(("minimum", "min"), _extreme("minimum", "and")),
    **dict.fromkeys(("maximum", "max"), _extreme("maximum", "or")),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "floor": _rounding("floor"),
    "ceil": lambda x: -_rounding("floor")(-x),
    "trunc": _rounding("truncate"),
    "round": _rounding("round"),
    "bitwise_and": lambda a, other: a & other,
    "bitwise_or": lambda a, other: a | other,
    "bitwise_xor": lambda a, other: apply("xor", a, other),
    "bitwise_not": operator.invert,
    "bitwise_left_shift": functools.partial(_shift, "shift_left"),
    "bitwise_right_shift": functools.partial(_shift, "shift_right"),
    "sigmoid": _sigmoid,
    "logsigmoid": lambda x: -_softplus(-x, threshold=40.0),
    "softplus": _softplus,
    "gelu": _gelu,
    "elu": _elu,
    "silu": lambda x, inplace=None: x * _sigmoid(x),
    "relu": lambda x, inplace=None: where(x <= 0, 0, x) if _is_float(x) else apply("maximum", x, 0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=None: where(x > 0, x, x * negative_slope),
}


def _comparison(compare: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: compare(*(cast(x, INT32) if x.dtype == BOOL else x for x in (a, b)))


PREDICATES: dict[str, Callable[..., Node]] = {
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": Node.equals,
    "ne": lambda a, b: ~a.equals(b),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": functools.partial(apply, "xor"),
    "logical_not": operator.invert,
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: apply("abs", x).equals(math.inf),
    "isfinite": lambda x: apply("abs", x) < math.inf,
}
