// Where a sequence's tokens lie. Every length is clamped, so that wrong ones cannot lead out of bounds.
#pragma once
#include "params.cuh"

struct Sequence {
  int row;    // in the batch
  int start;  // its first token in that row
  int len;
  int span;   // the tokens that it answers for: results from len up to here are zero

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

// The corner of a box that begins at `token` of a sequence, and holds zeros from token `end` on.
//
// The copy engine clips only at the end of an axis. So a map has two token axes of the same stride, and begins
// side.tokens before the tensor does: the second axis slides the end of the first onto `end`. Padding and other
// sequences, which may hold NaN, are never read.
DEVICE Corner clipped_corner(const Side& side, int row, int start, int head, int token, int end) {
  return {{0, head, side.tokens - end + token, start + end, row}};
}
DEVICE Corner clipped_corner(const Side& side, const Sequence& s, int head, int token) {
  return clipped_corner(side, s.row, s.start, head, token, s.len);
}

// The backward pass keeps its scratch data in slots of BLOCK_Q queries. Each sequence begins a new slot.
DEVICE int first_slot(const Params& p, const Sequence& q, int index) {
  return p.q.offsets ? q.start / BLOCK_Q + index + 1 : index * ceil_div(p.q.tokens, BLOCK_Q);
}
