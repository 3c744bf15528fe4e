"""A call's mask function and band, as FlashAttention-4's `mask_mod`.

It is a plain function, which the CuTe DSL runs once on its symbolic numbers when it compiles a kernel.
"""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.mods.emit import emit_cuda
from unattn.mods.graph import BOOL, INT32, INT64, LARGEST_POSITION, Node, in_order, node, position
from unattn.problem import UNBOUNDED, Problem

_INDICES = ("b", "h", "q", "kv")
_BAND = ("first", "last")  # the least and greatest kv - q that is visible. They are arguments, so no length compiles
_ORDERING = ("less", "at_most", "minimum", "maximum")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negate": operator.neg,
    "less": operator.lt, "at_most": operator.le, "equal": operator.eq, "and": operator.and_, "or": operator.or_,
    "xor": operator.xor, "shift_left": operator.lshift, "shift_right": operator.rshift,
    "floor_divide": operator.floordiv, "modulo": lambda a, b: a - a // b * b, "detach": lambda x: x,
}  # fmt: skip


def can_translate(mask: Node) -> bool:
    return not any(each.dtype.is_floating_point for each in in_order([mask]))


def mask_arguments(problem: Problem, mask: Node, captures: Sequence[Tensor]) -> dict[str, Any]:
    """The keywords of both passes. Its own `causal` and window cannot come with a `mask_mod`."""
    import cutlass

    shift, far = (problem.kv.tokens - problem.q.tokens) * problem.bottom_right, LARGEST_POSITION
    first = -far if problem.left == UNBOUNDED else max(shift - problem.left, -far)
    last = far if problem.right == UNBOUNDED else min(shift + problem.right, far)
    function, read = _translate(mask, (problem.left, problem.right) != (UNBOUNDED, UNBOUNDED))
    scalars = [cutlass.Int32(first), cutlass.Int32(last)]
    for tensor in (captures[number] for number in read):
        scalars += [cutlass.Int32(min(size, 2**31 - 1) - 1) for size in tensor.shape]
        scalars += map(cutlass.Int64, tensor.stride())
    # Only their addresses go as tensors, since it would compile for each pattern of strides, and refuses some.
    starts = [captures[number].as_strided((1,), (1,)) for number in read]
    tensors = [x.view(torch.uint8) if x.dtype == BOOL else x for x in starts]
    return {"mask_mod": function, "aux_tensors": tensors or None, "aux_scalars": tuple(scalars)}


@functools.lru_cache(maxsize=256)
def _translate(mask: Node, has_band: bool) -> tuple[Callable[..., Any], list[int]]:
    """With the captures that it reads."""
    import cutlass
    from flash_attn.cute.utils import scalar_to_ssa

    if has_band:
        distance = position("kv") - position("q")
        first, last = (node("input", INT32, value=name) for name in _BAND)
        mask = mask & (distance >= first) & (distance <= last)
    nodes = in_order([mask])
    axes = {each.value: len(each.operands) for each in nodes if each.operation == "load"}

    def is_visible(b: Any, h: Any, q: Any, kv: Any, _: Any, tensors: Any, scalars: Any) -> Any:
        rest = iter(scalars[len(_BAND) :])
        inputs = dict(zip((*_INDICES, *_BAND), (b[0], h[0], q[0], kv[0], *scalars), strict=False))
        captures = {
            number: (tensor, [next(rest) for _ in range(count)], [next(rest) for _ in range(count)])
            for (number, count), tensor in zip(axes.items(), tensors or (), strict=True)
        }
        return scalar_to_ssa(_evaluate(nodes, inputs, captures), cutlass.Boolean)

    # The key of its compiled kernels, on disk too.
    is_visible.__cute_hash__ = hashlib.sha256(f"unattn 1 {emit_cuda([mask])}".encode()).hexdigest()  # type: ignore[attr-defined]
    return is_visible, list(axes)


def _evaluate(nodes: list[Node], inputs: dict[str, Any], captures: dict[int, Any]) -> Any:
    """The value of the last node. A capture is a tensor at its address, its last indices and its strides."""
    import cutlass
    from cutlass import cute

    types = {
        BOOL: cutlass.Boolean, torch.uint8: cutlass.Uint8, torch.int8: cutlass.Int8, torch.int16: cutlass.Int16,
        INT32: cutlass.Int32, INT64: cutlass.Int64,
    }  # fmt: skip
    values: dict[Node, Any] = {}
    for each in nodes:
        operands, convert = [values[operand] for operand in each.operands], types[each.dtype]
        match each.operation:
            case "input":
                value = inputs[each.value]
            case "constant":
                value = each.value
            case "last":
                value = captures[each.value[0]][1][each.value[1]]
            case "load":
                tensor, _, strides = captures[each.value]
                offset = sum(cutlass.Int64(index) * stride for index, stride in zip(operands, strides, strict=True))
                value = cute.make_tensor(tensor.iterator + offset, cute.make_layout(1))[0]
            case "cast":
                (value,) = operands
            case name:
                if name in _ORDERING and each.operands[0].dtype == BOOL:  # its True is a signed bit, so below False
                    operands = list(map(cutlass.Int32, operands))
                value = _apply(name, operands, lambda *given, convert=convert: convert(cutlass.select_(*given)))
        values[each] = convert(value)
    return values[nodes[-1]]


def _apply(operation: str, operands: list[Any], select: Callable[..., Any]) -> Any:
    match operation, operands:
        case "where", (condition, a, b):
            return select(condition, a, b)
        case "minimum", (a, b):
            return select(a < b, a, b)
        case "maximum", (a, b):
            return select(a < b, b, a)
        case "abs", (a,):
            return select(a < 0, -a, a)
        case "truncate_divide", (a, b):
            return select((a < 0) ^ (b < 0), -(-a // b), a // b)
        case "fmod", (a, b):
            return a - _apply("truncate_divide", operands, select) * b
    return _OPERATORS[operation](*operands)
