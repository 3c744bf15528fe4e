"""The tangent pass and the second-order pass, for one group of sequences.

With `t` for a tangent, P for the probabilities, L for the LSE, and sums along a row:

    tL = sum(P * tS)        tP = P * (tS - tL)        tO = tP V + P tV

The second-order pass is the tangent of the backward pass, with the gradients of O and L held fixed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unattn.backends.math.groups import Group
from unattn.backends.math.scores import Index, ScoreTile, ScoreTiles, probabilities
from unattn.problem import Problem, Tangents


class TangentTiles:
    """Holds a group's tangents as `ScoreTiles` holds its inputs, and finds those of its output and LSE."""

    def __init__(
        self, problem: Problem, group: Group, tiles: ScoreTiles, tangents: Tangents, out: Tensor, lse: Tensor,
        sinks: Tensor | None,
    ) -> None:  # fmt: skip
        self._tiles, self._given, self._softcap, self._primal_out = tiles, tangents, problem.softcap, out
        query, rows = tiles.scaled_query, (problem.kv.batch, problem.kv.tokens, problem.heads_kv)
        self._query = torch.zeros_like(query) if tangents.query is None else group.q.gather(tangents.query, query.dtype)
        self._query.mul_(problem.scale)
        self._key, self._value = (
            tiles.hold(query.new_zeros(()).expand(*rows, dim) if tangent is None else tangent)
            for tangent, dim in ((tangents.key, problem.dim), (tangents.value, problem.dim_v))
        )
        self.is_empty = lse == -math.inf
        self._primal_lse = lse.masked_fill(self.is_empty, math.inf)
        self._sink_weights = None if sinks is None else probabilities(sinks[:, None, None] - self._primal_lse)
        self._sinks = 0.0 if tangents.sinks is None else tangents.sinks[:, None, None]
        self.out, self.lse = self._push_forward()

    def _push_forward(self) -> tuple[Tensor, Tensor]:
        tiles, out = self._tiles, torch.zeros_like(self._primal_out)
        lse = torch.zeros_like(self._primal_lse) if self._sink_weights is None else self._sink_weights * self._sinks
        for queries, visible in tiles.by_query_block():
            for tile in visible:
                weights, *_, t_scores = self._weights_and_tangents(queries, tile)
                moved = t_scores.mul_(weights)
                lse[:, :, queries] += tiles.total(moved)
                if tile.dropout is not None:
                    moved, weights = moved.mul_(tile.dropout), weights.mul_(tile.dropout)
                by_values = tiles.by_head(tiles.by_kv_head(weights) @ tiles.pick(self._value, tile.keys))
                out[:, :, queries] += by_values.add_(tiles.weighted_values(moved, tile.keys))
        return out.addcmul_(lse, self._primal_out, value=-1), lse

    def _weights_and_tangents(self, queries: Index, tile: ScoreTile) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The probabilities, then the tangents of the dot products, of what `score_mod` is given, and of the scores."""
        tiles, keys = self._tiles, tile.keys
        weights = probabilities(tile.scores.sub_(self._primal_lse[:, :, queries]))
        t_products = tiles.by_kv_head(self._query[:, :, queries]) @ tiles.pick(tiles.key, keys).mT
        t_products += tiles.by_kv_head(tiles.scaled_query[:, :, queries]) @ tiles.pick(self._key, keys).mT
        t_biased = t_products = tiles.by_head(t_products)
        if tile.tanh is not None:
            t_biased = t_biased * (1 - tile.tanh.square())
        if self._given.mask is not None:
            t_biased = t_biased + self._given.mask[tiles.mask_index(queries, keys)].to(t_biased.dtype)
        counts = weights != 0  # the tangent of a hidden score may be anything
        t_scores = t_biased if tile.mods is None else tile.mods.tangent(t_biased, self._given.captures, counts)
        return weights, t_products, t_biased, torch.where(counts, t_scores, 0)

    def second_order(
        self, dout: Tensor, dlse: Tensor | None, t_dmask: Tensor | None, t_dsinks: Tensor | None,
        t_dcaptures: Sequence[Tensor | None],
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """The tangents of the gradients of the scaled query, key and value. Adds to the other three in place."""
        tiles = self._tiles
        delta, t_delta = ((dout * out).sum(-1, keepdim=True) for out in (self._primal_out, self.out))
        if dlse is not None:
            delta -= dlse
        if self._sink_weights is not None and t_dsinks is not None:
            t_dsinks -= (self._sink_weights * ((self._sinks - self.lse) * delta + t_delta)).sum((0, 2, 3))
        t_dq, t_dk, t_dv = tiles.zero_gradients()
        for queries, visible in tiles.by_query_block():
            query, t_query, block_dout = (
                tiles.by_kv_head(x[:, :, queries]) for x in (tiles.scaled_query, self._query, dout)
            )
            for tile in visible:
                keys, _, tanh, dropout, mods = tile
                weights, t_products, t_biased, t_scores = self._weights_and_tangents(queries, tile)
                t_weights = t_scores.sub_(self.lse[:, :, queries]).mul_(weights)
                t_kept = t_weights if dropout is None else t_weights * dropout
                tiles.add_to_rows(t_dv, keys, tiles.by_kv_head(t_kept).mT @ block_dout)
                pull, t_pull = (tiles.by_head(block_dout @ tiles.pick(x, keys).mT) for x in (tiles.value, self._value))
                if dropout is not None:
                    pull, t_pull = pull.mul_(dropout), t_pull.mul_(dropout)
                pull -= delta[:, :, queries]
                t_dscores = t_pull.sub_(t_delta[:, :, queries]).mul_(weights).addcmul_(t_weights, pull)
                dscores = pull.mul_(weights)
                if mods is not None:
                    dscores, t_dscores = mods.second_order(
                        dscores, t_dscores, t_biased, self._given.captures, weights != 0, t_dcaptures
                    )
                if t_dmask is not None:
                    tiles.add_to_mask_gradient(t_dmask, queries, keys, t_dscores)
                if tanh is not None:
                    slope = 1 - tanh.square()
                    t_dscores.addcmul_(dscores * tanh, t_products, value=-2 / self._softcap).mul_(slope)
                    dscores.mul_(slope)
                dscores, t_dscores = tiles.by_kv_head(dscores), tiles.by_kv_head(t_dscores)
                t_dq[:, :, queries] += tiles.by_head(
                    t_dscores @ tiles.pick(tiles.key, keys) + dscores @ tiles.pick(self._key, keys)
                )
                tiles.add_to_rows(t_dk, keys, t_dscores.mT @ query + dscores.mT @ t_query)
        return t_dq, t_dk, t_dv
