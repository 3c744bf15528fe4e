"""The tiles of `key_indices`, in which each query gathers keys of its own."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.backends.common.precision import take
from unattn.backends.math.dropout import DropoutSource
from unattn.backends.math.exact import Digits, cut_rows
from unattn.backends.math.groups import Group, cost_of_listed_key, tile_budget
from unattn.backends.math.invariant import WIDTH, InvariantTiles
from unattn.backends.math.mods import add_in_order
from unattn.backends.math.scores import Index, ScoreTiles, blocks
from unattn.problem import UNBOUNDED, Inputs, Problem


class _Keys(NamedTuple):
    """A part of some queries' lists. Both fields are [n, heads_kv or 1, queries, keys]."""

    positions: Tensor  # 0 where unused
    is_unused: Tensor  # the entry is outside the sequence or the band, so its key may hold anything


class _Cache(NamedTuple):
    stored: Tensor  # as the call gave it
    descale: Tensor | None


class ListedTiles(ScoreTiles):
    def __init__(
        self, problem: Problem, inputs: Inputs, group: Group, dtype: torch.dtype, dropout: DropoutSource
    ) -> None:
        assert inputs.key_indices is not None
        self._lists = group.q.gather(inputs.key_indices, torch.int32, -1)
        super().__init__(problem, inputs, group, dtype, dropout)

    @functools.cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self._group.q.longest, device=self._problem.device)

    def _tile_shape(self) -> tuple[int, int]:
        width = max(min(WIDTH, self._lists.shape[3]), 1)
        pairs = tile_budget(self._problem.device) // (self._group.size * cost_of_listed_key(self._problem))
        return max(pairs // width, 1), WIDTH

    def _hold_cache(self, inputs: Inputs) -> tuple[Any, Any]:
        return self.hold(inputs.key, inputs.k_descale), self.hold(inputs.value, inputs.v_descale)

    def hold(self, stored: Tensor, descale: Tensor | None = None) -> _Cache:
        return _Cache(stored, descale)

    def pick(self, held: _Cache, keys: _Keys) -> Tensor:
        """[n, heads_kv, queries, keys, dim]."""
        positions = keys.positions
        row, token = torch.broadcast_tensors(*self._group.kv.locate(positions.flatten(1)))
        index = row.reshape(positions.shape), token.reshape(positions.shape), self._along(1, self._problem.heads_kv)
        rows = take(held.stored, index).to(self._dtype)
        if held.descale is not None:
            rows.mul_(held.descale[self._group.members, :, None, None, None])
        return rows.masked_fill_(keys.is_unused[..., None], 0)

    def add_to_rows(self, total: Tensor, keys: _Keys, rows: Tensor) -> None:
        n, heads_kv, longest, dim = total.shape
        index = ((self._along(0, n) * heads_kv + self._along(1, heads_kv)) * longest + keys.positions).flatten()
        add_in_order(total.view(-1, dim), index, rows.masked_fill_(keys.is_unused[..., None], 0).reshape(-1, dim))

    def by_kv_head(self, tensor: Tensor) -> Tensor:
        """[n, heads, queries, x] -> [n, heads_kv, queries, its heads, x], so that they share each gathered key."""
        return tensor.unflatten(1, (self._problem.heads_kv, -1)).transpose(2, 3)

    def by_head(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(2, 3).flatten(1, 2)

    def mask_index(self, queries: Index, keys: _Keys) -> tuple[Any, ...]:
        assert self._mask is not None
        sequences, heads = self._sequences.view(-1, 1, 1, 1), self._along(1, self._problem.heads)
        index = sequences, heads, self._positions[queries].view(1, 1, -1, 1), self._positions_of(keys)
        return tuple(self._along(0, 1) if size == 1 else x for size, x in zip(self._mask.shape, index, strict=True))

    def add_to_mask_gradient(self, total: Tensor, queries: Index, keys: _Keys, dscores: Tensor) -> None:
        index = self.mask_index(queries, keys)
        offsets: Any = sum(x * stride for x, stride in zip(index, total.stride(), strict=True))
        add_in_order(total.view(-1), offsets.flatten(), dscores.sum_to_size(offsets.shape).flatten())

    def _keys_for(self, queries: slice) -> Iterator[_Keys]:
        problem, kv = self._problem, self._group.kv
        length = kv.longest if kv.lens is None else kv.lens[:, None, None, None]
        for part in () if problem.is_empty or not kv.longest else blocks(0, self._lists.shape[3], self._width):
            positions = self._lists[:, :, queries, part].long()
            distance = positions - (self._positions[queries, None] + self._shift)
            is_unused = (positions < 0) | (positions >= length)
            if problem.left != UNBOUNDED:
                is_unused |= distance < -problem.left
            if problem.right != UNBOUNDED:
                is_unused |= distance > problem.right
            yield _Keys(positions.masked_fill_(is_unused, 0), is_unused)

    def _out_of_reach(self, queries: slice, keys: _Keys) -> list[Tensor]:
        return [self._for_query_heads(keys.is_unused)]

    def _positions_of(self, keys: _Keys) -> Tensor:
        return self._for_query_heads(keys.positions)

    def _draw(self, queries: slice, keys: _Keys) -> Tensor:
        return self._dropout.factors(queries, self._positions_of(keys), self._dtype)

    def _for_query_heads(self, tensor: Tensor) -> Tensor:
        lists = tensor.shape[1]
        return tensor if lists == 1 else tensor.repeat_interleave(self._problem.heads // lists, 1)

    def _along(self, axis: int, size: int) -> Tensor:
        return torch.arange(size, device=self._problem.device).view([-1 if each == axis else 1 for each in range(4)])


class InvariantListedTiles(ListedTiles, InvariantTiles):
    """The lists come sorted, with the unused entries last."""

    def _key_digits(self, keys: Any) -> Digits:
        return cut_rows(self.pick(self.key, keys), self._count, self._problem.dim)

    def _value_digits(self, keys: Any) -> Digits:
        return cut_rows(self.pick(self.value, keys), self._count, WIDTH)
