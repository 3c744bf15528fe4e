"""Dropout's mask: a hash of the seed and a score's coordinates, so any tiling or orientation redraws it."""

import triton
import triton.language as tl

from unattn.kernels.dropout import DROPOUT_BITS
from unattn.kernels.triton.arguments import Call
from unattn.kernels.triton.sequences import Sequence

_SPARE_BITS = tl.constexpr(32 - DROPOUT_BITS)


@triton.jit
def is_kept(
    call: Call, sequence: Sequence, seed: tl.tensor, head: tl.tensor, token: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Multiply-shift hashing: queries and keys are hashed apart to odd numbers, which leaves one product for a score.

    csrc/common/dropout.cuh makes the same draw.
    """
    low = _mix(seed.to(tl.uint32))
    high = _mix((seed >> 32).to(tl.uint32) ^ low)
    by_query = _mix(_mix(low + head.to(tl.uint32)) + token.to(tl.uint32))
    lane = sequence.number * call.heads_kv + sequence.head_kv
    by_key = _mix(_mix(high + lane.to(tl.uint32)) + key.to(tl.uint32))
    return ((by_query | 1) * (by_key | 1) >> _SPARE_BITS).to(tl.int32) >= call.drop_below


@triton.jit
def load_seed(call: Call, V: tl.constexpr) -> tl.tensor:
    return tl.load(call.seed) if V.dropout else 0


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """A bijection on uint32 in which every bit affects every other, with MurmurHash3's finalising constants."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
