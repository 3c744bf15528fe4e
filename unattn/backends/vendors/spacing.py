"""Lays out packed sequences for a kernel that must never meet an empty one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.backends import gaps
from unattn.problem import Inputs, Problem, Side


class Spacing:
    """A call's sides as single packed rows, in which each empty sequence gets a token of zeros if `fills_empty`.

    That takes a copy, so it is skipped where the lengths may be read and none is 0. Dense calls are left as they are.
    """

    def __init__(self, problem: Problem, inputs: Inputs, fills_empty: bool) -> None:
        self._problem, self._inputs = problem, inputs
        self.q_offsets = self.kv_offsets = self._q_places = self._kv_places = None
        if gaps.is_dense(problem):
            return
        q_offsets, kv_offsets = gaps.query_extents(problem, inputs).offsets, gaps.key_extents(problem, inputs).offsets
        if fills_empty and not (problem.may_sync and torch.minimum(q_offsets.diff(), kv_offsets.diff()).all()):
            q_offsets, self._q_places = _spread(problem.q, q_offsets)
            kv_offsets, self._kv_places = _spread(problem.kv, kv_offsets)
        self.q_offsets, self.kv_offsets = q_offsets, kv_offsets

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, *_ = self._inputs
        return self.place_queries(query), self._place(key, self._kv_places), self._place(value, self._kv_places)

    def place_queries(self, tensor: Tensor, filler: float = 0) -> Tensor:
        return self._place(tensor, self._q_places, filler)

    def take_queries(self, tensor: Tensor) -> Tensor:
        return _take(tensor, self._q_places, self._problem.q)

    def take_keys(self, tensor: Tensor) -> Tensor:
        return _take(tensor, self._kv_places, self._problem.kv)

    def _place(self, tensor: Tensor, places: Tensor | None, filler: float = 0) -> Tensor:
        if self.q_offsets is None:
            return tensor
        row = tensor.flatten(0, 1)
        if places is None:
            return row[None]
        spaced = row.new_full((len(row) + self._problem.sequences, *row.shape[1:]), filler)
        bits = torch.uint8 if row.itemsize == 1 else row.dtype  # float8 cannot be indexed everywhere
        spaced.view(bits)[places] = row.view(bits)
        return spaced[None]


def _spread(side: Side, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The new offsets, and where each token goes."""
    tokens = side.batch * side.tokens
    shifts = F.pad((offsets.diff() == 0).cumsum(0, dtype=torch.int32), (1, 0))
    token = torch.arange(tokens, dtype=torch.int32, device=offsets.device)
    return offsets + shifts, token + shifts[torch.bucketize(token, offsets[1:], right=True)]


def _take(tensor: Tensor, places: Tensor | None, side: Side) -> Tensor:
    row = tensor if places is None else tensor[:, places]
    return row.reshape(side.batch, side.tokens, *tensor.shape[2:])
