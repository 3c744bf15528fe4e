"""Turns a tape into a graph, or finds the first step that is not a scalar operation of our kernels.

torch itself says what dtype each step has, by running it on examples.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.mods import replay
from unattn.mods.composites import COMPOSITES, PREDICATES
from unattn.mods.emit import CUDA_TYPES
from unattn.mods.graph import BOOL, INT64, Node, arithmetic_dtype, cast, constant, load, node, position, where

MOST_AXES = 6  # of a captured tensor

_CPU = torch.device("cpu")
_ALIASES = {
    "truediv": "div", "true_divide": "div", "divide": "div", "floordiv": "floor_divide", "mod": "remainder",
    "subtract": "sub", "multiply": "mul", "negative": "neg", "absolute": "abs", "clip": "clamp", "fix": "trunc",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "expit": "sigmoid",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not",
    "log_sigmoid": "logsigmoid", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_REFLECTED = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_CONVERSIONS = (
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "short",
    "bool",
    "clone",
    "contiguous",
)
_FILLS = {
    "zeros_like": 0,
    "ones_like": 1,
    "new_zeros": 0,
    "new_ones": 1,
    "full_like": None,
    "new_full": None,
    "new_tensor": None,
}


class Unsupported(Exception):
    """Its text names what our kernels cannot compute."""


class _Scalar(NamedTuple):
    node: Node
    dtype: torch.dtype  # in torch, which may be wider than the node's


class _View(NamedTuple):
    """A captured tensor, some of whose axes may have been indexed."""

    capture: int
    dtype: torch.dtype
    indices: tuple[Node | None, ...]


def lower(steps: Sequence[replay.Step], result: Any, score_dtype: torch.dtype) -> tuple[Node, torch.dtype]:
    """The node of an encoded value, and its dtype in torch."""
    values: dict[int, Any] = {}
    for number in replay.needed_steps(steps, result):
        name, (args, kwargs) = steps[number][0], replay.arguments_of(steps[number], values, _CPU)
        if name == "score":
            values[number] = _Scalar(node("input", score_dtype, value="score"), score_dtype)
        elif name in ("b", "h", "q", "kv"):
            values[number] = _Scalar(position(name), INT64)
        elif name == "capture":
            values[number] = _capture(*args)
        elif name == "Tensor.__getitem__":
            values[number] = _index(*args)
        else:
            values[number] = _call(name, replay.function_of(steps[number]), args, kwargs)
    value = replay.decode(result, values, _CPU)
    if isinstance(value, _View):
        raise Unsupported("a result that is not a scalar")
    return (
        value
        if isinstance(value, _Scalar)
        else (constant(value, dtype := torch.tensor(value, device=_CPU).dtype), dtype)
    )


def _capture(number: int, dtype: torch.dtype, axes: int) -> _Scalar | _View:
    if dtype not in CUDA_TYPES or axes > MOST_AXES:
        raise Unsupported(f"a captured tensor of {dtype} with {axes} axes")
    return _index(_View(number, dtype, (None,) * axes), ())


def _index(view: Any, index: Any) -> _Scalar | _View:
    items = list(index) if type(index) is tuple else [index]
    if not isinstance(view, _View):
        raise Unsupported("indexing of what is not a captured tensor")
    indices, free = list(view.indices), [axis for axis, each in enumerate(view.indices) if each is None]
    if ... in items:
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * (len(free) - len(items) + 1)
    if len(items) > len(free):
        raise IndexError(f"it gives {len(items)} indices to a tensor with {len(free)} axes")
    for axis, item in zip(free, items, strict=False):
        if isinstance(item, _Scalar) and item.dtype.is_floating_point:
            raise IndexError(f"an index must be an integer, got {item.dtype}")
        if type(item) is int or (isinstance(item, _Scalar) and item.dtype not in (BOOL, torch.uint8)):
            indices[axis] = item.node if isinstance(item, _Scalar) else constant(item, INT64)
        elif item != slice(None):
            raise Unsupported("an index that is not an integer scalar")
    if None in indices:
        return view._replace(indices=tuple(indices))
    return _Scalar(load(view.capture, view.dtype, filter(None, indices)), view.dtype)


def _call(path: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> _Scalar:
    name, given = path.rpartition(".")[2].strip("_"), [*args, *kwargs.values()]
    is_reflected = path.endswith("__") and name[0] == "r" and name[1:] in _REFLECTED
    name = _ALIASES.get(name[is_reflected:], name[is_reflected:])
    is_known = name in (*COMPOSITES, *PREDICATES, *_CONVERSIONS, *_FILLS, "where", "masked_fill")
    if not is_known or path.startswith("ops."):
        raise Unsupported(f"torch.{path}")
    if any(isinstance(x, _View) or type(x) is list for x in given if x != []):
        raise Unsupported(f"torch.{path} on more than a scalar")
    example = function(*map(_example, args), **{keyword: _example(x) for keyword, x in kwargs.items()})
    if not isinstance(example, Tensor) or example.ndim or example.dtype not in CUDA_TYPES:
        raise Unsupported(f"torch.{path} with these arguments")
    args = args[::-1] if is_reflected else args
    args = [kwargs.pop("input"), *args] if "input" in kwargs and name != "where" else args
    if path == "Tensor.where":
        args = [kwargs.pop("condition") if len(args) == 1 else args[1], args[0], *args[2:]]
    try:
        result = _compute(name, example.dtype, args, kwargs)
    except TypeError as error:  # a keyword that the composite lacks
        raise Unsupported(f"torch.{path} with these arguments") from error
    # Only int64 may be held in a narrower type.
    is_exact = example.dtype == INT64 and result.dtype in (torch.int32, INT64)
    return _Scalar(result if is_exact else cast(result, example.dtype), example.dtype)


def _compute(name: str, dtype: torch.dtype, args: list[Any], kwargs: dict[str, Any]) -> Node:
    if name in _CONVERSIONS:
        return args[0].node
    if name in _FILLS:
        fill = kwargs.get("fill_value", kwargs.get("data", args[-1])) if _FILLS[name] is None else _FILLS[name]
        return _as(fill, dtype)
    if name == "where":
        condition, chosen, other = [*args, *(kwargs[x] for x in ("condition", "input", "other")[len(args) :])]
        return where(condition.node, _as(chosen, dtype), _as(other, dtype))
    if name == "masked_fill":
        other, condition, chosen = [*args, *(kwargs[x] for x in ("input", "mask", "value")[len(args) :])]
        return where(condition.node, _as(chosen, dtype), _as(other, dtype))
    if name in PREDICATES:  # operands are rounded to their common type before they are compared
        operands = [*args, *kwargs.values()]
        common = (
            BOOL if name.startswith("logical") else torch.result_type(_example(operands[0]), _example(operands[-1]))
        )
        return PREDICATES[name](*(_as(x, common, rounds=True) for x in operands))
    convert = functools.partial(_as, dtype=dtype)
    return COMPOSITES[name](*map(convert, args), **{keyword: convert(x) for keyword, x in kwargs.items()})


def _as(value: Any, dtype: torch.dtype, rounds: bool = False) -> Any:
    """A scalar or a number, as a node in which arithmetic of `dtype` is done. Anything else stays as it is."""
    is_integer = dtype != BOOL and not dtype.is_floating_point
    if isinstance(value, _Scalar):
        value = value.node
        if is_integer and value.dtype != BOOL and not value.dtype.is_floating_point:
            return cast(value, arithmetic_dtype(value.dtype))
    elif not isinstance(value, (int, float)):
        return value
    elif is_integer and math.isfinite(value):
        return constant(value, INT64)
    return cast(cast(value, dtype) if rounds else value, arithmetic_dtype(dtype))


def _example(value: Any) -> Any:
    return torch.ones((), dtype=value.dtype, device=_CPU) if isinstance(value, _Scalar) else value
