"""Runs a tape's steps as the torch functions that they name."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.mods.evaluate import gather

Step = list[Any]

_NAMESPACES = {"Tensor.": Tensor, "": torch, "nn.functional.": torch.nn.functional}


@functools.cache
def name_of(function: Any) -> str:
    """Within `torch`."""
    if isinstance(function, _torch.OP_TYPES):
        return f"ops.{function}"
    # torch.overrides.resolve_name would spend a tenth of a second on its table.
    name = getattr(function, "__name__", "")
    for prefix, owner in _NAMESPACES.items():
        if getattr(owner, name, None) is function:
            return prefix + name
    return (torch.overrides.resolve_name(function) or f"torch.{function}").removeprefix("torch.")


@functools.lru_cache(maxsize=256)
def read_steps(text: str) -> list[Step]:
    return json.loads(text)


def needed_steps(steps: Sequence[Step], result: Any) -> list[int]:
    """Those that an encoded value depends on, in order."""
    needed, pending = set(), [result]
    while pending:
        value = pending.pop()
        if isinstance(value, int) and value not in needed:
            needed.add(value)
            pending += steps[value][1:]
        elif isinstance(value, list) and value[0] in ("tuple", "list", "slice", "keyword"):
            pending += value[1:]
    return sorted(needed)


def decode(value: Any, results: Any, device: torch.device) -> Any:
    """`results` are indexed by step."""
    if isinstance(value, int):
        return results[value]
    kind, *parts = value
    if kind in ("tuple", "list", "slice"):
        items = [decode(part, results, device) for part in parts]
        return slice(*items) if kind == "slice" else tuple(items) if kind == "tuple" else items
    if kind in ("device", "ellipsis"):
        return device if kind == "device" else ...
    return getattr(torch, parts[0]) if kind == "dtype" else parts[0]


def arguments_of(step: Step, results: Any, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    keywords = [value for value in step[1:] if isinstance(value, list) and value[0] == "keyword"]
    positional = [decode(value, results, device) for value in step[1:] if value not in keywords]
    return positional, {name: decode(value, results, device) for _, name, value in keywords}


def function_of(step: Step) -> Callable[..., Any]:
    return index if step[0] == "Tensor.__getitem__" else operator.attrgetter(step[0])(torch)


def replay(steps: Sequence[Step], result: Any, inputs: dict[str, Tensor], captures: Sequence[Tensor]) -> Any:
    """On inputs with no axes, or under vmap."""
    results: dict[int, Any] = {}
    device = inputs["q"].device
    for number in needed_steps(steps, result):
        step = steps[number]
        args, kwargs = arguments_of(step, results, device)
        if step[0] in inputs or step[0] == "capture":
            results[number] = captures[args[0]] if args else inputs[step[0]]
        else:
            results[number] = function_of(step)(*args, **kwargs)
    return decode(result, results, device)


def example_inputs(score_dtype: torch.dtype, device: torch.device | str) -> dict[str, Tensor]:
    positions = dict.fromkeys(("b", "h", "q", "kv"), torch.zeros((), dtype=torch.int64, device=device))
    return positions | {"score": torch.zeros((), dtype=score_dtype, device=device)}


@functools.lru_cache(maxsize=256)
def example(text: str, score_dtype: torch.dtype, captures: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> Tensor:
    """A tensor with the shape and dtype of the tape's first result."""
    steps, blanks = read_steps(text), [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in captures]
    return replay(steps, steps[-1][1], example_inputs(score_dtype, "meta"), blanks)


def index(tensor: Any, given: Any) -> Any:
    """As torch indexes by integer tensors with no axes, but without reading them, and clamped as in our kernels."""
    if not isinstance(tensor, Tensor):
        return tensor[given]
    items = list(given) if isinstance(given, tuple) else [given]
    if any(item is ... for item in items):
        place = next(place for place, item in enumerate(items) if item is ...)
        items[place : place + 1] = [slice(None)] * (tensor.ndim - sum(item is not None for item in items) + 1)
    is_scalar = [isinstance(x, Tensor) and x.ndim == 0 and x.dtype != torch.bool for x in items]
    if not any(is_scalar):
        return tensor[given]
    axes = [sum(x is not None for x in items[:place]) for place, picks in enumerate(is_scalar) if picks]
    scalars = [item for item, picks in zip(items, is_scalar, strict=True) if picks]
    within = [
        x.long().clamp(-tensor.shape[axis], tensor.shape[axis] - 1) for axis, x in zip(axes, scalars, strict=True)
    ]
    picked = gather(tensor.movedim(axes, list(range(len(axes)))), within)
    return picked[tuple(item for item, picks in zip(items, is_scalar, strict=True) if not picks)]
