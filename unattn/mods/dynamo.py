"""Tracing under torch.compile. Dynamo imports this module when it first meets a call with a function.

Dynamo cannot be trusted to inline operators on `Traced`, so it runs the functions on scalar tensors, as any other code.
When the graph that it has captured runs, `_begin` gives stand-ins for those tensors, the same nodes record a tape, and
`_finish` hands that to the op.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.mods import replay
from unattn.mods.trace import Functions, Tape, Traced, trace

_Places = tuple[int, int]


def call_op(name: str, arguments: tuple[Any, ...], places: _Places, query: Tensor, functions: Functions) -> Any:
    """The op takes the query and the tape at those places in its arguments, and the captures after the tape."""
    if not torch.compiler.is_dynamo_compiling():  # a graph break has left this frame to run eagerly
        return _call(name, arguments, places, *trace(query, functions))
    (score, *indices), results = _begin(query, functions.first_capture), []
    # After a break within a loop Dynamo gives up the whole frame, so stand-ins never leave a graph.
    for function, given in ((functions.score_mod, (score, *indices)), (functions.mask_mod, indices)):
        with _IndexWithoutReading():
            results.append(None if function is None else function(*given))
    return _finish(name, arguments, places, indices[0], *results)


def _call(name: str, arguments: Sequence[Any], places: _Places, tape: str, captures: Any) -> Any:
    op = getattr(torch.ops.unattn, name).default
    given, (query, place) = list(arguments), places
    given[query] = _torch.mapped_like(given[query], captures)
    given[place : place + 2] = tape, list(captures) if captures else None
    return op(*given)


@torch.compiler.allow_in_graph
def _finish(name: str, arguments: Sequence[Any], places: _Places, index: Any, score: Any, mask: Any) -> Any:
    if isinstance(index, Traced):
        return _call(name, arguments, places, index.tape.finish(score, mask), index.tape.captures)
    return _call(name, arguments, places, "", [score] if isinstance(score, Tensor) else None)


@torch.compiler.allow_in_graph
def _begin(query: Tensor, table: Tensor | None) -> tuple[Any, ...]:
    if not _torch.is_dynamo_propagating():
        tape = Tape(query, table)
        tape.argument, tape.follows_gradients = "score_mod or mask_mod", torch.is_grad_enabled()
        tape.is_compiled = True
        return Traced(tape, 0), *tape.indices
    score = query[..., :0].sum(dtype=Tape(query).score_dtype)  # it needs a gradient if the query does
    return score, *[query.new_zeros((), dtype=torch.int64) for _ in range(4)]


@torch.compiler.allow_in_graph
def _index(tensor: Any, *items: Any) -> Any:
    return tensor[items] if Traced in map(type, (tensor, *items)) else replay.index(tensor, items)


class _IndexWithoutReading(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is Tensor.__getitem__ or function is operator.getitem) and isinstance(args[0], Tensor):
            return _index(args[0], *args[1]) if isinstance(args[1], tuple) else _index(*args)
        return function(*args, **(kwargs or {}))
