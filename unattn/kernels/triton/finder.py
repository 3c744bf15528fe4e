"""Finds which tiles a mask hides, and which it leaves untouched.

A block is the pairs of one held tile and one visited tile. Bounds decide most blocks, many at a time, and the pairs of
the rest are evaluated.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists
from unattn.kernels.triton.lists import HIDDEN, append, close, empty_listing, list_pointer
from unattn.kernels.triton.scores import INF, is_in_reach, load_mask
from unattn.kernels.triton.sequences import (
    Sequence,
    band,
    held_band,
    held_positions,
    in_tiles,
    is_edge,
    open_sequence,
    own_split,
    place_tile,
)

BOUNDED_AT_ONCE = tl.constexpr(32)
_EVALUATED_QUERIES = tl.constexpr(32)
_NO_TILE = tl.constexpr(2**31 - 1)
# What is found in a block, as bits.
_SHOWS = tl.constexpr(1)  # some pair is visible
_ALTERS = tl.constexpr(2)  # some pair is hidden, or has a bias


class Block(NamedTuple):
    """Those of the visited side are vectors, for many blocks."""

    first_query: tl.tensor
    last_query: tl.tensor
    first_key: tl.tensor
    last_key: tl.tensor


@triton.jit
def find_tiles(
    call: Call, lists: Lists, splits: tl.tensor, HOLDS_KEYS: tl.constexpr, V: tl.constexpr, T: tl.constexpr
) -> None:
    """`splits` programs for each list. More than one leave it to `compact_lists` to drop the hidden tiles."""
    HELD: tl.constexpr = T.keys if HOLDS_KEYS else T.queries
    VISITED: tl.constexpr = T.queries if HOLDS_KEYS else T.keys
    lane, lanes_per_batch = tl.program_id(0) // lists.tiles, tl.where(lists.by_head != 0, call.heads_kv, 1)
    number, tile = place_tile(
        call, call.kv if HOLDS_KEYS else call.q, lane // lanes_per_batch, tl.program_id(0) % lists.tiles,
        1 if HOLDS_KEYS else call.group, HELD,
    )  # fmt: skip
    sequence = open_sequence(call, number, lane % lanes_per_batch, V)
    held = held_positions(call, sequence, tile, HOLDS_KEYS, T)
    reach = in_tiles(held_band(call, sequence, held, HOLDS_KEYS), VISITED)
    share = own_split(reach, splits, 1)

    own, listing = list_pointer(lists, tl.program_id(0)), empty_listing()
    for first in range(share.start, share.end, BOUNDED_AT_ONCE):
        visited = first + tl.arange(0, BOUNDED_AT_ONCE)
        wanted = visited < share.end
        found = tl.zeros((BOUNDED_AT_ONCE,), tl.int32)
        for member in range(tl.where(lists.by_head != 0, call.group, 1)):
            head = sequence.head_kv * call.group + member
            found |= _classify(call, sequence, head, held, tl.minimum(visited, share.end - 1), HOLDS_KEYS, V, T)
        is_partial = ((found & _ALTERS) != 0) | is_edge(reach, visited)
        entries = tl.where(wanted & ((found & _SHOWS) != 0), 2 * visited + is_partial.to(tl.int32), HIDDEN)
        if splits == 1:
            listing = append(lists, own, listing, entries)
        else:
            tl.store(own + 1 + (visited - reach.start), entries, wanted)
    if splits == 1:
        close(lists, own, listing)
    elif tl.program_id(1) == 0:
        tl.store(own, reach.end - reach.start)


@triton.jit
def _classify(
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    held: tl.tuple,
    visited: tl.tensor,
    HOLDS_KEYS: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """What one head finds in the block of each visited tile."""
    blocks = _block(sequence, held, visited, HOLDS_KEYS, T)
    # A column for each block, so that most of a reduction stays within a thread.
    token = tl.minimum(blocks.first_query + tl.arange(0, T.queries)[:, None], blocks.last_query)
    key = tl.minimum(blocks.first_key + tl.arange(0, T.keys)[:, None], blocks.last_key)
    found = tl.full(visited.shape, _SHOWS, tl.int32)
    is_open = tl.full(visited.shape, V.searches_mask and V.mask != "keys", tl.int1)
    if V.mask_mod:
        is_full, is_hidden = V.functions.bound(call.captures, sequence.number, head, token, key)
        found = tl.where(is_hidden, _ALTERS, found)
        is_open |= ~is_full
    if V.searches_mask and V.mask == "keys":
        level = sequence.shift
        seen = band(blocks.first_query + level, blocks.last_query + level, call.left, call.right, sequence.kv.length)
        by_keys = _find_in_pairs(call, sequence, head, token, key, True, V)
        by_keys = tl.where((key >= seen.start) & (key < seen.end), by_keys, 0)
        found = (found & tl.max(by_keys & _SHOWS, 0)) | (found & _ALTERS) | tl.max(by_keys & _ALTERS, 0)
    is_open &= (found & _SHOWS) != 0

    if V.mask_mod or V.mask != "keys":
        tile = tl.min(tl.where(is_open, visited, _NO_TILE))
        while tile != _NO_TILE:
            evaluated = _evaluate(call, sequence, head, _block(sequence, held, tile, HOLDS_KEYS, T), V, T)
            found = tl.where(visited == tile, evaluated, found)
            tile = tl.min(tl.where(is_open & (visited > tile), visited, _NO_TILE))
    return found


@triton.jit
def _block(sequence: Sequence, held: tl.tuple, visited: tl.tensor, HOLDS_KEYS: tl.constexpr, T: tl.constexpr) -> Block:
    if HOLDS_KEYS:
        first = visited * T.queries
        return Block(first, tl.minimum(first + T.queries, sequence.q.length) - 1, held[0], held[1])
    else:
        first = visited * T.keys
        return Block(held[0], held[1], first, tl.minimum(first + T.keys, sequence.kv.length) - 1)


@triton.jit
def _evaluate(
    call: Call, sequence: Sequence, head: tl.tensor, block: Block, V: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """What is found in one block. Where heads share a tile, it has few queries."""
    ROWS: tl.constexpr = min(T.queries, _EVALUATED_QUERIES)
    key = block.first_key + tl.arange(0, T.keys)[None, :]
    found = tl.full((ROWS, T.keys), 0, tl.int32)
    for first in range(block.first_query, block.last_query + 1, ROWS):
        token = tl.minimum(first + tl.arange(0, ROWS)[:, None], block.last_query)
        is_allowed = V.functions.is_visible(call.captures, sequence.number, head, token, key) if V.mask_mod else True
        by_pairs = _find_in_pairs(call, sequence, head, token, key, is_allowed, V)
        found |= tl.where(is_in_reach(call, sequence, token, key), by_pairs, 0)
    return tl.max(found & _SHOWS) | tl.max(found & _ALTERS)


@triton.jit
def _find_in_pairs(
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    is_allowed: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    found = _SHOWS
    if V.searches_mask:
        entries = load_mask(call, sequence, head, token, key, None, V)
        if V.additive_mask:
            entries = entries.to(tl.float64 if entries.dtype == tl.float64 else tl.float32)
            found = tl.where(entries == 0, _SHOWS, tl.where(entries == -INF, _ALTERS, _SHOWS | _ALTERS))
        else:
            found = tl.where(entries != 0, _SHOWS, _ALTERS)
    return tl.where(is_allowed, found, _ALTERS)
