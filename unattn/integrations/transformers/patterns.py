"""Recognises a mask function of transformers, by calling it on symbols in place of indices.

The functions are anonymous closures, and torch.compile cannot look inside those; but it can trace this.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Pattern(NamedTuple):
    """How far a query sees on each side, None being all the way, and within which document and chunk."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [batch, tokens], equal along each document
    chunks: tuple[Tensor, int] | None = None  # where each row's first chunk starts, and their size


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    try:
        with _Lookups():
            formula = mask_function(_Term("b"), _Term("h"), _Term("q"), _Term("k"))
    except (AttributeError, IndexError, RuntimeError, TypeError):  # it does something that a _Term cannot
        return None
    if not isinstance(formula, _Term):
        return None
    left = right = documents = chunks = None
    uses_positions = False
    for clause in formula.clauses():
        text, values = clause.text, clause.values
        if text == "(T[b,q]==T[b,k])" and values[0] is values[1] and documents is None:
            documents = values[0]
            continue
        # Within a document, positions are as far apart as indices.
        uses_positions = uses_positions or "T[b," in text
        text = text.replace("T[b,q]", "q").replace("T[b,k]", "k")
        if text == "(k<=q)":
            right = 0
        elif text == "(k>(q-N))" and left is None and values[-1] > 0:
            left = values[-1] - 1
        elif text == "(abs(q-k)<=N)" and left is None and right is None and values[-1] >= 0:
            left = right = values[-1]
        elif text == "(((k-T[b])//N)==((q-T[b])//N))" and chunks is None and not uses_positions:
            chunks = values[0], values[1]
        elif text != "true" and not (text == "(q>=N)" and values[-1] == 0):
            return None
    return None if uses_positions and documents is None else Pattern(left, right, documents, chunks)


def _operator(symbol: str) -> Callable[..., Any]:
    def apply(self: "_Term", other: Any) -> "_Term":
        other = _as_term(other)
        parts = self.clauses() + other.clauses() if symbol == "&" else []
        return _Term("(" + self.text + symbol + other.text + ")", self.values + other.values, parts)

    return apply


def _as_term(value: Any) -> "_Term":
    return value if isinstance(value, _Term) else _Term("N" if isinstance(value, int) else "?", (value,))


class _Term:
    """An expression as text, in which N stands for an integer and T for a tensor; `values` holds those in order."""

    device = None

    def __init__(self, text: str, values: tuple[Any, ...] = (), parts: "list[_Term] | None" = None) -> None:
        self.text, self.values, self.parts = text, values, parts or []

    def clauses(self) -> "list[_Term]":
        """The terms that `&` joined into this one."""
        return self.parts or [self]

    __and__, __or__, __sub__, __floordiv__ = _operator("&"), _operator("|"), _operator("-"), _operator("//")
    __le__, __ge__, __gt__ = _operator("<="), _operator(">="), _operator(">")
    __eq__, __ne__ = _operator("=="), _operator("!=")

    def __abs__(self) -> "_Term":
        return _Term("abs" + self.text, self.values)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def new_ones(self, *args: Any, **kwargs: Any) -> "_Term":
        return _Term("true")

    def new_zeros(self, *args: Any, **kwargs: Any) -> "_Term":
        return _Term("false")

    def to(self, device: Any) -> "_Term":
        return self


class _Lookups(TorchFunctionMode):
    """Lets terms index a tensor. torch.compile would not find a `__torch_function__` of theirs inside a tuple."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = args[1] if len(args) == 2 and isinstance(args[1], tuple) else args[1:]
        if not [index for index in indices if isinstance(index, _Term)]:
            return function(*args, **(kwargs or {}))
        if function.__name__ not in ("__getitem__", "getitem"):
            return _Term("?")
        return _Term("T[" + ",".join([_as_term(index).text for index in indices]) + "]", (args[0],))
