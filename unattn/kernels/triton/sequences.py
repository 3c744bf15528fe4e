"""Which sequence and tile a program works on, and which tiles of the other side it must visit.

Every length, offset and page is clamped here, so the kernels stay in bounds whatever those hold.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, PerHead, ProgramMap, Rows, Side
from unattn.kernels.triton.rows import load_rows, row_pointers

_SEARCH_WIDTH = tl.constexpr(512)
_SCAN_WIDTH = tl.constexpr(2048)


class Span(NamedTuple):
    """One side of a sequence. Of its `room` tokens, those past `length` are padding."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    room: tl.tensor


class Sequence(NamedTuple):
    number: tl.tensor
    head_kv: tl.tensor
    q: Span
    kv: Span
    shift: tl.tensor  # query i is level with key i + shift
    scale: tl.tensor  # with the descales of query and key


class Reach(NamedTuple):
    """Some row of a tile sees each position in [start, end), and every row sees those in [clear_start, clear_end)."""

    start: tl.tensor
    end: tl.tensor
    clear_start: tl.tensor
    clear_end: tl.tensor


class Queries(NamedTuple):
    """A tile of queries. A token's heads that share a KV head are adjacent rows, so they share its loads."""

    token: tl.tensor
    head: tl.tensor
    live: tl.tensor  # in the sequence
    owned: tl.tensor  # in the sequence or its padding


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def clamp(number: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(number, lowest), highest)


