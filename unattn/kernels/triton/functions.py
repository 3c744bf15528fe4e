"""Prints a call's score and mask functions as a module of Triton functions, and loads it."""

import contextlib
import dataclasses
import functools
import hashlib
import linecache
import types
import uuid
from collections.abc import Sequence
from typing import Any

import torch

from unattn import env
from unattn.mods.derivatives import Derivatives, differentiate_twice, push_forward
from unattn.mods.distances import depends_only_on_distance
from unattn.mods.emit import emit_triton
from unattn.mods.graph import INT64, Node, cast, constant, in_order, node
from unattn.mods.intervals import bound_mask, input_name
from unattn.mods.mods import Mods

_HEADER = """import triton
import triton.language as tl

from unattn.kernels.triton.backward_captures import add_by_distance, add_by_index, chain
from unattn.kernels.triton.mod_operations import *

IS_NVIDIA = tl.constexpr({})
HARDWARE_TANH = tl.constexpr({})
"""
_PAIR = "captures, b, h, q, kv"
_SCORE = f"score, {_PAIR}"
_SECOND_ORDER = f"grad, t_grad, t_score, {_SCORE}"
_ENTRIES = ("modify", "pull_back", "add_gradients", "is_visible", "bound", "push_forward", "pull_back_tangent")
_POSITIONS = frozenset({"q", "kv"})


@dataclasses.dataclass(frozen=True)
class Functions:
    """The constant through which a kernel calls them. Each is None where the call has no use for it."""

    name: str  # a hash of the code, helpers included. Triton's disk cache sees it in this object's repr
    captures: tuple[tuple[torch.dtype, int] | None, ...]  # the dtype and axes of those that are read
    mask_inputs: frozenset[str] = dataclasses.field(repr=False)
    block_sides: frozenset[int] = dataclasses.field(repr=False)  # of the tables of blocks that the mask reads
    modify: Any = dataclasses.field(repr=False, compare=False)  # -> the new scores
    pull_back: Any = dataclasses.field(repr=False, compare=False)  # the new scores' gradient -> the old ones'
    add_gradients: Any = dataclasses.field(repr=False, compare=False)  # to the captures', or to their tangents
    is_visible: Any = dataclasses.field(repr=False, compare=False)
    bound: Any = dataclasses.field(repr=False, compare=False)  # columns of positions -> is_full, is_hidden
    push_forward: Any = dataclasses.field(repr=False, compare=False)  # the old scores' tangent -> the new ones'
    pull_back_tangent: Any = dataclasses.field(repr=False, compare=False)  # the tangent of what `pull_back` gives


@functools.lru_cache(maxsize=1024)
def functions_of(
    mods: Mods, backward: bool, is_nvidia: bool, hardware_tanh: bool, higher: bool = False, is_listed: bool = False
) -> Functions:
    """For the `higher` passes, the captures are followed by their tangents. Listed keys form no diagonals."""
    score, mask = (function.graph if function else None for function in (mods.score, mods.mask))
    parts, tangent = [_HEADER.format(is_nvidia, hardware_tanh)], None
    if score is not None:
        parts.append(_define("modify", _SCORE, [score]))
    if score is not None and backward:
        parts.append(_print_pull_back("pull_back", f"grad, {_SCORE}", mods.derivatives))
    if score is not None and higher:
        tangent = push_forward(mods.derivatives, len(mods.capture_axes))
        second = differentiate_twice(score, tangent, mods.differentiated)
        parts.append(_define("push_forward", f"t_score, {_SCORE}", [tangent]))
        parts.append(_print_pull_back("pull_back_tangent", f"counts, {_SECOND_ORDER}", second))
        parts += _print_capture_gradients(f"counts, {_SECOND_ORDER}", second)
    elif score is not None and backward:
        parts += _print_capture_gradients(f"grad, {_SCORE}", mods.derivatives, not is_listed)
    if mask is not None:
        parts += [_define("is_visible", _PAIR, [mask]), _print_bounds(mask)]
    module = _load("\n\n".join(parts))
    entries = [getattr(module, name, None) for name in _ENTRIES]
    # The interpreter's functions have no key, and need none.
    name = _digest(module.__name__ + "".join(getattr(entry, "cache_key", "") for entry in entries))
    read = {each.value for each in in_order(filter(None, (score, mask, tangent))) if each.operation == "load"}
    kinds = enumerate([*zip(mods.capture_dtypes, mods.capture_axes, strict=True)] * (1 + higher))
    captures = tuple(kind if number in read else None for number, kind in kinds)
    return Functions(name, captures, mask.inputs if mask else frozenset(), _block_sides(mask), *entries)


