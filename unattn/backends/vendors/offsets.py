"""Restates a call's offsets for kernels that cannot meet a sequence with an empty side. No token is copied."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.backends.common.gaps import Extents, key_extents, query_extents
from unattn.kernels.triton.utility import try_drop_keyless, try_ragged
from unattn.problem import Inputs, Problem
from unattn.rounding import round_up


class Ragged(NamedTuple):
    """Rows that start at multiples of 16 bytes. A sequence with an empty side has both lengths 0."""

    q_starts: Tensor  # int64, a row for each width
    kv_starts: Tensor
    lens: Tensor  # of the queries, and of the keys


def ragged(problem: Problem, inputs: Inputs, slots: int, q_widths: Sequence[int], kv_widths: Sequence[int]) -> Ragged:
    """Where each of `slots` sequences starts in tensors with so many elements to a token. Spare slots are empty."""
    columns, widths = round_up(slots + 1, 4), (tuple(q_widths), tuple(kv_widths))
    q_starts, kv_starts = (inputs.query.new_empty((len(each), columns), dtype=torch.int64) for each in widths)
    lens = inputs.query.new_empty((2, columns), dtype=torch.int32)
    q, kv = (inputs.q_offsets, inputs.q_lens, problem.q.tokens), (inputs.kv_offsets, inputs.kv_lens, problem.kv.tokens)
    if not try_ragged(lens, q_starts, kv_starts, *q, *kv, problem.sequences, *widths):
        sides = query_extents(problem, inputs), key_extents(problem, inputs)
        given = torch.stack([side.lengths() for side in sides])
        lens.copy_(F.pad(given * given.all(0), (0, columns - problem.sequences)))
        entry = torch.arange(columns, device=problem.device).clamp_(max=problem.sequences)
        for side, starts, each in zip(sides, (q_starts, kv_starts), widths, strict=True):
            torch.stack([side.offsets[entry].long() * width for width in each], out=starts)
    return Ragged(q_starts, kv_starts, lens)


def with_keys_everywhere(q_offsets: Tensor, kv_offsets: Tensor) -> tuple[Tensor, Tensor, Extents]:
    """Offsets by which every sequence has a key, and the queries whose results then mean something.

    A sequence without keys leaves its queries to the one before. Its place is made up at the end, by one that has no
    queries over a key past the last. So the kernel must align top-left, and clip its loads at the tensor's end.
    """
    new_q, new_kv, lens = map(torch.empty_like, (q_offsets, kv_offsets, q_offsets[1:]))
    if not try_drop_keyless(q_offsets, kv_offsets, new_q, new_kv, lens):
        has_keys = kv_offsets.diff() > 0
        order = F.pad(~has_keys, (0, 1)).argsort(stable=True)
        beyond = torch.arange(len(order), dtype=torch.int32, device=order.device) - has_keys.sum()
        new_q = torch.where(beyond > 0, q_offsets[-1], q_offsets[order])
        new_kv = torch.where(beyond > 0, kv_offsets[-1] + beyond, kv_offsets[order])
        lens = q_offsets.diff() * has_keys
    return new_q, new_kv, Extents(q_offsets, lens)


def around_queryless(q_offsets: Tensor, kv_offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets by which no sequence has keys but no queries, for a kernel that skips one of negative length.

    The runs of sequences between those without queries are listed last first. Each step from one run to the next then
    goes backwards, and takes in no key.
    """
    run = F.pad((q_offsets.diff() == 0).cumsum(0), (1, 0))
    order = run.argsort(descending=True, stable=True)
    return q_offsets[order], kv_offsets[order]
