// Evens out the last wave of tiles whose walks are all about as long.
//
// With B blocks, and r tiles left over after the last whole wave, that wave's tile i is cut i / B of the way through
// its walk. The queue has these B openings, then the r tiles, then the B closings, so that all blocks end together.
// An opening writes its result like any tile, and the closing reads it back: one more rounding, but no scratch copy.
#pragma once
#include "params.cuh"

enum Part : u32 { WHOLE, OPENING, CLOSING };

#if IS_BACKWARD && COMPUTES_DK
constexpr int CLOSING_WARPS = CONSUMER_WARPS + 1;  // the one that admits them to the relay waits too
#else
constexpr int CLOSING_WARPS = CONSUMER_WARPS;
#endif

struct Cut {
  Part part;
  u32 number;  // the i above

  Cut() = default;
  // Turns a place in the queue into that of the uncut tile, which is p.tiles or more if the queue has run out.
  DEVICE Cut(const Params& p, u32& index) : part(WHOLE), number(index - p.first_cut) {
    if (number < p.cuts) part = OPENING;
    if (index - p.tiles < p.cuts) part = CLOSING, number = index - p.tiles, index = p.first_cut + number;
  }

  // For a whole warp, which reads nothing in a call without cuts.
  DEVICE bool is(const Params& p, Part wanted) const { return p.cuts && uniform(part) == wanted; }

  // Narrows the blocks from 0 up to `to`. The backward pass walks from its last block to its first.
  DEVICE void narrow(const Params& p, u32& from, u32& to) const {
    if (part == WHOLE) return;
    const u32 opened = to * number / p.cuts, boundary = IS_BACKWARD ? to - opened : opened;
    if ((part == OPENING) == IS_BACKWARD) from = boundary;
    else to = boundary;
  }

  // Each warp of both parts counts itself once, and the last puts the count back to zero.
  DEVICE void announce_opening(const Params& p) const {
    __syncwarp();
    if (lane_id() == 0) increment_releasing(p.queue->handovers + number);
    __syncwarp();
  }
  // The opening is ahead in the queue, and so belongs to a block that is running.
  DEVICE void wait_for_opening(const Params& p) const {
    u32* const count = p.queue->handovers + number;
    while (load_acquiring(count) < CONSUMER_WARPS) continue;
    __syncwarp();
    if (lane_id() == 0) atomicInc(count, CONSUMER_WARPS + CLOSING_WARPS - 1);
    __syncwarp();
  }
};
