"""The list of the tiles that a held tile visits, where a mask hides some.

A list is the number of its steps, then an entry for each: twice the visited tile, plus 1 if it is partial. Only in
a partial tile can a pair be hidden or have a bias. If a list has more steps than room, the rest are all the tiles that
follow its last entry, and all count as partial.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, Side
from unattn.kernels.triton.sequences import Reach, first_tile, is_given, own_split

_COMPACTED_AT_ONCE = tl.constexpr(512)
HIDDEN = tl.constexpr(-1)  # the entry of a tile that `compact_lists` is to drop


class Listing(NamedTuple):
    """A list as it grows."""

    count: tl.tensor
    last_kept: tl.tensor  # the last tile that there was room for
    last: tl.tensor


@triton.jit
def list_pointer(lists: Lists, index: tl.tensor) -> tl.tensor:
    return lists.data + index.to(tl.int64) * (lists.capacity + 1)


@triton.jit
def find_list(
    call: Call,
    side: Side,
    lists: Lists,
    number: tl.tensor,
    head_kv: tl.tensor,
    tile: tl.tensor,
    rows_per_token: tl.tensor,
    TILE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The list of the tile that `find_tile` gave."""
    if V.skips_tiles:
        is_packed = is_given(side.offsets)
        batch = tl.where(is_packed, 0, number * lists.by_sequence)
        lane = tl.where(lists.by_head != 0, batch * call.heads_kv + head_kv, batch)
        place = tile + tl.where(is_packed, first_tile(call, side, number, rows_per_token, TILE), 0)
        return list_pointer(lists, lane * lists.tiles + place)
    else:
        return 0


@triton.jit
def steps_of(reach: Reach, lists: Lists, own: tl.tensor, splits: tl.tensor, V: tl.constexpr) -> Reach:
    """The steps of this split. Without lists they are the tiles in reach."""
    if V.skips_tiles and is_given(lists.data):
        count, zero = tl.load(own), tl.zeros((), tl.int32)
        reach = own_split(Reach(zero, count, zero, count), splits, 1)
    return reach


@triton.jit
def load_entry(lists: Lists, own: tl.tensor, step: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A loop loads each a step early, which keeps Triton from spending stages of its pipeline on them."""
    if V.skips_tiles:
        kept = tl.minimum(step, lists.capacity - 1)
        entry = tl.load(own + 1 + kept, is_given(lists.data), 2 * kept + (0 if V.trims_keys else 1))
        return (entry + 2 * (step - kept)) | (is_given(lists.data) & (step > kept)).to(tl.int32)
    else:
        return 0


@triton.jit
def read_entry(entry: tl.tensor, step: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The tile that a step visits, and whether it is partial."""
    if V.skips_tiles:
        return entry >> 1, (entry & 1) != 0
    else:
        return step, False


@triton.jit
def empty_listing() -> Listing:
    zero = tl.zeros((), tl.int32)
    return Listing(zero, zero, zero)


@triton.jit
def append(lists: Lists, own: tl.tensor, listing: Listing, entries: tl.tensor) -> Listing:
    """Those of a vector of entries that are not HIDDEN."""
    is_listed = entries != HIDDEN
    counts = listing.count + tl.cumsum(is_listed.to(tl.int32), 0)
    is_kept = is_listed & (counts <= lists.capacity)
    tl.store(own + counts, entries, is_kept)
    last_kept = tl.max(tl.where(is_kept, entries >> 1, listing.last_kept))
    return Listing(tl.max(counts), last_kept, tl.maximum(tl.max(entries >> 1), listing.last))


@triton.jit
def close(lists: Lists, own: tl.tensor, listing: Listing) -> None:
    tl.store(own, tl.minimum(listing.count, lists.capacity) + listing.last - listing.last_kept)


@triton.jit
def compact_lists(lists: Lists) -> None:
    """One program for each list that has an entry for every tile in reach."""
    own, listing = list_pointer(lists, tl.program_id(0)), empty_listing()
    count = tl.load(own)
    for first in range(0, count, _COMPACTED_AT_ONCE):
        step = first + tl.arange(0, _COMPACTED_AT_ONCE)
        entries = tl.load(own + 1 + step, step < count, HIDDEN)
        tl.debug_barrier()  # every thread reads before any overwrites
        listing = append(lists, own, listing, entries)
    close(lists, own, listing)
