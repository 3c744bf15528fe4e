"""Where each sequence lies, read on the host. On a GPU that synchronises, so check `Problem.may_sync` first."""

import itertools
from typing import NamedTuple

from torch import Tensor

from unattn.problem import Side


class Span(NamedTuple):
    row: int  # of the batch
    start: int
    length: int


def read_spans(side: Side, sequences: int, offsets: Tensor | None, lens: Tensor | None) -> list[Span]:
    """One span for each sequence. Of a paged side, only the lengths mean anything."""
    if offsets is None:
        lengths = [side.tokens] * sequences if lens is None else lens.tolist()
        return [Span(row, 0, length) for row, length in enumerate(lengths)]
    starts = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(starts)] if lens is None else lens.tolist()
    return [Span(0, start, length) for start, length in zip(starts, lengths, strict=False)]
