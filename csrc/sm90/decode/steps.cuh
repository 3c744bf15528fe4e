// Stream-K over a whole batch. The steps of all its tiles lie in one line, which is cut into equal stretches.
//
// A step is one block of keys, and each tile begins with one more that stands for its overhead.
// A stretch goes to a team, which has a thread block for each pack of heads. So the heads
// of a token, which are neighbours in memory, are read at about the same time.
#pragma once
#include "common/sequences.cuh"

constexpr int WARPS = CONSUMER_WARPS;

// What the tiles of one sequence loop over. One that sees nothing still takes a block, to write its zeros.
struct SequenceLoop {
  Sequence q, kv;
  int shift, begin, end;  // as in Tile
  int blocks, tiles;

  DEVICE SequenceLoop(const Params& p, int sequence)
      : q(find_sequence(p, p.q, sequence)), kv(find_sequence(p, p.kv, sequence)) {
    shift = p.bottom_right ? kv.len - q.len : 0;
    begin = max(shift - p.left, 0), end = q.len ? min(q.len + shift + p.right, kv.len) : 0;
    blocks = max(ceil_div(end - begin, BLOCK_KV), 1), tiles = u32(q.span + p.tile_tokens - 1) / p.tile_tokens;
  }
  DEVICE u32 steps() const { return (1 + blocks) * tiles; }
};

// Packed tokens outside every sequence need tiles too.
DEVICE int first_sequence(const Params& p) { return p.q.offsets ? -1 : 0; }
DEVICE int last_sequence(const Params& p) { return p.sequences - !p.q.offsets; }

// One team's part of the line.
struct Stretch {
  u32 warp_steps[WARPS];
  u32 each;        // steps for every team
  u32 from, to;    // this team's
  int sequence;    // where `from` lies,
  u32 steps_into;  // and how far into it

  // By the whole thread block. Each thread counts the steps of a few sequences.
  DEVICE void find(const Params& p, u32 team, u32 teams) {
    const int few = ceil_div(last_sequence(p) + 1 - first_sequence(p), 32 * WARPS), warp = threadIdx.x / 32;
    const int first = first_sequence(p) + threadIdx.x * few, last = min(first + few - 1, last_sequence(p));
    u32 own = 0;
    _Pragma("unroll 1") for (int index = first; index <= last; ++index) own += SequenceLoop(p, index).steps();
    u32 through = own;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
      if (lane_id() >= step) through += earlier;
    }
    if (lane_id() == 31) warp_steps[warp] = through;
    __syncthreads();
    u32 before = through - own, all = 0;
    UNROLL for (int other = 0; other < WARPS; ++other) all += warp_steps[other], before += (other < warp) * warp_steps[other];
    const u32 share = (all + teams - 1) / teams, begin = min(team * share, all);
    if (threadIdx.x == 0) each = share, from = begin, to = min(begin + share, all);
    if (begin - before < own) {
      int index = first;
      for (u32 steps; index < last && begin - before >= (steps = SequenceLoop(p, index).steps()); ++index) before += steps;
      sequence = index, steps_into = begin - before;
    }
    __syncthreads();
  }
};

// A place in the line that has a block.
struct Cursor : SequenceLoop {
  int sequence, tile, block;
  u32 step;

  DEVICE Cursor(const Params& p, const Stretch& stretch)
      : SequenceLoop(p, stretch.sequence), sequence(stretch.sequence), tile(stretch.steps_into / (1 + blocks)) {
    const int into_tile = stretch.steps_into % (1 + blocks);
    block = max(into_tile - 1, 0), step = stretch.from + (into_tile == 0);
  }

  DEVICE int key() const { return begin + block * BLOCK_KV; }
  DEVICE int real_sequence(const Params& p) const { return clamp(sequence, 0, p.sequences - 1); }

  DEVICE void advance(const Params& p) {
    ++step;
    if (++block < blocks) return;
    block = 0, ++step;
    if (++tile < tiles) return;
    for (tile = tiles = 0; tiles == 0 && sequence < last_sequence(p);)
      static_cast<SequenceLoop&>(*this) = SequenceLoop(p, ++sequence);
  }
};
