"""Runs score and mask functions on stand-ins for their arguments, and records what they do.

Every call traces them again, so a result is never stale. That costs about a microsecond for each operation.

A tape is a tuple of steps, each a name and its arguments. An int is an earlier step's result, and anything else is a
tuple that begins with its kind. Exported programs hold a tape as JSON, so the meaning of a step never changes.
"""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from unattn import _torch
from unattn.mods import replay

ARGUMENTS = ("score", "b", "h", "q", "kv")  # the first steps of every tape
_FIRST_STEPS = [(name,) for name in ARGUMENTS]
_NUMBERS = {bool: "bool", int: "int", float: "float"}
_ASSIGNMENTS = {  # the method that Dynamo records for `x += y` and the like, and the operator that it means
    "add_": "add", "sub_": "sub", "mul_": "mul", "div_": "truediv", "floor_divide_": "floordiv", "remainder_": "mod",
    "pow_": "pow", **{f"__i{name}__": name for name in ("floordiv", "pow", "and", "or", "xor", "lshift", "rshift")},
}  # fmt: skip


@dataclasses.dataclass
class Functions:
    score_mod: Any
    mask_mod: Any
    first_capture: Tensor | None


def trace(query: Tensor, functions: Functions) -> tuple[str, tuple[Tensor, ...] | None]:
    """The tape and its captures."""
    return (_trace_unseen if _torch.is_dynamo_watching() else _trace)(query, functions)


def _trace(query: Tensor, functions: Functions) -> tuple[str, Any]:
    tape, score_mod, mask_mod = Tape(query, functions.first_capture), functions.score_mod, functions.mask_mod
    score = None if score_mod is None else tape.run("score_mod", score_mod)
    mask = None if mask_mod is None else tape.run("mask_mod", mask_mod)
    return tape.finish(score, mask), tuple(tape.captures) or None


_trace_unseen = _torch.not_compiled(_trace)


class Tape:
    is_compiled = False  # whether a graph of Dynamo's records it

    def __init__(self, query: Tensor, first_capture: Tensor | None = None) -> None:
        self.steps: list[tuple[Any, ...]] = _FIRST_STEPS[:]
        self.captures: list[Tensor] = []
        self.query, self.argument = query, ""  # the name in `attention` of the function that is running
        self.follows_gradients = False
        self._capture_steps: dict[int, int] = {}  # by id
        if first_capture is not None:
            self._capture(first_capture)

    @property
    def indices(self) -> tuple["Traced", ...]:
        return Traced(self, 1), Traced(self, 2), Traced(self, 3), Traced(self, 4)

    @property
    def score_dtype(self) -> torch.dtype:
        return torch.float64 if self.query.dtype == torch.float64 else torch.float32

    def run(self, argument: str, function: Any) -> Any:
        self.argument, self.follows_gradients = argument, argument == "score_mod" and torch.is_grad_enabled()
        result = function(Traced(self, 0), *self.indices) if argument == "score_mod" else function(*self.indices)
        if type(result) is not Traced and not isinstance(result, (Tensor, numbers.Real)):
            raise TypeError(f"{argument} must return a scalar tensor or a number, got {type(result).__name__}")
        return result

    def record(self, step: tuple[Any, ...]) -> "Traced":
        steps = self.steps
        steps.append(step)
        if self.follows_gradients and not torch.is_grad_enabled():
            if _torch.is_in_custom_forward():
                raise TypeError(
                    "score_mod cannot use the backward of an autograd.Function; write it in torch's operations"
                )
            steps.append(("Tensor.detach", len(steps) - 1))
        return Traced(self, len(steps) - 1)

    def record_load(self, tensor: Tensor, indices: "tuple[Traced, ...]") -> "Traced":
        """The commonest call of a torch function, in half the time."""
        return self.record(("Tensor.__getitem__", self._capture(tensor), ("tuple", *[x.step for x in indices])))

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is Traced and value.tape is self:
            return value.step
        if kind in _NUMBERS:
            return _NUMBERS[kind], value
        if isinstance(value, Tensor):
            return self._capture(value)
        if isinstance(value, (tuple, list)):
            return "list" if isinstance(value, list) else "tuple", *map(self.encode, value)
        if kind is slice:
            return "slice", self.encode(value.start), self.encode(value.stop), self.encode(value.step)
        if value is None or kind is str:
            return "literal", value
        if value is Ellipsis or kind is torch.device:
            return ("ellipsis",) if value is Ellipsis else ("device",)
        if kind is torch.dtype:
            return _encode_dtype(value)
        if kind is torch.SymInt or kind is torch.SymFloat:
            return self._capture(
                self.query.new_full((), value, dtype=torch.int64 if kind is torch.SymInt else self.score_dtype)
            )
        if isinstance(value, numbers.Real):
            return self.encode(int(value) if isinstance(value, numbers.Integral) else float(value))
        raise TypeError(f"{self.argument} can use only numbers, tensors and its own arguments, got {kind.__name__}")

    def _capture(self, tensor: Tensor) -> int:
        step = self._capture_steps.get(id(tensor))
        if step is None:
            if not tensor.ndim and tensor.is_cpu and not self.query.is_cpu:  # which torch mixes with any device's
                tensor = tensor.to(self.query.device, non_blocking=True)
            step = self._capture_steps[id(tensor)] = len(self.steps)
            self.steps.append(
                ("capture", ("int", len(self.captures)), _encode_dtype(tensor.dtype), ("int", tensor.ndim))
            )
            self.captures.append(tensor)
        return step

    def finish(self, score: Any, mask: Any) -> str:
        """The tape as text, with those results. Either may be None."""
        results = ("return", self.encode(score), self.encode(mask))
        return _as_text((*self.steps, results))


