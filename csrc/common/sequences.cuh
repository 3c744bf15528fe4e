// Where a sequence's tokens lie. Every length is clamped, so that wrong ones cannot lead out of bounds.
#pragma once
#include "common/params.cuh"

struct Sequence {
  int row;    // in the batch
  int start;  // its first token in that row
  int len;
  int span;  // the tokens that it answers for: results from len up to here are zero

  // Its first token, counted through a contiguous tensor.
  DEVICE i64 first(const Side& side) const { return i64(row) * side.tokens + start; }
};

// Packed tokens before the first sequence and after the last are the empty sequences -1 and p.sequences.
DEVICE Sequence find_sequence(const Params& p, const Side& side, int index) {
  const bool is_real = index >= 0 && index < p.sequences;
  Sequence s = {is_real ? index : 0, 0, 0, side.tokens};
  int longest = side.limit;
  if (side.offsets) {
    s.row = 0;
    s.start = index < 0 ? 0 : clamp(side.offsets[index], 0, side.tokens);
    s.span = (index < p.sequences ? clamp(side.offsets[index + 1], s.start, side.tokens) : side.tokens) - s.start;
    longest = min(longest, s.span);
  }
  if (is_real) s.len = side.lens ? clamp(side.lens[index], 0, longest) : longest;
  return s;
}

// The corner of a box that begins at `token` of a sequence, and holds zeros from token `end` on. So padding and
// other sequences, which may hold NaN, are never read.
//
// TMA clips only at the end of an axis. So the map's token axis is CLIPPED_AXIS long, and a box is put
// at the right distance from its end; a sliding axis then moves that end onto token `end`; and the last axis takes
// CLIPPED_AXIS tokens off again, with a stride that wraps around 2^64. (A base address moved back by that much
// would be simpler, but a box that is wholly clipped faults unless the base is mapped.)
constexpr int CLIPPED_AXIS = 1 << 30;
DEVICE Corner clipped_corner(const TokenMap& map, int row, int start, int head, int token, int end) {
  return {{0, head, CLIPPED_AXIS - end + token, row * map.row_step + (start + end) * map.token_step, CLIPPED_AXIS}};
}
DEVICE Corner clipped_corner(const TokenMap& map, const Sequence& s, int head, int token) {
  return clipped_corner(map, s.row, s.start, head, token, s.len);
}

// The backward pass keeps its scratch data in slots of BLOCK_Q queries: p.slots of them for each batch row and head.
// Each packed sequence begins a new slot.
DEVICE int first_slot(const Params& p, const Sequence& q, int index) {
  return p.q.offsets ? u32(q.start) / BLOCK_Q + index + 1 : 0;
}

// The last packed sequence that begins at or before a slot, where slots have so many tokens and each sequence begins
// a new one. The lanes try 32 at once.
template <class Number>
DEVICE int search_slots(const Params& p, const Side& side, const Number& tokens, int slot) {
  int found = -1;
  for (int stride = 1 << (31 - __clz(p.sequences + 1)) / 5 * 5; stride > 0; stride >>= 5) {
    const i64 index = found + i64(lane_id() + 1) * stride;
    const bool begun =
        index <= p.sequences && u32(clamp(side.offsets[index], 0, side.tokens)) / tokens + index + 1 <= slot;
    found += stride * (__ffs(~__ballot_sync(ALL_LANES, begun) | 1u << 31) - 1);
  }
  return found;
}

// The backward pass's float sums of dQ come in groups of 16 queries: p.sum_groups for each batch row and head. Each
// packed sequence begins a new group, unless its keys fit one tile, which then writes dQ with no sum at all.
DEVICE int first_sum_group(const Params& p, const Sequence& q, int kv_start, int index) {
  const bool skips_short = p.dq_order != UNORDERED && p.kv.offsets;
  return p.q.offsets ? u32(q.start) / 16 + (skips_short ? min(index, kv_start / BLOCK_KV) : index) : 0;
}
