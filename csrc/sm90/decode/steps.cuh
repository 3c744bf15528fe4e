// Stream-K over a whole batch. The steps of all its tiles lie in one line, which is cut into equal stretches.
//
// A step is one block of keys, and each tile begins with one more that stands for its overhead.
// A stretch goes to a team, which has a thread block for every few KV heads. So the heads
// of a token, which are neighbours in memory, are read at about the same time.
#pragma once
#include "common/sequences.cuh"

constexpr int WARPS = CONSUMER_WARPS, WARP_KEYS = BLOCK_KV / WARPS;

// For each KV head.
DEVICE int warps_in_tile(const Params& p) { return WARPS >> p.block_heads.shift; }
DEVICE int keys_in_step(const Params& p) { return BLOCK_KV >> p.block_heads.shift; }

// Both sides are dense unless the kernel balances, and then a short call has far less code to fetch.
constexpr bool IS_DENSE = !BALANCES;

DEVICE Sequence sequence_of(const Params& p, const Side& side, int index) {
  return IS_DENSE ? Sequence{index, 0, side.limit, side.tokens} : find_sequence(p, side, index);
}

// What the tiles of one sequence loop over. One that sees nothing still takes a block, to write its zeros.
struct SequenceLoop {
  Sequence q, kv;
  int shift, begin, end;  // as in Tile
  int blocks, tiles;

  DEVICE SequenceLoop(const Params& p, int sequence)
      : q(sequence_of(p, p.q, sequence)), kv(sequence_of(p, p.kv, sequence)) {
    shift = p.bottom_right ? kv.len - q.len : 0;
    begin = max(shift - p.left, 0), end = q.len ? min(q.len + shift + p.right, kv.len) : 0;
    blocks = ceil_div(ceil_div(max(end - begin, 1), WARP_KEYS) * p.block_heads, WARPS);
    tiles = u32(q.span + p.tile_tokens - 1) / p.tile_tokens;
  }
  DEVICE u32 steps() const { return (1 + blocks) * tiles; }
};

// Packed tokens outside every sequence need tiles too.
DEVICE int first_sequence(const Params& p) { return p.q.offsets ? -1 : 0; }
DEVICE int last_sequence(const Params& p) { return p.sequences - !p.q.offsets; }

// One team's part of the line.
struct Stretch {
  u32 each;        // steps for every team
  u32 from, to;    // this team's
  int sequence;    // where `from` lies,
  u32 steps_into;  // and how far into it

  DEVICE void cut(u32 all, u32 share, u32 team) {
    each = share, from = min(team * share, all), to = min(from + share, all);
  }
};

DEVICE Stretch dense_stretch(const Params& p, u32 team, u32 teams) {
  const u32 steps = SequenceLoop(p, 0).steps(), all = steps * p.sequences;
  Stretch stretch;
  stretch.cut(all, p.team_sequences ? p.team_sequences * steps : (all + teams - 1) / teams, team);
  stretch.sequence = stretch.from / steps, stretch.steps_into = stretch.from % steps;
  return stretch;
}

// Finds a stretch by the whole thread block, in shared memory. Each thread counts the steps of a few sequences.
class StretchFinder {
  u32 warp_steps[WARPS];
  int sequence;
  u32 steps_into;

 public:
  DEVICE Stretch find(const Params& p, u32 team, u32 teams) {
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
    Stretch stretch;
    stretch.cut(all, (all + teams - 1) / teams, team);
    if (stretch.from - before < own) {
      int index = first;
      for (u32 steps; index < last && stretch.from - before >= (steps = SequenceLoop(p, index).steps()); ++index) before += steps;
      sequence = index, steps_into = stretch.from - before;
    }
    __syncthreads();
    stretch.sequence = sequence, stretch.steps_into = steps_into;
    return stretch;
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

  DEVICE int key(const Params& p) const { return begin + block * keys_in_step(p); }
  DEVICE int real_sequence(const Params& p) const { return clamp(sequence, 0, p.sequences - 1); }

  DEVICE void advance(const Params& p) {
    ++step;
    if (++block < blocks) return;
    block = 0, ++step;
    if (++tile < tiles) return;
    tile = 0;
    if (IS_DENSE) q.row = kv.row = ++sequence;
    else find_next_sequence(p);
  }

 private:
  DEVICE void find_next_sequence(const Params& p) {
    for (tiles = 0; tiles == 0 && sequence < last_sequence(p);)
      static_cast<SequenceLoop&>(*this) = SequenceLoop(p, ++sequence);
  }
};
