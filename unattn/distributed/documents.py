"""Moves tokens between the shards of whole rows and the shards of the documents in them, which the ring needs."""

import functools

import torch
from torch import Tensor

from unattn.distributed.link import Link, Messages
from unattn.distributed.moves import Moved
from unattn.distributed.rows import Constant
from unattn.distributed.sharding import Sharding, rows_in_shards


class _Side:
    """Where the tokens lie at one end of the move, for this rank."""

    def __init__(self, link: Link, places: Tensor, rows: int, peers: Tensor) -> None:
        """`places` counts through all ranks' `rows`. `peers` is the rank that holds each token at the other end."""
        is_own = places // rows == link.rank
        peers, order = peers[is_own].sort(stable=True)
        index = places[is_own][order] % rows
        self.rows, self.index = rows, Constant(lambda: index)
        self.counts: list[int] = peers.bincount(minlength=link.size).tolist()


class DocumentShards:
    """`keep` is [batch, whole tokens], on the host. The tokens that it marks make up `documents`, row after row."""

    def __init__(self, link: Link, rows: Sharding, keep: Tensor, documents: Sharding) -> None:
        ranks, self._link, self._shape = range(link.size), link, (len(keep), rows.shard_tokens)
        before, after = len(keep) * rows.shard_tokens, documents.shard_tokens
        places = torch.arange(link.size * before, device="cpu").view(link.size, *self._shape)
        source = rows_in_shards(rows, ranks).take(places.movedim(0, 1).flatten(1), 1)[keep]
        target = rows_in_shards(documents, ranks).take(torch.arange(link.size * after, device="cpu"), 0)
        by_row, by_document = _Side(link, source, before, target // after), _Side(link, target, after, source // before)
        self._there = functools.partial(self._move, by_row, by_document)
        self._back = functools.partial(self._move, by_document, by_row)

    def pack(self, shard: Tensor) -> Tensor:
        """From [batch, tokens, ...] to one packed row."""
        return Moved.apply(shard.flatten(0, 1), self._there, self._back)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Tokens that are not kept get zeros."""
        return Moved.apply(packed[0], self._back, self._there).unflatten(0, self._shape)

    def _move(self, source: _Side, target: _Side, tokens: Tensor) -> Tensor:
        parts = tokens.index_select(0, source.index.on(tokens.device)).split(source.counts)
        (received,) = self._link.exchange(Messages(list(enumerate(parts)), list(enumerate(target.counts)))).wait()
        moved = tokens.new_zeros(target.rows, *tokens.shape[1:])
        moved[target.index.on(tokens.device)] = received
        return moved
