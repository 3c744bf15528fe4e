// Stream-K for the last wave of tiles whose mainloops are all about as long.
//
// With B blocks, and r tiles left over after the last whole wave, that wave's tile i is split i / B of the way through
// its mainloop. The queue has these B first parts, then the r tiles, then the B second parts, so that all blocks end
// together. A first part writes its result like any tile, and the second reads it back: one more rounding, but no
// scratch copy.
#pragma once
#include "common/params.cuh"

enum Part : u32 { WHOLE, FIRST_PART, SECOND_PART };

#if IS_BACKWARD && COMPUTES_DK
constexpr int SECOND_PART_WARPS = CONSUMER_WARPS + 1;  // the one that orders their dQ waits too
#else
constexpr int SECOND_PART_WARPS = CONSUMER_WARPS;
#endif

struct StreamK {
  Part part;
  u32 number;  // the i above

  StreamK() = default;
  // Turns a place in the queue into that of the whole tile, which is p.tiles or more if the queue has run out.
  DEVICE StreamK(const Params& p, u32& index) : part(WHOLE), number(index - p.first_stream_k) {
    if (number < p.stream_k_tiles) part = FIRST_PART;
    if (index - p.tiles < p.stream_k_tiles)
      part = SECOND_PART, number = index - p.tiles, index = p.first_stream_k + number;
  }

  // For a whole warp, which reads nothing in a call without stream-K.
  DEVICE bool is(const Params& p, Part wanted) const { return p.stream_k_tiles && uniform(part) == wanted; }

  // Narrows the blocks from 0 up to `to`. The backward pass loops from its last block to its first.
  DEVICE void narrow(const Params& p, u32& from, u32& to) const {
    if (part == WHOLE) return;
    const u32 done = to * number / p.stream_k_tiles, boundary = IS_BACKWARD ? to - done : done;
    if ((part == FIRST_PART) == IS_BACKWARD) from = boundary;
    else to = boundary;
  }

  // Each warp of both parts counts itself once, and the last puts the count back to zero.
  DEVICE void announce_first_part(const Params& p) const {
    __syncwarp();
    if (lane_id() == 0) increment_releasing(p.queue->stream_k_counts + number);
    __syncwarp();
  }
  // The first part is ahead in the queue, and so belongs to a block that is running.
  DEVICE void wait_for_first_part(const Params& p) const {
    u32* const count = p.queue->stream_k_counts + number;
    while (load_acquiring(count) < CONSUMER_WARPS) continue;
    __syncwarp();
    if (lane_id() == 0) atomicInc(count, CONSUMER_WARPS + SECOND_PART_WARPS - 1);
    __syncwarp();
  }
};
