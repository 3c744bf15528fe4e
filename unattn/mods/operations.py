"""The one table of scalar operations: how torch, CUDA and Triton compute each, and its derivative.

The functions that the printed code calls are in csrc/common/mod_operations.cuh and kernels/triton/mod_operations.py.
No operand is a zero integer divisor, or a shift beyond its width.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.mods.graph import Node, Operand, apply, cast, where


class Operation(NamedTuple):
    torch: Callable[..., Tensor]
    cuda: str
    triton: str
    # From the result and the operands, to the derivative by each operand; None is zero.
    derivative: Callable[..., Sequence[Operand | None]] | None = None
    # For float32 that depends on the score, which is inexact anyway. The rest may decide an index, so it is precise.
    fast_cuda: str = ""
    fast_triton: str = ""


def _share_of_minimum(a: Node, b: Node) -> Node:
    return cast(a < b, a.dtype) + cast(a.equals(b), a.dtype) * 0.5


def sign(x: Node) -> Node:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _power_derivative(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return where(b.equals(0), 0.0, b * apply("power", a, b - 1)), where(a.equals(0), 0.0, y * apply("log", a))


_truncate_divide = functools.partial(torch.div, rounding_mode="trunc")

# fmt: off
OPERATIONS = {
    "add": Operation(torch.add, "add({}, {})", "{} + {}", lambda y, a, b: (1, 1)),
    "subtract": Operation(torch.sub, "subtract({}, {})", "{} - {}", lambda y, a, b: (1, -1)),
    "multiply": Operation(torch.mul, "multiply({}, {})", "{} * {}", lambda y, a, b: (b, a), "{} * {}"),
    "divide": Operation(torch.div, "{} / {}", "divide({}, {})", lambda y, a, b: (1 / b, -y / b), "__fdividef({}, {})",
        "{} / {}"),
    "negate": Operation(torch.neg, "-{}", "{} * -1", lambda y, x: (-1,)),  # Triton's -x is 0 - x
    "abs": Operation(torch.abs, "abs({})", "tl.abs({})", lambda y, x: (sign(x),)),
    "minimum": Operation(torch.minimum, "minimum({}, {})", "minimum({}, {})",
        lambda y, a, b: (_share_of_minimum(a, b), _share_of_minimum(b, a))),
    "maximum": Operation(torch.maximum, "maximum({}, {})", "maximum({}, {})",
        lambda y, a, b: (_share_of_minimum(b, a), _share_of_minimum(a, b))),
    "fmod": Operation(torch.fmod, "c_remainder({}, {})", "c_remainder({}, {})",
        lambda y, a, b: (1, -apply("truncate", a / b))),
    "where": Operation(torch.where, "{} ? {} : {}", "tl.where({}, {}, {})"),  # derivatives.py has its gradient
    "detach": Operation(torch.detach, "{}", "{}"),

    "less": Operation(torch.lt, "{} < {}", "{} < {}"),
    "at_most": Operation(torch.le, "{} <= {}", "{} <= {}"),
    "equal": Operation(torch.eq, "{} == {}", "{} == {}"),

    # Of integers, and the first three of bools.
    "and": Operation(torch.bitwise_and, "{} & {}", "{} & {}"),
    "or": Operation(torch.bitwise_or, "{} | {}", "{} | {}"),
    "xor": Operation(torch.bitwise_xor, "{} ^ {}", "{} ^ {}"),
    "shift_left": Operation(torch.bitwise_left_shift, "shift_left({}, {})", "{} << {}"),
    "shift_right": Operation(torch.bitwise_right_shift, "{} >> {}", "{} >> {}"),
    "truncate_divide": Operation(_truncate_divide, "{} / {}", "truncate_divide({}, {})"),
    "floor_divide": Operation(torch.floor_divide, "floor_divide({}, {})", "floor_divide({}, {})"),
    "modulo": Operation(torch.remainder, "modulo({}, {})", "modulo({}, {})"),

    # Of floats.
    "floor": Operation(torch.floor, "floor({})", "tl.floor({})"),
    "truncate": Operation(torch.trunc, "trunc({})", "truncate({})"),
    "round": Operation(torch.round, "rint({})", "round_to_even({})"),
    "sqrt": Operation(torch.sqrt, "sqrt({})", "sqrt({})", lambda y, x: (0.5 / y,)),
    "exp": Operation(torch.exp, "exp({})", "exp({})", lambda y, x: (y,), "__expf({})", "tl.exp({})"),
    "exp2": Operation(torch.exp2, "exp2({})", "exp2({})", lambda y, x: (y * math.log(2),), "fast_exp2({})"),
    "expm1": Operation(torch.expm1, "expm1({})", "expm1({})", lambda y, x: (y + 1,)),
    "log": Operation(torch.log, "log({})", "log({})", lambda y, x: (1 / x,), "__logf({})"),
    "log2": Operation(torch.log2, "log2({})", "log2({})", lambda y, x: (1 / math.log(2) / x,), "__log2f({})"),
    "log10": Operation(torch.log10, "log10({})", "log10({})", lambda y, x: (1 / math.log(10) / x,), "__log10f({})"),
    "log1p": Operation(torch.log1p, "log1p({})", "log1p({})", lambda y, x: (1 / (x + 1),)),
    "power": Operation(torch.pow, "pow({}, {})", "power({}, {})", _power_derivative),
    "tanh": Operation(torch.tanh, "tanh({})", "tanh({})", lambda y, x: (1 - y * y,), "fast_tanh({})",
        "fast_tanh({}, HARDWARE_TANH)"),
    "sin": Operation(torch.sin, "sin({})", "sin({})", lambda y, x: (apply("cos", x),)),
    "cos": Operation(torch.cos, "cos({})", "cos({})", lambda y, x: (-apply("sin", x),)),
    "erf": Operation(torch.erf, "erf({})", "erf({})", lambda y, x: (apply("exp", -x * x) * (2 / math.sqrt(math.pi)),)),
}
# fmt: on
