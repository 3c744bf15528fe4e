"""One kernel call, on a block from each of some sequences: its Problem, and its part of the rank's inputs."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unattn.distributed.blocks import Block
from unattn.distributed.rows import Constant, Rows, enumerate_runs
from unattn.distributed.sharding import Segment
from unattn.mods.mods import Mods, mods_of
from unattn.mods.reindex import indices_read, reindexed
from unattn.problem import UNBOUNDED, Inputs, Mask, Problem, Side


class BlockCall:
    """`whole` is the rank's Problem. Its float8 tensors are held as bytes.

    Sinks go to the diagonal blocks, which count each query once. So do the slopes of ALiBi, because a kernel measures
    distance from its own diagonal. In any other block, a distance is the query's to the nearest key plus that key's to
    the key in question. The first part shifts the LSE, and the second is a mask on the keys.

    Score and mask functions look their indices up in tables, which follow their own captures.
    """

    def __init__(self, blocks: dict[int, Block], first_queries: list[int]) -> None:
        """Both are by sequence. A block counts its queries' positions from their sequence's `first_queries`."""
        is_packed = len(first_queries) > 1
        batch = list(blocks.values())
        self._window, self.is_diagonal = batch[0].window, batch[0].is_diagonal
        self._sequences = Rows(range(sequence, sequence + 1) for sequence in blocks) if is_packed else None
        self.queries = Rows(segment.rows for block in batch for segment in block.queries)
        self.keys = Rows(segment.rows for block in batch for segment in block.keys)
        self._columns = Rows(segment.positions for segment in batch[0].keys)  # calls with a mask have one block
        self._q_lens = q_lens = [_count(block.queries) for block in batch]
        self._kv_lens = kv_lens = [_count(block.keys) for block in batch]
        self._q_offsets, self._kv_offsets = Constant(lambda: _offsets(q_lens)), Constant(lambda: _offsets(kv_lens))
        self._block_of_query = Constant(lambda: torch.repeat_interleave(torch.tensor(q_lens, device="cpu")))
        self._query_distances = Constant(lambda: torch.cat([_distances(block, block.queries) for block in batch]))
        self._key_distances = Constant(lambda: pad_sequence([_distances(block, block.keys) for block in batch], True))
        self._tables = {
            ("b",): Constant(lambda: torch.tensor(list(blocks), dtype=torch.int32, device="cpu")),
            ("b",) * (len(batch) > 1) + ("q",): Constant(
                lambda: _positions([(block.queries, first_queries[number]) for number, block in blocks.items()])
            ),
            ("b",) * (len(batch) > 1) + ("kv",): Constant(lambda: _positions([(block.keys, 0) for block in batch])),
        }

    def problem(self, whole: Problem) -> Problem:
        batch, (left, right, bottom_right) = whole.q.batch, self._window
        is_batched = len(self._q_lens) > 1
        sequences = len(self._q_lens) if is_batched else batch
        q, kv = (
            Side("packed" if is_batched else "dense", batch, sum(lens), max(lens))
            for lens in (self._q_lens, self._kv_lens)
        )
        mask = whole.mask
        if mask is not None:
            rows, columns = mask.shape[2:]
            mask = Mask(mask.dtype, (*mask.shape[:2], min(rows, q.longest), min(columns, kv.longest)))
        if whole.alibi and not self.is_diagonal:
            rows = q.longest if needs_true_scores(whole) else 1 if mask is None else mask.shape[2]
            dtype = whole.lse_dtype if mask is None else torch.promote_types(mask.dtype, whole.lse_dtype)
            mask = Mask(dtype, (sequences, whole.heads, rows, kv.longest))
        mods = whole.mods
        if mods is not None:
            mods = mods_of(reindexed(mods.tape, self._lookups(mods)), mods.score_dtype, mods.differentiated)
        farthest_left, farthest_right = (kv.longest, q.longest) if bottom_right else (q.longest, kv.longest)
        return whole._replace(
            sequences=sequences,
            q=q,
            kv=kv,
            left=left if left < farthest_left - 1 else UNBOUNDED,
            right=right if right < farthest_right - 1 else UNBOUNDED,
            bottom_right=bottom_right,
            equal_lengths=self._q_lens == self._kv_lens,
            mask=mask,
            alibi=whole.alibi and self.is_diagonal,
            sinks=whole.sinks and self.is_diagonal,
            mods=mods,
            needs_lse=True,
            may_sync=not is_batched or whole.device.type == "cpu",
        )

    def inputs(self, whole: Problem, held: Inputs, key: Tensor, value: Tensor) -> tuple[Inputs, Tensor | None]:
        """Also returns what must be added to the kernel's LSE, if anything."""
        device, is_batched = whole.device, len(self._q_lens) > 1
        mask = None if held.mask is None else self._mask_block(held.mask)
        slopes, lse_shift = self._by_sequence(held.alibi), None
        if slopes is not None and not self.is_diagonal:
            bias = -slopes[:, :, None, None] * self._key_distances.on(device)[:, None, None]
            by_query = slopes[self._block_of_query.on(device)].T[None] if is_batched else slopes[:, :, None]
            slopes, lse_shift = None, -by_query * self._query_distances.on(device)
            if needs_true_scores(whole):
                bias, lse_shift = bias + lse_shift[..., None], None
            if mask is not None:
                bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
            mask = bias
        tables = [self._tables[lookup].on(device) for lookup in self._lookups(whole.mods)] if whole.mods else []
        inputs = held._replace(
            captures=(*(held.captures or ()), *tables) or None,
            query=self.queries.take(held.query, 1).view(whole.dtype),
            key=self.keys.take(key, 1).view(whole.key_dtype),
            value=self.keys.take(value, 1).view(whole.value_dtype),
            mask=mask,
            sinks=held.sinks if self.is_diagonal else None,
            alibi=slopes,
            q_offsets=self._q_offsets.on(device) if is_batched else None,
            kv_offsets=self._kv_offsets.on(device) if is_batched else None,
            q_descale=self._by_sequence(held.q_descale),
            k_descale=self._by_sequence(held.k_descale),
            v_descale=self._by_sequence(held.v_descale),
        )
        return inputs, lse_shift

    def add_mask_gradient(self, total: Tensor, part: Tensor) -> None:
        rows = total if total.shape[2] == 1 else self.queries.take(total, 2)
        if total.shape[3] == 1:
            rows.add_(part.sum_to_size(rows.shape))
        else:
            self._columns.add(rows, 3, part.sum_to_size(*rows.shape[:3], self._columns.count))

    def _lookups(self, mods: Mods) -> tuple[tuple[str, ...], ...]:
        read = indices_read(mods.tape) - ({"b"} if self._sequences is None else set())
        return tuple(lookup for lookup in self._tables if lookup[-1] in read)

    def _mask_block(self, mask: Tensor) -> Tensor:
        rows = mask if mask.shape[2] == 1 else self.queries.take(mask, 2)
        return rows if mask.shape[3] == 1 else self._columns.take(rows, 3)

    def _by_sequence(self, tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or self._sequences is None else self._sequences.take(tensor, 0)


def needs_true_scores(whole: Problem) -> bool:
    """If so, no part of ALiBi can wait until the kernel has run."""
    return whole.max_logit or bool(whole.mods and whole.mods.score)


def _positions(blocks: list[tuple[tuple[Segment, ...], int]]) -> Tensor:
    """From each block's segments and origin. It has an axis of blocks only if there are several."""
    rows = [enumerate_runs(segment.positions for segment in segments) - origin for segments, origin in blocks]
    return (pad_sequence(rows, True) if len(rows) > 1 else rows[0]).int()


def _count(segments: Iterable[Segment]) -> int:
    return sum(segment.stop - segment.start for segment in segments)


def _offsets(lens: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lens)], dtype=torch.int32, device="cpu")


def _distances(block: Block, segments: Iterable[Segment]) -> Tensor:
    """From the key that is nearest to the block's queries."""
    first, last = min(keys.start for keys in block.keys), max(keys.stop for keys in block.keys) - 1
    nearest = first if first > block.queries[0].start else last
    return (enumerate_runs(segment.positions for segment in segments) - nearest).abs()
