"""Recognises the causal masks, windows, documents and chunks among transformers' mask functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from unattn.integrations.transformers.formulas import formula_of


class Pattern(NamedTuple):
    """How far a query sees on each side, None being all the way, and within which document and chunk."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [batch, tokens], equal along each document
    chunks: tuple[Tensor, int] | None = None  # where each row's first chunk starts, and their size


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    formula = formula_of(mask_function)
    if formula is None:
        return None
    left = right = documents = chunks = None
    uses_positions = False
    for clause in formula.clauses():
        text, values = clause.text, clause.values()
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
