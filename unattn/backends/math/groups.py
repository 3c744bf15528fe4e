"""Splits a call into groups of sequences, and moves each group to and from small padded tensors."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.backends.common.precision import take
from unattn.backends.common.spans import read_spans
from unattn.problem import Inputs, Problem, Side

Members = slice | Tensor  # indexes the axis of sequences


class Bounds(NamedTuple):
    """What the host knows of the lengths in a group."""

    shortest: int
    longest: int


class Tokens:
    """One side of a group: where each position of each of its sequences lies."""

    def __init__(
        self,
        side: Side,
        members: Members,
        bounds: Bounds,
        offsets: Tensor | None,
        lens: Tensor | None,
        page_table: Tensor | None = None,
    ) -> None:
        self.side = side
        self.shortest, self.longest = bounds
        self.lens: Tensor | None = None  # [n], unless dense
        self._members, self._offsets, self._page_table = members, offsets, page_table
        if side.form != "dense":
            if lens is None:
                assert offsets is not None
                lens = offsets.diff()
            # Lengths that were never validated may hold anything, hence the clamps.
            self.lens = lens[members].clamp(0, self.longest)

    @functools.cached_property
    def outside(self) -> Tensor | None:
        """[n, longest], unless dense."""
        return None if self.lens is None else torch.arange(self.longest, device=self.lens.device) >= self.lens[:, None]

    @functools.cached_property
    def _index(self) -> tuple[Any, Any]:
        if self.lens is None or self.side.form == "padded":
            return self._members, slice(self.longest)
        return self.locate(torch.arange(self.longest, device=self.lens.device)[None])

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The batch rows and tokens of [n or 1, any] positions, each of which is below `longest`."""
        side, members = self.side, self._members
        if self._offsets is not None:
            tokens = (self._offsets[:-1][members, None] + positions).clamp(0, side.tokens - 1)
            return tokens.new_zeros((1, 1)), tokens
        rows = side.batch if self._page_table is None else len(self._page_table)
        row = torch.arange(rows, device=positions.device)[members, None]
        if self._page_table is None:
            return row, positions
        return self._page_table[row, positions // side.tokens].clamp(0, side.batch - 1).long(), positions % side.tokens

    def gather(self, tensor: Tensor, dtype: torch.dtype, fill: float = 0.0) -> Tensor:
        """[batch, tokens, heads, dim] -> a new [n, heads, longest, dim], with `fill` past each sequence's end."""
        rows = take(tensor, self._index).transpose(1, 2).to(dtype, copy=True, memory_format=torch.contiguous_format)
        return rows if self.outside is None else rows.masked_fill_(self.outside[:, None, :, None], fill)

    def scatter(self, result: "Result", rows: Tensor) -> None:
        """The inverse of `gather`, which may overwrite `rows`."""
        rows = rows.transpose(1, 2).to(result.tensor.dtype)
        if self.outside is None:
            result.tensor[self._index] = rows
        elif self.side.form == "padded":
            result.tensor[self._index] = rows.masked_fill_(self.outside[..., None, None], result.fill)
        else:
            result.with_spare[self._index[1].masked_fill(self.outside, self.side.tokens)] = rows


class Result:
    """A [batch, tokens, heads, dim] tensor for groups to write into. Tokens in no sequence keep `fill`."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, fill: float = 0.0) -> None:
        batch, tokens, heads, dim = shape
        self.fill = fill
        # A spare token takes the writes past a packed sequence's end: leaving them out would synchronise.
        self.with_spare = torch.full((batch * tokens + 1, heads, dim), fill, dtype=dtype, device=device)
        self.tensor = self.with_spare[:-1].view(shape)


class Group(NamedTuple):
    members: Members
    size: int
    q: Tokens
    kv: Tokens
    shifts: tuple[int, int]  # bounds on len_kv - len_q


def tile_budget(device: torch.device) -> int:
    """Scores in a tile: few enough for a CPU's cache, and enough to hide the cost of a GPU launch."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


def cost_of_listed_key(problem: Problem) -> int:
    """In scores: those of all heads, or else a share of the key that is gathered for them."""
    return max(problem.heads, problem.heads_kv * max(problem.dim, problem.dim_v) // 4)


def split_into_groups(problem: Problem, inputs: Inputs) -> Iterator[Group]:
    is_dense = problem.q.form == problem.kv.form == "dense"
    batches = _by_length(problem, inputs) if problem.may_sync and not is_dense else _in_order(problem)
    for members, size, q, kv in batches:
        yield Group(
            members,
            size,
            Tokens(problem.q, members, q, inputs.q_offsets, inputs.q_lens),
            Tokens(problem.kv, members, kv, inputs.kv_offsets, inputs.kv_lens, inputs.page_table),
            (kv.shortest - q.longest, kv.longest - q.shortest),
        )


def _capacity(problem: Problem, q_len: int, kv_len: int) -> int:
    """How many sequences of these lengths make a group."""
    scores = problem.heads * q_len * kv_len
    if problem.key_indices:
        scores = q_len * problem.key_indices.size * cost_of_listed_key(problem)
        kv_len *= problem.backward  # only their gradients are held whole
    copies = (problem.heads * q_len + problem.heads_kv * kv_len) * max(problem.dim, problem.dim_v)
    return max(1, tile_budget(problem.device) // max(scores, copies // 2, 1))


def _in_order(problem: Problem) -> Iterator[tuple[Members, int, Bounds, Bounds]]:
    q, kv = (Bounds(side.longest if side.form == "dense" else 0, side.longest) for side in (problem.q, problem.kv))
    capacity = _capacity(problem, q.longest, kv.longest)
    for first in range(0, problem.sequences, capacity):
        size = min(capacity, problem.sequences - first)
        yield slice(first, first + size), size, q, kv


def _by_length(problem: Problem, inputs: Inputs) -> Iterator[tuple[Members, int, Bounds, Bounds]]:
    """Sequences of like length go together, so that little of a group is padding."""
    q_lens, kv_lens = (
        [min(max(span.length, 0), side.longest) for span in read_spans(side, problem.sequences, offsets, lens)]
        for side, offsets, lens in (
            (problem.q, inputs.q_offsets, inputs.q_lens),
            (problem.kv, inputs.kv_offsets, inputs.kv_lens),
        )
    )
    order = sorted((b for b in range(problem.sequences) if q_lens[b]), key=lambda b: (-kv_lens[b], -q_lens[b]))
    order_on_device = torch.tensor(order, dtype=torch.int64, device=problem.device)
    first = 0
    while first < len(order):
        end, q_longest, kv_longest = first, 0, kv_lens[order[first]]
        while end < len(order):
            q_longest = max(q_longest, q_lens[order[end]])
            if end - first >= _capacity(problem, q_longest, kv_longest):
                break
            end += 1
        q, kv = (_bounds([lens[b] for b in order[first:end]]) for lens in (q_lens, kv_lens))
        yield order_on_device[first:end], end - first, q, kv
        first = end


def _bounds(lens: list[int]) -> Bounds:
    return Bounds(min(lens), max(lens))


def tile_shape(problem: Problem, group: Group) -> tuple[int, int]:
    """The queries and keys in a tile: square, unless there are few queries."""
    area = max(tile_budget(problem.device) // (group.size * problem.heads), 64 * 64)
    if group.q.longest * group.kv.longest <= area:
        return group.q.longest, max(group.kv.longest, 1)
    queries = min(group.q.longest, math.isqrt(area) // 32 * 32)
    return queries, area // queries // 32 * 32
