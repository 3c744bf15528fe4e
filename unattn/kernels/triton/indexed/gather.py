"""A token's heads, and the keys that it lists."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, KeyLists
from unattn.kernels.triton.scores import is_in_band
from unattn.kernels.triton.sequences import Queries, Sequence


@triton.jit
def head_tile(call: Call, sequence: Sequence, token: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> Queries:
    """Rows beyond the KV head's group get a token past the end, which sees no key."""
    member = tile * TILE + tl.arange(0, TILE)
    tokens = tl.where(member < call.group, token, sequence.q.room)
    head = sequence.head_kv * call.group + tl.minimum(member, call.group - 1)
    return Queries(tokens, head, tokens < sequence.q.length, tokens < sequence.q.room)


@triton.jit
def listed_keys(
    call: Call, lists: KeyLists, sequence: Sequence, token: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The positions in one tile of a token's list, and which are used. The others are 0, and may not be loaded."""
    row = (sequence.q.batch.to(tl.int64) * call.q.tokens + sequence.q.start + token) * lists.heads
    entry = tile * TILE + tl.arange(0, TILE)
    position = tl.load(lists.data + (row + sequence.head_kv % lists.heads) * lists.size + entry, entry < lists.size, -1)
    position = tl.where((position >= 0) & (position < sequence.kv.length), position, sequence.kv.length)
    is_used = is_in_band(position, sequence.kv, token, sequence.q, sequence.shift, call.left, call.right)
    return tl.where(is_used, position, 0), is_used


@triton.jit
def positions_to_score(sequence: Sequence, position: tl.tensor, is_used: tl.tensor) -> tl.tensor:
    """As a row. An unused entry lies past the end, where it is hidden like any other key."""
    return tl.where(is_used, position, sequence.kv.length)[None, :]


@triton.jit
def steps_of_list(lists: KeyLists, sequence: Sequence, token: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.where(token < sequence.q.length, tl.cdiv(lists.size, TILE), 0)
