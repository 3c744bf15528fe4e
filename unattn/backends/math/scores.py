"""The scores of one group of sequences, a tile at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.backends.math.dropout import DropoutSource
from unattn.backends.math.groups import Group, Tokens, tile_shape
from unattn.backends.math.mods import TileMods
from unattn.problem import UNBOUNDED, Inputs, Problem
from unattn.tokens import keys_seen

Index = slice | Tensor  # picks tokens, each at most once


class ScoreTile(NamedTuple):
    keys: Any  # an Index, or whatever else the tiles' own `pick` takes
    scores: Tensor  # [n, heads, queries, keys], -inf where hidden; the caller may overwrite it
    tanh: Tensor | None  # of the softcap, for its derivative
    dropout: Tensor | None  # what multiplies each probability
    mods: TileMods | None = None


class ScoreTiles:
    """Holds a group's query, key and value as [n, heads, length, dim], in the dtype of the arithmetic."""

    def __init__(
        self, problem: Problem, inputs: Inputs, group: Group, dtype: torch.dtype, dropout: DropoutSource
    ) -> None:
        self._problem, self._group, self._dtype, self._mask = problem, group, dtype, inputs.mask
        self.scaled_query = self._load(group.q, inputs.query, inputs.q_descale).mul_(problem.scale)
        (self.key, self.value), self.dim_v = self._hold_cache(inputs), problem.dim_v
        self._height, self._width = self._tile_shape()
        self._slopes = None if inputs.alibi is None else inputs.alibi[group.members, :, None, None].to(dtype)

        # How far right of the top-left diagonal each sequence's own lies, and bounds on that.
        self._shifts = group.shifts if problem.bottom_right and not problem.equal_lengths else (0, 0)
        self._shift: Tensor | int = self._shifts[0]
        if self._shifts[0] != self._shifts[1]:
            self._shift = _lengths(group.kv) - _lengths(group.q)

        self._dropout: Any = None
        self._captures = inputs.captures or ()
        if problem.dropout_p:
            assert inputs.seed is not None
            self._dropout = dropout(problem.dropout_p, inputs.seed, self._sequences, problem.heads)

    @functools.cached_property
    def _sequences(self) -> Tensor:
        return torch.arange(self._problem.sequences, device=self._problem.device)[self._group.members]

    @functools.cached_property
    def _positions(self) -> Tensor:
        return torch.arange(max(self._group.q.longest, self._group.kv.longest), device=self._problem.device)

    def _tile_shape(self) -> tuple[int, int]:
        return tile_shape(self._problem, self._group)

    def _hold_cache(self, inputs: Inputs) -> tuple[Any, Any]:
        problem, group = self._problem, self._group
        key, value = self.hold(inputs.key, inputs.k_descale), self.hold(inputs.value, inputs.v_descale)
        if problem.may_have_unseen_pages:  # a hidden NaN would still spoil the product of weights and values
            (first, end), keys = keys_seen(problem, inputs), self._positions[: group.kv.longest]
            is_unseen = (keys < first[group.members]) | (keys >= end[group.members])
            value.masked_fill_(is_unseen[:, None, :, None], 0)
        return key, value

    def hold(self, stored: Tensor, descale: Tensor | None = None) -> Any:
        """Keys, values or their tangents, in the form that `pick` takes."""
        return self._load(self._group.kv, stored, descale)

    def pick(self, held: Any, keys: Any) -> Tensor:
        """A tile's rows, whose leading axes are those of `by_kv_head`."""
        return held[:, :, keys]

    def zero_gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the scaled query, key and value."""
        problem, query = self._problem, self.scaled_query
        rows = (self._group.size, problem.heads_kv, self._group.kv.longest)
        return torch.zeros_like(query), query.new_zeros((*rows, problem.dim)), query.new_zeros((*rows, problem.dim_v))

    def add_to_rows(self, total: Tensor, keys: Any, rows: Tensor) -> None:
        """The transpose of `pick`, into a gradient of key or value."""
        total[:, :, keys] += rows

    def _load(self, tokens: Tokens, stored: Tensor, descale: Tensor | None) -> Tensor:
        rows = tokens.gather(stored, self._dtype)
        if descale is not None:
            rows.unflatten(1, (self._problem.heads_kv, -1)).mul_(descale[self._group.members, :, None, None, None])
        return rows

    def by_query_block(self) -> Iterator[tuple[Index, Iterator[ScoreTile]]]:
        """Each block of queries, with the tiles in which it may see a key."""
        for queries in blocks(0, self._group.q.longest, self._height):
            yield queries, self._visible_to(queries)

    def by_kv_head(self, tensor: Tensor) -> Tensor:
        """[n, heads, queries, x] -> [n, heads_kv, queries of all its heads, x], so that keys need no repeating."""
        return tensor.reshape(self._group.size, self._problem.heads_kv, -1, tensor.shape[-1])

    def by_head(self, tensor: Tensor) -> Tensor:
        return tensor.view(self._group.size, self._problem.heads, -1, tensor.shape[-1])

    def total(self, weights: Tensor) -> Tensor:
        return weights.sum(-1, keepdim=True)

    def weighted_values(self, weights: Tensor, keys: Any) -> Tensor:
        return self.by_head(self.by_kv_head(weights) @ self.pick(self.value, keys))

    def mask_index(self, queries: Index, keys: Any) -> tuple[Any, ...]:
        """Picks a tile from the mask or its gradient, leaving the axes that broadcast."""
        assert self._mask is not None
        index = (self._group.members, slice(None), queries, keys)
        return tuple(slice(None) if size == 1 else part for size, part in zip(self._mask.shape, index, strict=True))

    def add_to_mask_gradient(self, total: Tensor, queries: Index, keys: Any, dscores: Tensor) -> None:
        index = self.mask_index(queries, keys)
        so_far = total[index]
        total[index] = so_far + dscores.sum_to_size(so_far.shape)

    def _visible_to(self, queries: slice) -> Iterator[ScoreTile]:
        problem = self._problem
        query = self.by_kv_head(self.scaled_query[:, :, queries])
        for keys in self._keys_for(queries):
            mask = None if self._mask is None else self._mask[self.mask_index(queries, keys)]
            mods = self._mods_of(queries, keys)
            hidden = self._hidden(queries, keys, mask, mods)
            # Only a CPU can look at the mask without waiting.
            if (mask is not None or mods) and query.is_cpu and hidden is not None and hidden.all():
                continue
            scores, tanh = self.by_head(self._products(query, keys)), None
            if problem.softcap:
                tanh = scores.div_(problem.softcap).tanh_()
                scores = tanh * problem.softcap
            if self._slopes is not None:
                self._add_alibi(scores, self._slopes, self._distance(queries, keys).abs().to(self._dtype))
            if mask is not None and mask.dtype != torch.bool:
                scores.add_(mask)
            if mods is not None:
                scores = mods.modify(scores)
            if hidden is not None:
                scores.masked_fill_(hidden, -math.inf)
            yield ScoreTile(keys, scores, tanh, self._dropout and self._draw(queries, keys), mods)

    def _keys_for(self, queries: slice) -> Iterator[Any]:
        problem, first, end = self._problem, 0, self._group.kv.longest
        if problem.left != UNBOUNDED:
            first = max(first, queries.start + self._shifts[0] - problem.left)
        if problem.right != UNBOUNDED:
            end = min(end, queries.stop + self._shifts[1] + problem.right)
        return self._key_blocks(first, end)

    def _draw(self, queries: slice, keys: Any) -> Tensor:
        return self._dropout.factors(queries, keys, self._dtype)

    def _positions_of(self, keys: Any) -> Tensor:
        return self._positions[keys]

    def _key_blocks(self, first: int, end: int) -> Iterator[slice]:
        return blocks(first, end, self._width)

    def _products(self, query: Tensor, keys: Any) -> Tensor:
        return query @ self.pick(self.key, keys).mT

    def _add_alibi(self, scores: Tensor, slopes: Tensor, distance: Tensor) -> None:
        scores.addcmul_(slopes, distance, value=-1)

    def _mods_of(self, queries: slice, keys: slice) -> TileMods | None:
        if self._problem.mods is None:
            return None
        heads = torch.arange(self._problem.heads, device=self._problem.device)
        indices = self._sequences, heads, self._positions[queries], self._positions_of(keys)
        return TileMods(self._problem.mods, self._captures, *indices, is_invariant=self._problem.batch_invariant)

    def _distance(self, queries: slice, keys: slice) -> Tensor:
        """How far right of the diagonal each key lies."""
        return self._positions_of(keys) - (self._positions[queries, None] + self._shift)

    def _hidden(self, queries: slice, keys: Any, mask: Tensor | None, mods: TileMods | None) -> Tensor | None:
        """What broadcasts to the tile and is True where a key is hidden; None if all are certainly visible."""
        reasons = self._out_of_reach(queries, keys)
        if mask is not None:
            reasons.append(~mask if mask.dtype == torch.bool else mask == -math.inf)
        if mods is not None and (by_function := mods.hidden()) is not None:
            reasons.append(by_function)
        return functools.reduce(torch.logical_or, reasons) if reasons else None

    def _out_of_reach(self, queries: slice, keys: Any) -> list[Tensor]:
        """The pairs that lie outside the band or the sequence."""
        problem, q, kv = self._problem, self._group.q, self._group.kv
        reasons = []
        if problem.left != UNBOUNDED and keys.start - (queries.stop - 1) - self._shifts[1] < -problem.left:
            reasons.append(self._distance(queries, keys) < -problem.left)
        if problem.right != UNBOUNDED and keys.stop - 1 - queries.start - self._shifts[0] > problem.right:
            reasons.append(self._distance(queries, keys) > problem.right)
        if q.outside is not None and queries.stop > q.shortest:
            reasons.append(q.outside[:, None, queries, None])
        if kv.outside is not None and keys.stop > kv.shortest:
            reasons.append(kv.outside[:, None, None, keys])
        return reasons


def probabilities(exponents: Tensor) -> Tensor:
    # Among huge scores, the rounded LSE can fall far below the largest.
    return exponents.clamp_(max=0).exp_()


def _lengths(tokens: Tokens) -> Tensor | int:
    return tokens.longest if tokens.lens is None else tokens.lens[:, None, None, None]


def blocks(first: int, end: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, end)) for start in range(first, end, size))
