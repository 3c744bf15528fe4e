"""Arithmetic on offsets in one launch, where torch would take ten. backends/vendors/offsets.py has the meanings."""

import triton
import triton.language as tl
from torch import Tensor

from unattn.kernels.triton.utility import early_launch

_BLOCK = 512


def ragged(lens: Tensor, *others: object) -> None:
    columns = lens.shape[1]
    ragged_kernel[(triton.cdiv(columns, _BLOCK),)](lens, *others, columns, _BLOCK, **early_launch(lens.device))


def drop_keyless(q_offsets: Tensor, *others: Tensor) -> None:
    drop_keyless_kernel[(1,)](q_offsets, *others, len(q_offsets) - 1, _BLOCK)


@triton.jit(do_not_specialize=["q_tokens", "kv_tokens", "sequences", "columns"])
def ragged_kernel(
    lens: tl.tensor, q_starts: tl.tensor, kv_starts: tl.tensor,
    q_offsets: tl.tensor, q_lens: tl.tensor, q_tokens: tl.tensor,
    kv_offsets: tl.tensor, kv_lens: tl.tensor, kv_tokens: tl.tensor,
    sequences: tl.tensor, q_widths: tl.tuple, kv_widths: tl.tuple, columns: tl.tensor,
    BLOCK: tl.constexpr, IS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if IS_EARLY:
        tl.extra.cuda.gdc_wait()
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q_start, q_len = _locate(q_offsets, q_lens, q_tokens, number, sequences)
    kv_start, kv_len = _locate(kv_offsets, kv_lens, kv_tokens, number, sequences)
    is_live, exists = (q_len > 0) & (kv_len > 0), number < columns
    tl.store(lens + number, tl.where(is_live, q_len, 0), exists)
    tl.store(lens + columns + number, tl.where(is_live, kv_len, 0), exists)
    for row in tl.static_range(len(q_widths)):
        tl.store(q_starts + row * columns + number, q_start.to(tl.int64) * q_widths[row], exists)
    for row in tl.static_range(len(kv_widths)):
        tl.store(kv_starts + row * columns + number, kv_start.to(tl.int64) * kv_widths[row], exists)


@triton.jit(do_not_specialize=["sequences"])
def drop_keyless_kernel(
    q_offsets: tl.tensor, kv_offsets: tl.tensor, new_q: tl.tensor, new_kv: tl.tensor, lens: tl.tensor,
    sequences: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    q_end, kv_end = tl.load(q_offsets + sequences), tl.load(kv_offsets + sequences)
    kept = 0
    for first in range(0, sequences, BLOCK):
        number = first + tl.arange(0, BLOCK)
        q_start, q_len = _locate(q_offsets, None, 0, number, sequences)
        kv_start, kv_len = _locate(kv_offsets, None, 0, number, sequences)
        has_keys = kv_len > 0
        place = kept + tl.cumsum(has_keys.to(tl.int32)) - 1
        tl.store(new_q + place, q_start, has_keys)
        tl.store(new_kv + place, kv_start, has_keys)
        tl.store(lens + number, tl.where(has_keys, q_len, 0), number < sequences)
        kept += tl.sum(has_keys.to(tl.int32))
    for first in range(kept, sequences + 1, BLOCK):
        place = first + tl.arange(0, BLOCK)
        tl.store(new_q + place, q_end, place <= sequences)
        tl.store(new_kv + place, kv_end + place - kept, place <= sequences)


@triton.jit
def _locate(offsets: tl.tensor, lens: tl.tensor, tokens: int, number: tl.tensor, sequences: tl.tensor) -> tl.tuple:
    """A sequence's start and length, with the batch rows end to end. Those past the last are empty, at its end."""
    own, following = tl.minimum(number, sequences), tl.minimum(number + 1, sequences)
    if offsets is None:
        start, end = own * tokens, following * tokens
    else:
        start, end = tl.load(offsets + own), tl.load(offsets + following)
    return start, end - start if lens is None else tl.load(lens + number, number < sequences, 0)
