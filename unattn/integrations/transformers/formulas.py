"""Turns a mask function of transformers into a formula, by calling it on symbols in place of indices.

The functions are anonymous closures, and torch.compile cannot look inside those; but it can trace this.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FUNCTIONS = ("where", "div", "abs", "minimum", "maximum", "logical_and", "logical_or", "logical_not")


def formula_of(mask_function: Callable[..., Any]) -> "Term | None":
    """None unless our kernels are sure to compile all that it does."""
    try:
        with _Calls():
            # transformers makes one mask for all heads, so one that depends on the head would change its meaning.
            formula = mask_function(Term("b"), Term("?"), Term("q"), Term("k"))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it does what a Term cannot
        return None
    return formula if isinstance(formula, Term) and "?" not in formula.text else None


class MaskMod:
    """A formula as a `mask_mod`. Unlike a closure, it can follow a layer to another device."""

    def __init__(self, formula: "Term", device: torch.device) -> None:
        self.formula, self.device = formula, device

    def __call__(self, b: Any, h: Any, q: Any, kv: Any) -> Any:
        return self.formula.evaluate({"b": b, "q": q, "k": kv}, self.device)

    def to(self, device: torch.device) -> "MaskMod":
        return MaskMod(self.formula, device)


def _operator(symbol: str, function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Term", other: Any) -> "Term":
        left, right = (_as_term(other), self) if is_reflected else (self, _as_term(other))
        return Term("(" + left.text + symbol + right.text + ")", function, (left, right))

    return apply


def _comparison(symbol: str, function: Callable[..., Any]) -> Callable[..., Any]:
    compare = _operator(symbol, function)

    def apply(self: "Term", other: Any) -> "Term":
        # Such a number may be a prompt's length, and a kernel would be compiled for each.
        is_position = self.text in ("q", "k", "(q+S)", "(k+S)") and isinstance(other, int) and other != 0
        return compare(self, Term("P", value=other) if is_position else other)

    return apply


def _as_term(value: Any) -> "Term":
    if isinstance(value, Term):
        return value
    is_scalar = isinstance(value, Tensor) and value.ndim == 0
    return Term("N" if isinstance(value, int) else "S" if is_scalar else "?", value=value)


class Term:
    """An expression. In its text, N is an integer, P a position, S a 0-d tensor, T a larger one and ? anything else."""

    device = None

    def __init__(self, text: str, function: Any = None, operands: "tuple[Term, ...]" = (), value: Any = None) -> None:
        self.text, self.function, self.operands, self.value = text, function, operands, value

    def values(self) -> list[Any]:
        """Its numbers and tensors, in the order of the text."""
        return [x for each in self.operands for x in each.values()] if self.value is None else [self.value]

    def clauses(self) -> "list[Term]":
        """The terms that `&` joined into this one."""
        return [x for each in self.operands for x in each.clauses()] if self.function is operator.and_ else [self]

    def evaluate(self, indices: dict[str, Any], device: torch.device) -> Any:
        if self.function is not None:
            return self.function(*[each.evaluate(indices, device) for each in self.operands])
        if self.text == "P":
            return torch.full((), self.value, device=device)
        if self.value is None:
            return indices[self.text]
        return self.value.to(device) if isinstance(self.value, Tensor) else self.value

    __and__, __rand__ = _operator("&", operator.and_), _operator("&", operator.and_, True)
    __or__, __ror__ = _operator("|", operator.or_), _operator("|", operator.or_, True)
    __add__, __radd__ = _operator("+", operator.add), _operator("+", operator.add, True)
    __sub__, __rsub__ = _operator("-", operator.sub), _operator("-", operator.sub, True)
    __mul__, __rmul__ = _operator("*", operator.mul), _operator("*", operator.mul, True)
    __floordiv__, __mod__ = _operator("//", operator.floordiv), _operator("%", operator.mod)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)

    def __abs__(self) -> "Term":
        return Term("abs" + self.text, torch.abs, (self,))

    def __neg__(self) -> "Term":
        return Term("-" + self.text, operator.neg, (self,))

    def __invert__(self) -> "Term":
        return Term("~" + self.text, torch.bitwise_not, (self,))

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def new_ones(self, size: Any, dtype: Any = None) -> "Term":
        return Term("true" if size == () and dtype is torch.bool else "?", value=True)

    def new_zeros(self, size: Any, dtype: Any = None) -> "Term":
        return Term("false" if size == () and dtype is torch.bool else "?", value=False)

    def to(self, device: Any) -> "Term":
        return self if device is None or isinstance(device, (torch.device, str)) else Term("?")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Term":
        """Only lets torch's functions accept a term. `_Calls` sees them first."""
        return Term("?")


def _look_up(tensor: Tensor, *indices: Any) -> Any:
    return tensor[indices]


class _Calls(TorchFunctionMode):
    """Records torch's functions of terms. torch.compile would not find a term's own hook inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        is_lookup = name in ("__getitem__", "getitem")
        operands = args[1] if is_lookup and isinstance(args[1], tuple) else args[1:] if is_lookup else args
        if not [each for each in (*operands, *kwargs.values()) if isinstance(each, Term)]:
            return function(*args, **kwargs)
        terms = [_as_term(each) for each in operands]
        text = ",".join([term.text for term in terms])
        if is_lookup and len(terms) == args[0].ndim:
            return Term("T[" + text + "]", _look_up, (Term("T", value=args[0]), *terms))
        if name in _FUNCTIONS and list(kwargs) in ([], ["rounding_mode"]):
            return Term(name + "(" + text + ")", functools.partial(function, **kwargs), tuple(terms))
        return Term("?")
