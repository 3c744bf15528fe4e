"""A call as the arguments of an op. Saved programs hold them by position, so the list only ever grows at its end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import ARGUMENTS, Options
from unattn.mods.trace import Functions, trace
from unattn.ops.normalise import as_descale
from unattn.problem import Inputs

_FIRST_RELEASE = (
    *Inputs._fields[: Inputs._fields.index("seed") + 1],
    *Options._fields[: Options._fields.index("neighborhood") + 1],
)
_DECLARED = [name for each in ARGUMENTS for name in (each.option or each.name, *(field.name for field in each.fields))]
_DECLARED.insert(_DECLARED.index("captures") + 1, "capture_grads")  # which no argument sets
_ADDED = tuple(
    name
    for name in dict.fromkeys(_DECLARED)
    if name in (*Inputs._fields, *Options._fields) and name not in _FIRST_RELEASE
)
NAMES = (*_FIRST_RELEASE, *_ADDED)

_ANNOTATIONS = Inputs.__annotations__ | Options.__annotations__
_DEFAULTS = Inputs._field_defaults | Options._field_defaults
_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Any: "Tensor[]?",  # the captures
    float: "float",
    float | None: "float?",
    int: "SymInt",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
    bool: "bool",
    str: "str",
}
_EMPTY: dict[str, list[Any]] = {"block_shape": []}
CALL_SCHEMA = ", ".join(
    f"{_TYPES[_ANNOTATIONS[name]]} {name}" + (f"={(_DEFAULTS | _EMPTY)[name]!r}" if name in _ADDED else "")
    for name in NAMES
)


def to_arguments(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """Lengths in a list, and a descale that is a number, become tensors."""
    values: dict[str, Any] = dict(zip(Options._fields, options, strict=True))
    for name, given in zip(Inputs._fields, inputs, strict=True):
        if isinstance(given, list):
            given = torch.tensor(given, dtype=torch.int64, device="cpu")
        elif isinstance(given, float):
            given = as_descale(given, inputs.query.device)
        values[name] = given
    values["captures"] = inputs.captures and list(inputs.captures)
    return tuple([values[name] for name in NAMES])


def from_arguments(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    """torch leaves out the last arguments if they have their defaults."""
    values = _DEFAULTS | dict(zip(NAMES, arguments, strict=False))
    for name in ("neighborhood", "block_shape", "captures"):
        values[name] = tuple(values[name] or ())  # AOTInductor passes an empty list as None
    values["captures"] = values["captures"] or None
    return Inputs._make(map(values.__getitem__, Inputs._fields)), Options._make(
        map(values.__getitem__, Options._fields)
    )


def call_op(name: str, leading: tuple[Any, ...], inputs: Inputs, options: Options) -> Any:
    """`leading` are the op's own arguments. In place of a tape, `options` may hold the functions to trace."""
    functions: Any = options.tape
    if isinstance(functions, Functions):
        if torch.compiler.is_dynamo_compiling():
            from unattn.mods import dynamo

            arguments = (*leading, *to_arguments(inputs, options._replace(tape="")))
            return dynamo.call_op(
                name, arguments, (len(leading), len(leading) + NAMES.index("tape")), inputs.query, functions
            )
        tape, captures = trace(inputs.query, functions)
        inputs = inputs._replace(query=_torch.mapped_like(inputs.query, captures), captures=captures)
        options = options._replace(tape=tape)
    return getattr(torch.ops.unattn, name).default(*leading, *to_arguments(inputs, options))
