"""A workload's mask in the forms that peers take: a function, a dense tensor, and FlexAttention's lists of blocks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from unattn.bench.patterns import Visibility
from unattn.bench.workloads import Case

_ROWS_AT_ONCE = 256


def visibility_of(case: Case) -> Visibility | None:
    """Which keys each query sees; None if it sees all."""
    first, second = _by_band_and_lengths(case), case.pattern.visibility
    if first is None or second is None:
        return first or second
    return lambda row, head, i, j: first(row, head, i, j) & second(row, head, i, j)


def all_indices(case: Case) -> tuple[Tensor, ...]:
    """Every batch row, head, query token and key token, each along its own of four axes."""
    w = case.workload
    return tuple(
        torch.arange(size, device=case.query.device).view([-1 if axis == own else 1 for axis in range(4)])
        for own, size in enumerate((w.batch, w.heads, w.seq_q, w.seq_kv))
    )


def dense_mask(case: Case, visibility: Visibility) -> Tensor:
    """It has one batch row, or one head, where they are all alike."""
    return torch.cat(list(_strips(case, visibility, _ROWS_AT_ONCE)), 2)


def block_mask(case: Case, visibility: Visibility, size: int) -> Any:
    """What `create_block_mask` gives, but without its ten bytes for every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    counts = []
    for strip in _strips(case, visibility, size):
        padded = F.pad(strip, (0, -strip.shape[3] % size))
        counts.append(reduce(padded, "b h i (block j) -> b h 1 block", "sum", j=size))
    visible = torch.cat(counts, 2)
    partial, full = _as_lists((visible > 0) & (visible < size * size)), _as_lists(visible == size * size)
    lengths = case.workload.seq_q, case.workload.seq_kv
    return BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=size, mask_mod=visibility, seq_lengths=lengths)


def _as_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int().contiguous()


def _strips(case: Case, visibility: Visibility, height: int) -> Iterator[Tensor]:
    row, head, i, j = all_indices(case)
    for queries in i.split(height, 2):
        yield visibility(row, head, queries, j).expand(-1, -1, queries.shape[2], j.shape[3])


def _by_band_and_lengths(case: Case) -> Visibility | None:
    w, key_lens, (left, right) = case.workload, case.key_lens, case.workload.band
    if (left, right) == (-1, -1) and not (w.lens_q or w.key_lens):
        return None
    q_sequence, kv_sequence = _sequence_of_tokens(case.offsets_q), _sequence_of_tokens(case.offsets_kv)
    seq_q, shift = w.seq_q, w.seq_kv - w.seq_q
    shifts: Tensor | None = None  # of each query's diagonal, where packed sequences differ in it
    if case.offsets_q is not None and case.offsets_kv is not None and w.lens_q != w.lens_kv:
        shifts = (case.offsets_kv - case.offsets_q)[1:][q_sequence]

    def visibility(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if key_lens is None:
            diagonal, visible = i + (shift if shifts is None else shifts[i]), j >= 0
        else:
            diagonal, visible = i + key_lens[row] - seq_q, j < key_lens[row]
        if q_sequence is not None and kv_sequence is not None:
            visible = visible & (q_sequence[i] == kv_sequence[j])
        if left != -1:
            visible = visible & (j >= diagonal - left)
        return visible if right == -1 else visible & (j <= diagonal + right)

    return visibility


def _sequence_of_tokens(offsets: Tensor | None) -> Tensor | None:
    return None if offsets is None else torch.repeat_interleave(offsets.diff())
