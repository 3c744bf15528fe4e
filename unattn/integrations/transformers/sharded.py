"""A batch whose rows are spread over the ranks: finds its documents and padding, and attends within them."""

import functools
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.distributed.context import ContextParallel
from unattn.distributed.documents import DocumentShards
from unattn.distributed.sharding import Sharding
from unattn.integrations.layers import attend_with_options


class ShardedBatch:
    """Every rank reads the whole rows, so all of them plan alike and raise alike."""

    def __init__(self, cp: ContextParallel, positions: Tensor, padding: Tensor | None) -> None:
        self._cp, self.shape = cp, tuple(positions.shape)
        keep = torch.ones_like(positions) if padding is None else padding.to(positions.device) != 0
        positions, keep = cp.unshard(torch.stack([positions.long(), keep.long()]), 2).cpu()
        keep, link = keep.bool(), cp._joined()
        rows = [_find_lengths(row[kept]) for row, kept in zip(positions, keep, strict=True)]
        self.tokens, self.highest = positions.shape[1], int(positions.max())
        self.has_holes = bool(((keep[:, 1:] & ~keep[:, :-1]).sum(1) + keep[:, 0] > 1).any())
        self._documents: DocumentShards | None = None
        if all(len(row) <= 1 for row in rows) and (keep[:, :-1] >= keep[:, 1:]).all():
            lengths = [sum(row) for row in rows]
            self._lengths: dict[str, Any] = {"seqlens_Q": lengths[:1] if len(set(lengths)) == 1 else lengths}
        else:
            lengths = [length for row in rows for length in row]
            self._lengths = {"seqlens": lengths}
            whole = Sharding((self.tokens,), link.size, is_contiguous=cp._is_contiguous)
            self._documents = DocumentShards(link, whole, keep, whole._replace(lengths=tuple(lengths)))

    @_torch.not_compiled
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Takes and returns [B, S, H, D]."""
        attend = functools.partial(attend_with_options, self._cp.attention, **self._lengths, **options)
        if self._documents is None:
            return attend(query, key, value)
        query, key, value = map(self._documents.pack, (query, key, value))
        return self._documents.unpack(attend(query, key, value))


def _find_lengths(positions: Tensor) -> list[int]:
    """Zeros at the end may be `shard`'s padding, so each stands alone, and they do not count as the lowest value."""
    used = int(positions.nonzero()[-1]) + 1 if positions.any() else 0
    alone = [1] * (len(positions) - used)
    if not used:
        return alone
    positions = positions[:used]
    starts = positions == positions.min()
    starts[0] = True
    if ((positions.diff() != 1) & ~starts[1:]).any():
        raise ValueError(
            "position_ids must count up by one within each document once the ranks' shards are put together. Make "
            "them for the whole row, and pass them and the other inputs through cp.shard, without seqlens"
        )
    return starts.cumsum(0).bincount()[1:].tolist() + alone