_as_text = functools.lru_cache(maxsize=1024)(json.dumps)


@functools.cache
def _encode_dtype(dtype: torch.dtype) -> tuple[str, str]:
    return "dtype", str(dtype).removeprefix("torch.")


def _operator(name: str) -> Callable[["Traced", Any], "Traced"]:
    step_name = f"Tensor.__{name}__"

    def method(self: "Traced", other: Any) -> "Traced":
        tape, kind = self.tape, type(other)
        if kind is Traced and other.tape is tape:
            return tape.record((step_name, self.step, other.step))
        return tape.record((step_name, self.step, ("int", other) if kind is int else tape.encode(other)))

    return method


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def method(self: "Traced", *_: Any) -> NoReturn:
        raise TypeError(
            f"{self.tape.argument} cannot use a score or an index {what}, since it stands for many. {advice}"
        )

    return method


class Traced:
    """Stands for a tensor that depends on a function's arguments."""

    __slots__ = ("step", "tape")

    def __init__(self, tape: Tape, step: int) -> None:
        self.tape, self.step = tape, step

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Traced":
        if function is _GET_ITEM:
            indices = args[1] if type(args[1]) is tuple else args[1:]
            if _ONLY_TRACED.issuperset(map(type, indices)):
                return indices[0].tape.record_load(args[0], indices)
        tape = _find_tape((args, tuple(kwargs.values())) if kwargs else args)
        return _call(tape, replay.name_of(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "size", "dim", "numel", "is_floating_point"):
            captures = tuple((tuple(map(int, x.shape)), x.dtype) for x in self.tape.captures)
            return getattr(replay.example(self.tape.finish(self, None), self.tape.score_dtype, captures), name)
        if name in ("device", "is_cuda"):
            return getattr(self.tape.query, name)
        if self.tape.is_compiled and name in _ASSIGNMENTS:
            return functools.partial(_assign, self, _ASSIGNMENTS[name])
        if name.startswith("_") or not hasattr(Tensor, name):
            if name == "step":
                raise TypeError(f"{self.tape.argument} cannot change a tensor in place; write x = x + y for x += y")
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            return self.tape.record((f"Tensor.{name}.__get__", self.step))
        return lambda *args, **kwargs: _call(self.tape, f"Tensor.{name}", (self, *args), kwargs)

    def __neg__(self) -> "Traced":
        return self.tape.record(("Tensor.neg", self.step))

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return self.tape.record(("Tensor.abs", self.step))

    def __invert__(self) -> "Traced":
        return self.tape.record(("Tensor.bitwise_not", self.step))

    __add__, __radd__, __sub__, __rsub__ = map(_operator, ("add", "radd", "sub", "rsub"))
    __mul__, __rmul__, __truediv__, __rtruediv__ = map(_operator, ("mul", "rmul", "truediv", "rtruediv"))
    __floordiv__, __rfloordiv__, __mod__, __rmod__ = map(_operator, ("floordiv", "rfloordiv", "mod", "rmod"))
    __and__, __rand__, __or__, __ror__, __xor__, __rxor__ = map(_operator, ("and", "rand", "or", "ror", "xor", "rxor"))
    __lshift__, __rlshift__, __rshift__, __rrshift__ = map(_operator, ("lshift", "rlshift", "rshift", "rrshift"))
    __pow__, __rpow__, __matmul__, __getitem__ = map(_operator, ("pow", "rpow", "matmul", "getitem"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))  # type: ignore[assignment]

    __bool__ = _refusal("in `if`, `and`, `or` or `not`", "Write torch.where, &, | or ~, and torch.minimum for min.")
    __index__ = __int__ = __float__ = item = tolist = _refusal(
        "as a Python number", "Index a tensor rather than a list, and call torch's functions rather than math's."
    )

    def __iter__(self) -> Any:
        return iter([self[index] for index in range(self.shape[0])])


_GET_ITEM, _ONLY_TRACED = Tensor.__getitem__, frozenset([Traced])


def _call(tape: Tape, name: str, args: Any, kwargs: Any) -> Traced:
    if name[-1] == "_" and name[-2] != "_":
        raise TypeError(f"{tape.argument} cannot change a tensor in place; write {name[:-1]} for {name}")
    encoded = [tape.encode(argument) for argument in args]
    for keyword, value in kwargs.items() if kwargs else ():
        encoded.append(("keyword", keyword, tape.encode(value)))
    return tape.record((name, *encoded))


def _assign(target: Traced, name: str, other: Any) -> Traced:
    """`target += other` looks like a change in place, and differs from one only if the old value is used again."""
    result = getattr(target, f"__{name}__")(other)
    del target.step
    return result


def _find_tape(values: Any) -> Any:
    for value in values:
        if type(value) is Traced:
            return value.tape
        if isinstance(value, (tuple, list)) and (tape := _find_tape(value)) is not None:
            return tape
    return None