def _define(name: str, parameters: str, results: Sequence[Node], *ending: str, opening: Sequence[str] = ()) -> str:
    """`ending` has a field for each result. Without one, they are returned."""
    lines, names = emit_triton(results)
    closing = [line.format(*names) for line in ending] or [f"return {', '.join(names)}"]
    return f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {x}\n" for x in (*opening, *lines, *closing))


def _print_pull_back(name: str, parameters: str, derivatives: Derivatives) -> str:
    return _define(name, parameters, [derivatives.slope], f"return {_chained(parameters, derivatives.slope, 0)}")


def _print_capture_gradients(parameters: str, derivatives: Derivatives, has_diagonals: bool = True) -> list[str]:
    parts, additions = [], []
    results: list[Node] = []
    for number, (load, derivative) in enumerate(derivatives.by_load):
        sums, share = f"grad_captures[{load.value}]", _chained(parameters, derivative, len(results))
        results.append(derivative)
        if has_diagonals and load.inputs >= _POSITIONS and depends_only_on_distance(load):
            parts.append(_define(f"offset_{number}", _PAIR, [_offset(load)]))
            additions.append(f"add_by_distance({sums}, offset_{number}, {share}, {_PAIR})")
        else:
            additions.append(f"add_by_index({sums}, {{{len(results)}}}, {share}, kv)")
            results.append(_offset(load))
    if additions:
        parts.append(_define("add_gradients", f"grad_captures, {parameters}", results, *additions))
    return parts


def _chained(parameters: str, derivative: Node, field: int) -> str:
    """The first parameter times the derivative."""
    first = parameters.partition(",")[0]
    return first if derivative.is_constant(1) else f"chain({first}, {{{field}}})"


def _offset(load: Node) -> Node:
    """Of its element in a contiguous tensor."""
    offset = constant(0, INT64)
    for axis, index in enumerate(load.operands):
        last = node("last", torch.int32, value=(load.value, axis), bounds=(0, 2**31 - 2))
        offset = offset * (last + 1) + index if axis else index
    return cast(offset, INT64)


def _print_bounds(mask: Node) -> str:
    bounds = bound_mask(mask)
    ends = [
        f"{input_name(side, number, 'low')}, {input_name(side, number, 'high')}"
        for side, terms in bounds.terms.items()
        for number in range(len(terms))
    ]
    # A cast to float64 keeps the order, so it can wait until after the reduction.
    lines, names = emit_triton(
        [term.operands[0] if term.operation == "cast" else term for terms in bounds.terms.values() for term in terms]
    )
    lines += [f"{pair} = term_range({name})" for pair, name in zip(ends, names, strict=True)]
    return _define("bound", _PAIR, [bounds.is_full, bounds.is_hidden], opening=lines)


def _block_sides(mask: Node | None) -> frozenset[int]:
    tables = [
        each for each in in_order([mask] if mask else []) if each.operation == "load" and each.inputs >= _POSITIONS
    ]
    divisions = (each.operands for each in in_order(tables) if each.operation == "truncate_divide")
    return frozenset(b.value for a, b in divisions if a.operation == "input" and b.operation == "constant")


@functools.cache
def _load(source: str) -> types.ModuleType:
    """What runs is the text in memory, so a file that is missing or damaged does no harm."""
    module = types.ModuleType(f"functions_{_digest(source)}")
    path = env.cache_directory() / "triton" / f"{module.__name__}.py"
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(source)
            draft.replace(path)  # atomic, so ranks may race
        finally:
            draft.unlink(missing_ok=True)
    # Triton reads source through `inspect`, which looks here first.
    linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