@triton.jit
def _divide(number: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """Quotient and remainder. Neither operand is negative, and saying so halves the instructions."""
    quotient = (number.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def load_per_head(table: PerHead, sequence: tl.tensor, head: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    offset = sequence.to(tl.int64) * table.sequence_stride + head.to(tl.int64) * table.head_stride
    return tl.load(table.data + offset, is_given(table.data), absent)


@triton.jit
def find_tile(
    call: Call,
    side: Side,
    programs: ProgramMap,
    rows_per_token: tl.tensor,
    TILE: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tl.tuple:
    """This program's sequence number, KV head, and tile within the sequence.

    Neighbouring lanes advance together: few enough to stay in L2, yet enough that the longest causal tiles start early.
    """
    section, place = _divide(tl.program_id(0), programs.together * programs.tiles)
    first_lane = section * programs.together
    tile, lane = _divide(place, tl.minimum(programs.together, programs.lanes - first_lane))
    lane += first_lane
    if LAST_FIRST:
        tile = programs.tiles - 1 - tile

    batch = programs.lanes // call.heads_kv
    inner_size = tl.where(programs.batch_innermost != 0, batch, call.heads_kv)
    outer, inner = _divide(lane, inner_size)
    number, head_kv = (
        tl.where(programs.batch_innermost != 0, inner, outer),
        tl.where(programs.batch_innermost != 0, outer, inner),
    )
    number, tile = place_tile(call, side, number, tile, rows_per_token, TILE)
    return number, head_kv, tile


@triton.jit
def place_tile(
    call: Call, side: Side, number: tl.tensor, tile: tl.tensor, rows_per_token: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """From a batch row and a tile of it, to a sequence and a tile of that."""
    if is_given(side.offsets):
        # The tokens before the first sequence and after the last are the padding of sequences -1 and n.
        number = tl.full((), -1, tl.int32)
        remaining = call.sequences + 2
        while remaining > 1:
            step = tl.cdiv(remaining, _SEARCH_WIDTH)
            ahead = tl.arange(0, _SEARCH_WIDTH) * step
            begun = (ahead < remaining) & (first_tile(call, side, number + ahead, rows_per_token, TILE) <= tile)
            skipped = tl.max(tl.where(begun, ahead, 0))
            number += skipped
            remaining = tl.minimum(step, remaining - skipped)
        tile -= first_tile(call, side, number, rows_per_token, TILE)
    return number, tile


@triton.jit
def first_tile(call: Call, side: Side, number: tl.tensor, rows_per_token: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """One spare tile for each sequence makes room for its partial last tile, with no prefix sum."""
    return _packed_start(call, side, number) * rows_per_token // TILE + number + 1


@triton.jit
def _packed_start(call: Call, side: Side, number: tl.tensor) -> tl.tensor:
    offset = tl.load(side.offsets + number, is_given(side.offsets) & (number >= 0) & (number <= call.sequences), 0)
    return tl.where(number > call.sequences, side.tokens, clamp(offset, 0, side.tokens))


@triton.jit
def _span(call: Call, side: Side, number: tl.tensor) -> Span:
    packed = is_given(side.offsets)
    exists = (number >= 0) & (number < call.sequences)
    start = _packed_start(call, side, number)
    room = tl.where(packed, tl.maximum(_packed_start(call, side, number + 1) - start, 0), side.tokens)
    stated = tl.load(side.lens + number, is_given(side.lens) & exists, side.longest)
    length = tl.where(exists, clamp(stated, 0, tl.minimum(room, side.longest)), 0)
    return Span(tl.where(exists & ~packed, number, 0), start, length, room)


@triton.jit
def open_sequence(call: Call, number: tl.tensor, head_kv: tl.tensor, V: tl.constexpr) -> Sequence:
    q = _span(call, call.q, number)
    kv = _span(call, call.kv, number)
    number = clamp(number, 0, call.sequences - 1)
    scale = call.scale
    if V.fp8:
        scale *= load_per_head(call.q_descale, number, head_kv, 1.0)
        scale *= load_per_head(call.k_descale, number, head_kv, 1.0)
    return Sequence(number, head_kv, q, kv, (kv.length - q.length) * call.bottom_right, scale)


@triton.jit
def query_tile(call: Call, sequence: Sequence, tile: tl.tensor, TILE: tl.constexpr) -> Queries:
    token, head = _divide(tile * TILE + tl.arange(0, TILE), call.group)
    return Queries(token, sequence.head_kv * call.group + head, token < sequence.q.length, token < sequence.q.room)


@triton.jit
def query_pointers(rows: Rows, sequence: Sequence, queries: Queries) -> tl.tensor:
    return row_pointers(rows, sequence.q.batch, sequence.q.start + queries.token, queries.head)


@triton.jit
def statistic_index(call: Call, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Into a contiguous [batch, heads, tokens] tensor, such as the LSE."""
    return (batch.to(tl.int64) * call.heads_kv * call.group + head) * call.q.tokens + token


@triton.jit
def positions_to_load(span: Span, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Padding may hold NaN, so the last token stands in for it, to be hidden like any other. No load needs a mask."""
    return tl.minimum(first + tl.arange(0, TILE), span.length - 1)


@triton.jit
def load_queries(rows: Rows, sequence: Sequence, token: tl.tensor, head: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile of one head's queries, or of their output's gradient."""
    pointers = row_pointers(rows, sequence.q.batch, sequence.q.start + token, head)
    return load_rows(pointers, None, COLUMNS, rows.data.dtype.element_ty)


@triton.jit
def load_keys(
    rows: Rows,
    call: Call,
    sequence: Sequence,
    position: tl.tensor,
    dtype: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_SIZE: tl.constexpr = 0,
    wanted: tl.tensor = None,
) -> tl.tuple:
    """A tile of keys or values."""
    if PAGE_SIZE:
        entries = call.page_table + sequence.number.to(tl.int64) * call.page_table_stride
        entry, slot = _divide(position, tl.full((), PAGE_SIZE, tl.int32))
        pointers = row_pointers(rows, clamp(tl.load(entries + entry), 0, call.pages - 1), slot, sequence.head_kv)
    else:
        pointers = row_pointers(rows, sequence.kv.batch, sequence.kv.start + position, sequence.head_kv)
    return load_rows(pointers, wanted, COLUMNS, dtype)


@triton.jit
def held_positions(
    call: Call, sequence: Sequence, tile: tl.tensor, HOLDS_KEYS: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """The first and the last that a tile has within its sequence."""
    if HOLDS_KEYS:
        first = tile * T.keys
        return first, tl.minimum(first + T.keys, sequence.kv.length) - 1
    else:
        first = _divide(tile * T.queries, call.group)[0]
        return first, tl.minimum(_divide(tile * T.queries + T.queries - 1, call.group)[0], sequence.q.length - 1)


@triton.jit
def held_band(call: Call, sequence: Sequence, held: tl.tuple, HOLDS_KEYS: tl.constexpr) -> Reach:
    first, last = held
    if HOLDS_KEYS:
        return band(first - sequence.shift, last - sequence.shift, call.right, call.left, sequence.q.length)
    else:
        return band(first + sequence.shift, last + sequence.shift, call.left, call.right, sequence.kv.length)


@triton.jit
def keys_in_reach(
    call: Call, lists: Lists, sequence: Sequence, tile: tl.tensor, splits: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> Reach:
    """The key tiles that a tile of queries visits in this split."""
    reach = held_band(call, sequence, held_positions(call, sequence, tile, False, T), False)
    reach = own_split(reach, splits, T.keys)
    if V.trims_keys and not is_given(lists.data):
        reach = _trim_to_key_mask(reach, call, sequence)
    return in_tiles(reach, T.keys)


@triton.jit
def queries_in_reach(
    call: Call, sequence: Sequence, tile: tl.tensor, splits: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> Reach:
    """The query tiles that a tile of keys visits in this split, for each head."""
    first, last = held_positions(call, sequence, tile, True, T)
    reach = own_split(held_band(call, sequence, (first, last), True), splits, T.queries)
    if V.trims_keys:
        shown = tl.sum(is_shown(call, sequence, first + tl.arange(0, T.keys), last + 1).to(tl.int32))
        clear_end = tl.where(shown == last + 1 - first, reach.clear_end, 0)
        reach = Reach(reach.start, tl.where(shown > 0, reach.end, 0), reach.clear_start, clear_end)
    return in_tiles(reach, T.queries)


@triton.jit
def band(first: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor, length: tl.tensor) -> Reach:
    """What the rows that are level with positions `first` to `last` of the other side can see of it."""
    end = tl.where(first <= last, clamp(last + after + 1, 0, length), 0)
    return Reach(tl.maximum(first - before, 0), end, last - before, first + after + 1)


@triton.jit
def own_split(reach: Reach, splits: tl.tensor, TILE: tl.constexpr) -> Reach:
    origin = reach.start // TILE * TILE
    share = tl.cdiv(tl.cdiv(tl.maximum(reach.end - origin, 0), TILE), splits) * TILE
    start = origin + tl.program_id(1) * share
    end = tl.minimum(reach.end, start + share)
    return Reach(tl.maximum(reach.start, start), end, reach.clear_start, reach.clear_end)


@triton.jit
def is_shown(call: Call, sequence: Sequence, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Reads a bool mask over the keys."""
    row = call.mask.data + sequence.number.to(tl.int64) * call.mask.sequence_stride
    return tl.load(row + key.to(tl.int64) * call.mask.key_stride, key < end, 0) != 0


@triton.jit
def _trim_to_key_mask(reach: Reach, call: Call, sequence: Sequence) -> Reach:
    """Drops hidden keys at both ends. If any are left in between, every tile is an edge, where the mask is read."""
    start = reach.end
    end = tl.zeros((), tl.int32)
    count = tl.zeros((), tl.int32)
    for first in range(reach.start, reach.end, _SCAN_WIDTH):
        key = first + tl.arange(0, _SCAN_WIDTH)
        shown = is_shown(call, sequence, key, reach.end)
        start = tl.minimum(start, tl.min(tl.where(shown, key, reach.end)))
        end = tl.maximum(end, tl.max(tl.where(shown, key + 1, 0)))
        count += tl.sum(shown.to(tl.int32))
    return Reach(start, end, reach.clear_start, tl.where(count == end - start, reach.clear_end, 0))


@triton.jit
def in_tiles(reach: Reach, TILE: tl.constexpr) -> Reach:
    start = reach.start // TILE
    end = tl.where(reach.start < reach.end, tl.cdiv(reach.end, TILE), start)
    clear_start = clamp(tl.cdiv(tl.maximum(reach.clear_start, reach.start), TILE), start, end)
    clear_end = clamp(clamp(reach.clear_end, 0, reach.end) // TILE, clear_start, end)
    return Reach(start, end, clear_start, clear_end)


@triton.jit
def is_edge(reach: Reach, tile: tl.tensor) -> tl.tensor:
    return (tile < reach.clear_start) | (tile >= reach.clear_end)
