// How the tiles that share a block of queries add up its dQ.
//
// They add into a float sum in L2, in one of two ways:
// - Freely. A kernel before zeroes the sums, and one after rounds them.
// - In a relay, which saves both passes over memory. Each tile takes a place in line: the first stores the sum, the
//   next ones wait for that and add to it, and the last waits for them all, reads the sum and writes dQ.
// Places go to whoever comes first, so a tile only waits for others that are about to deliver. In a strict relay they
// go by key and each waits for all before it, so dQ repeats bit for bit; those tiles are ahead of it in the queue.
//
// Only a few heads are in flight at once, so in a dense batch the relay's sums go round a ring. The first in line
// makes sure that the head that last had the place, far ahead in the queue, is done with it.
#pragma once
#include "backward_scratch.cuh"
#include "backward_walk.cuh"

// A step's dQ is cut into pieces of 64 x DQ_COLUMNS, which the two warpgroups take in turn.
constexpr int PIECES_ACROSS = DIM / DQ_COLUMNS;
constexpr int PIECES = BLOCK_Q / 64 * PIECES_ACROSS;
constexpr int DQ_WARPS = PIECES == 1 ? 4 : CONSUMER_WARPS;  // that have a piece in any one step
DEVICE int first_piece(int group, u32 step) { return (group + step * PIECES) % 2; }

// What to do with one step's dQ.
struct alignas(16) Leg {
  enum : u32 { IS_FIRST = 1, IS_LAST = 2, MUST_REPORT = 4, ENDS_RELAY = 8 };
  u32 sum_slot, query;
  u32 slot;
  u32 flags : 4, head : 28;
};

// One step of a tile, on its way to a place in line.
class Runner {
  Leg leg;
  u32 place, sharers;

 public:
  Runner() = default;
  DEVICE Runner(const Params& p, const Tile& tile, const Walk& walk)
      : leg{tile.sum_slot + walk.slot(p), u32(walk.query), tile.slot + walk.slot(p), 0, u32(walk.head(tile))} {
    const KeyTiles sharing = key_tiles_of(p, tile.q.len, tile.kv.len, walk.query);
    place = u32(tile.first) / BLOCK_KV - sharing.first, sharers = sharing.count;
  }

  // Returns once those that must go before it have delivered.
  DEVICE const Leg& take_place(const Params& p) {
    if (p.dq_order == FREELY) return leg;
    u32 done = 0;
    if (p.dq_order == RELAY && sharers > 1) {
      const u64 before = increment_acquiring(reinterpret_cast<u64*>(p.dq_lines + leg.slot));
      place = u32(before), done = before >> 32;
    }
    const bool is_last = place + 1 == sharers;
    leg.flags = (place == 0) * Leg::IS_FIRST | is_last * Leg::IS_LAST | (!is_last || p.sum_heads) * Leg::MUST_REPORT;

    u32 awaited = leg.slot, wanted = is_last || p.dq_order == STRICT_RELAY ? place : min(place, 1);
    if (place == 0 && !is_last && leg.sum_slot != leg.slot) awaited -= p.sum_heads * p.slots, wanted = sharers;
    while (done < wanted) done = load_acquiring(&p.dq_lines[awaited].done);
    return leg;
  }
};

// One warp admits the consumers to each leg, and another tells the other blocks when they are done.
struct Relay {
  static constexpr int DEPTH = 2;  // a place taken sooner keeps others waiting
  Ring<DEPTH> ring;
  Barrier done[DEPTH];
  Leg legs[DEPTH];

  DEVICE void init() {
    ring.init(1);
    UNROLL for (int i = 0; i < DEPTH; ++i) done[i].init(DQ_WARPS);
  }

  DEVICE void admit(const Params& p, TileChannel& tiles) {
    wait_for_previous_kernel();
    u32 step = 0;
    for (u32 n = 0;; ++n) {
      const int blocks = tiles.receive(n);
      if (blocks < 0) break;
      if (p.dq_order != STRICT_RELAY) tiles.wanted.arrive_as_warp();
      // The products leave this warp so little of shared memory that a dozen reads outlast a step. So each lane
      // works out a step at once, and then they take turns.
      Runner runner;
      _Pragma("unroll 1") for (u32 number = 0; number < blocks * p.pack; ++number, ++step) {
        if (number % 32 == 0) runner = Runner(p, tiles[n], Walk(p, tiles[n], blocks, number + lane_id()));
        Barrier& admitted = ring.acquire(step);
        if (lane_id() == number % 32) legs[ring.slot(step)] = runner.take_place(p), admitted.arrive();
        __syncwarp();
      }
      // Others will wait for the next tile by name, so it is not claimed while this one may still be held up.
      if (p.dq_order == STRICT_RELAY) tiles.wanted.arrive_as_warp();
      // A closing waits for its opening, which must not wait for a place that the tile after it has taken.
      if (tiles[n].cut.is(p, CLOSING)) tiles[n].cut.wait_for_opening(p);
      tiles.release(n);
    }
    Barrier& admitted = ring.acquire(step);
    if (lane_id() == 0) legs[ring.slot(step)].flags = Leg::ENDS_RELAY, admitted.arrive();
  }

  DEVICE void announce(const Params& p) {
    for (u32 step = 0;; ++step) {
      ring.wait(step);
      const u32 slot = legs[ring.slot(step)].slot, flags = uniform(legs[ring.slot(step)].flags);
      if (flags & Leg::ENDS_RELAY) return;
      done[ring.slot(step)].wait(step / DEPTH);
      ring.release(step);
      if (lane_id() == 0 && flags & Leg::MUST_REPORT) increment_releasing(&p.dq_lines[slot].done);
      __syncwarp();
    }
  }

  DEVICE Leg wait(u32 step) {
    ring.wait(step);
    return legs[ring.slot(step)];
  }

  // `warp` counts within the warpgroup. `q_len` spares a read of shared memory.
  DEVICE void deliver(const Params& p, u32 step, const Leg& leg, const Sequence& q, int q_len, int piece, int warp,
                      Fragment<DQ_COLUMNS>& dq, Staging& staging) {
    const u32 flags = uniform(leg.flags);
    const int row = piece / PIECES_ACROSS * 64 + warp * 16, column = piece % PIECES_ACROSS * DQ_COLUMNS;
    float4* sum = reinterpret_cast<float4*>(dq_sum_of(p, leg.sum_slot, row) + column * 16) + lane_id();
    const bool is_live = uniform(int(leg.query) + row < q_len);
    if (CAN_RELAY && flags & Leg::IS_LAST) {
      if (is_live && !(flags & Leg::IS_FIRST)) {
        UNROLL for (int i = 0; i < dq.SIZE; i += 4) {
          const float4 others = __ldcg(sum + 8 * i);
          dq[i] += others.x, dq[i + 1] += others.y, dq[i + 2] += others.z, dq[i + 3] += others.w;
        }
      }
      const Rows rows = dq_rows(p, q, leg.head, leg.query);
      store_rows(p.dq, {p.heads, p.dim}, rows, row, dq, {p.scale, p.scale}, staging, column);
    } else if (is_live && CAN_RELAY && flags & Leg::IS_FIRST) {
      UNROLL for (int i = 0; i < dq.SIZE; i += 4) __stcg(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    } else if (is_live) {
      UNROLL for (int i = 0; i < dq.SIZE; i += 4) atomic_add(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    }
    __syncwarp();
    if (piece + 2 >= PIECES) done[ring.slot(step)].arrive_as_warp();
  }
};
