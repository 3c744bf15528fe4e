"""A call's functions as they were traced, for people to read."""

import collections
from collections.abc import Sequence

from torch import Tensor

from unattn.arguments.scalars import UNBOUNDED
from unattn.mods.graph import BOOL, Node, in_order
from unattn.mods.mods import Function, Mods

_LONGEST_REPEATED = 16  # characters of a value that is written out at each use
_LONGEST_INLINE = 72
_MOST_LINES = 12  # of one function

_ATOM, _UNARY = 9, 8
# With Python's precedence.
_OPERATORS = {
    "multiply": ("*", 7), "divide": ("/", 7), "floor_divide": ("//", 7), "modulo": ("%", 7), "add": ("+", 6),
    "subtract": ("-", 6), "shift_left": ("<<", 5), "shift_right": (">>", 5), "and": ("&", 4), "xor": ("^", 3),
    "or": ("|", 2), "less": ("<", 1), "at_most": ("<=", 1), "equal": ("==", 1),
}  # fmt: skip
_IF_NOT_NEGATIVE = {"truncate_divide": "floor_divide", "fmod": "modulo"}


def list_mods(traced: Mods, kept: Mods | None, captures: Sequence[Tensor], has_blocks: bool) -> list[str]:
    """`traced` is what the tape holds, and `kept` what the Problem still has of it."""
    names = [f"tensor{number - has_blocks}" for number in range(len(captures))]
    names[:has_blocks] = ["block_mask"] * has_blocks
    lines = _list_function("score_mod", traced.score, names) if traced.score else []
    if kept and kept.mask:
        lines += _list_function("mask", kept.mask, names)
    if (kept is None or kept.omits_band) and traced.band != (UNBOUNDED, UNBOUNDED):
        left, right = (None if bound == UNBOUNDED else bound for bound in traced.band)
        band = "is_causal" if (left, right) == (None, 0) else f"window_size=({left}, {right})"
        lines.append(f"band: {'part' if kept and kept.mask else 'all'} of the mask runs as {band}")
    for number, (name, tensor) in enumerate(zip(names, captures, strict=True)):
        gradient = ", gets a gradient" if kept and number in kept.differentiated else ""
        lines.append(f"{name}: {_name_of(tensor.dtype)} {list(tensor.shape)}{gradient}")
    return lines


def _list_function(label: str, function: Function, names: Sequence[str]) -> list[str]:
    if function.graph is None:
        return [f"{label}: runs only on math, because our kernels cannot compile {function.unsupported}"]
    *steps, result = _list_graph(function.graph, names)
    if len(steps) > _MOST_LINES:
        steps[_MOST_LINES - 1 :] = [f"... and {len(steps) - _MOST_LINES + 1} more"]
    return [f"{label}: {result}{', where' if steps else ''}", *(f"    {step}" for step in steps)]


def _list_graph(graph: Node, names: Sequence[str]) -> list[str]:
    """An assignment for each value that is long or used again, and then the result."""
    result, ordered = _as_written(graph), in_order([graph])
    uses = collections.Counter([result])
    for each in reversed(ordered):
        uses.update(map(_as_written, each.operands if uses[each] else ()))
    texts: dict[Node, tuple[str, int]] = {}
    lines: list[str] = []
    for each in filter(uses.__getitem__, ordered):
        text, _ = texts[each] = _spell(each, [texts[_as_written(x)] for x in each.operands], names)
        if (
            each is not result
            and each.operands
            and len(text) > (_LONGEST_REPEATED if uses[each] > 1 else _LONGEST_INLINE)
        ):
            texts[each] = f"x{len(lines)}", _ATOM
            lines.append(f"x{len(lines)} = {text}")
    return [*lines, texts[result][0]]


def _as_written(value: Node) -> Node:
    """Without the casts between integers, and what keeps an index within range."""
    if value.operation == "cast" and all(_is_integer(x) for x in (value, *value.operands)):
        return _as_written(value.operands[0]) if value.bounds == value.operands[0].bounds else value
    if value.operation != "minimum" or _as_written(value.operands[1]).operation != "last":
        return value
    index = _as_written(value.operands[0])
    wrapped = _as_written(index.operands[0]) if index.operation == "maximum" else index
    if wrapped.operation == "where" and any(x.operation == "last" for x in _summands(wrapped.operands[1])):
        return _as_written(wrapped.operands[2])
    return index


def _summands(value: Node) -> list[Node]:
    value = _as_written(value)
    return [x for operand in value.operands for x in _summands(operand)] if value.operation == "add" else [value]


def _spell(value: Node, operands: list[tuple[str, int]], names: Sequence[str]) -> tuple[str, int]:
    """With its precedence."""

    def operand(place: int, least: int) -> str:
        text, precedence = operands[place]
        return text if precedence >= least else f"({text})"

    operation, listed = value.operation, ", ".join(text for text, _ in operands)
    if _is_integer(value) and all(x.bounds[0] >= 0 for x in value.operands):
        operation = _IF_NOT_NEGATIVE.get(operation, operation)
    if operation == "input":
        return value.value, _ATOM
    if operation == "constant":
        return f"{value.value:.7g}" if value.dtype.is_floating_point else str(value.value), _ATOM
    if operation == "load":
        return f"{names[value.value]}[{listed}]" if operands else names[value.value], _ATOM
    if operation == "negate" or (operation == "xor" and value.dtype == BOOL and value.operands[1].is_constant(True)):
        return f"{'-' if operation == 'negate' else '~'}{operand(0, _UNARY)}", _UNARY
    if operation in _OPERATORS:
        sign, precedence = _OPERATORS[operation]
        # Few readers know how &, ^ and | rank, so one within another gets brackets.
        least = [precedence if x.operation == operation else 5 for x in value.operands] if precedence < 5 else None
        left, right = least or (precedence, precedence + 1)
        return f"{operand(0, max(left, 2))} {sign} {operand(1, max(right, 2))}", precedence
    return f"{_name_of(value.dtype) if operation == 'cast' else operation}({listed})", _ATOM


def _is_integer(value: Node) -> bool:
    return value.dtype != BOOL and not value.dtype.is_floating_point


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
