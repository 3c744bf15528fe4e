"""Differentiable moves of tokens between the whole, the shards, and a Ulysses group."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.distributed.link import Link, Messages
from unattn.distributed.rows import Rows
from unattn.distributed.sharding import Sharding, rows_in_shards, rows_in_whole

Move = Callable[[Tensor], Tensor]


class Packing(NamedTuple):
    """How a tensor is narrowed for the wire, and widened on arrival. Its gradient travels as it is."""

    pack: Move
    unpack: Move


class Moved(torch.autograd.Function):
    """A move, whose gradient goes the way `back`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, back: Move) -> Tensor:
        ctx.moves = (back, there)
        return there(tensor).detach()  # autograd forbids in-place edits of a view that was made in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Moved.apply(grad, *ctx.moves), None, None


class Shards:
    """Moves along axis `dim` between the whole and this rank's shard."""

    def __init__(self, link: Link, sharding: Sharding, dim: int) -> None:
        self._link, self._sharding, self._dim = link, sharding, dim
        self._in_whole = rows_in_whole(sharding, link.rank)
        self._in_shard = rows_in_shards(sharding, range(link.rank, link.rank + 1))

    def shard(self, whole: Tensor) -> Tensor:
        return Moved.apply(whole, self.cut, self.place)

    def unshard(self, shard: Tensor) -> Tensor:
        return Moved.apply(shard, self.gather, self.cut)

    def replicate(self, shard: Tensor) -> Tensor:
        """As `unshard`, where each rank's gradient of the whole is only a share."""
        return Moved.apply(shard, self.gather, self.sum_and_cut)

    def sum_and_cut(self, share: Tensor) -> Tensor:
        return self.cut(self._link.gather(share).sum(0, dtype=share.dtype))

    def cut(self, whole: Tensor) -> Tensor:
        return self._in_shard.spread(self._in_whole.take(whole, self._dim), self._dim, self._sharding.shard_tokens)

    def place(self, shard: Tensor) -> Tensor:
        return self._in_whole.spread(self._in_shard.take(shard, self._dim), self._dim, sum(self._sharding.lengths))

    def gather(self, shard: Tensor) -> Tensor:
        shards = self._link.gather(shard).movedim(0, self._dim).flatten(self._dim, self._dim + 1)
        return rows_in_shards(self._sharding, range(self._link.size)).take(shards, self._dim).contiguous()


def describe_unshard(shard: Tensor, dim: int, sharding: Sharding) -> str:
    """All that the ranks must agree on."""
    return f"unshard of {tuple(shard.shape)} in {shard.dtype} along {dim}, {sharding}"


class UlyssesGroup:
    """Moves [batch, tokens, heads, x] between a shard, and a share of the heads for all the group's real tokens.

    A group of one only drops its padding and restores it.
    """

    def __init__(self, link: Link, sharding: Sharding, members: range) -> None:
        self._link, self._size, self._tokens = link, len(members), sharding.shard_tokens
        self._real = rows_in_shards(sharding, members)
        # Whose each message is: as the shards hold them, and as the group's tokens do.
        self._by_member = self._by_position = list(members)
        if len(sharding.lengths) == 1 and not sharding.is_contiguous:
            # With a message for each chunk, they land in order and need no sorting. Packed chunks are too many.
            self._by_member, self._by_position = sorted(2 * list(members)), [*members, *reversed(members)]
            self._real = Rows([range(self._real.count)])
        self.real_tokens = self._real.count
        self._is_idle = self._size == 1 and self._real.covers(self._tokens)

    def join(self, shard: Tensor, packing: Packing | None = None) -> Tensor:
        if packing is not None and self._size > 1:
            return Moved.apply(shard, lambda x: packing.unpack(self._join(packing.pack(x))), self._leave)
        return shard if self._is_idle else Moved.apply(shard, self._join, self._leave)

    def leave(self, joined: Tensor, padding: float = 0) -> Tensor:
        return joined if self._is_idle else Moved.apply(joined, lambda x: self._leave(x, padding), self._join)

    def _join(self, shard: Tensor) -> Tensor:
        if self._size == 1:
            return self._real.take(shard, 1)
        parts = _swap_ends(shard.unflatten(2, (self._size, shard.shape[2] // self._size))).flatten(0, 1)
        return self._real.take(self._all_to_all(parts, self._by_member, self._by_position), 0).transpose(0, 1)

    def _leave(self, joined: Tensor, padding: float = 0) -> Tensor:
        if self._size == 1:
            return self._real.spread(joined, 1, self._tokens, padding)
        rows, count = joined.transpose(0, 1), self._size * self._tokens
        if not self._real.covers(count):
            rows = self._real.spread(rows, 0, count, padding)
        parts = self._all_to_all(rows, self._by_position, self._by_member)
        return _swap_ends(parts.unflatten(0, (self._size, self._tokens))).flatten(2, 3)

    def _all_to_all(self, rows: Tensor, readers: list[int], owners: list[int]) -> Tensor:
        """Sends equal parts of `rows` to the readers in turn, and returns the owners' parts."""
        count = len(rows) // len(readers)
        sends = list(zip(readers, rows.unflatten(0, (len(readers), count)), strict=True))
        return self._link.exchange(Messages(sends, [(owner, count) for owner in owners])).wait()[0]


def _swap_ends(tensor: Tensor) -> Tensor:
    """A contiguous copy with axes 0 and 2 swapped. torch copies element by element, so wider ones move faster."""
    steps = (*tensor.stride()[:-1], tensor.shape[-1], tensor.storage_offset())
    can_widen = (
        tensor.stride(-1) == 1 and not any(x * tensor.itemsize % 16 for x in steps) and not tensor.data_ptr() % 16
    )
    moved = tensor.detach().view(torch.complex128) if can_widen and tensor.numel() else tensor
    return moved.transpose(0, 2).clone(memory_format=torch.contiguous_format).view(tensor.dtype)
