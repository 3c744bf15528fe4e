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
  float* sum;  // null after the last step
  int is_first, is_last;
  Rows rows;
  u32 slot;
  bool must_report;
};

// One warp admits the consumers to each leg, and another tells the other blocks when they are done.
struct Relay {
  static constexpr int DEPTH = 4;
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
      for (Walk walk(p, tiles[n], blocks); walk.steps > 0; walk.advance(p), ++step) {
        Barrier& admitted = ring.acquire(step);
        if (lane_id() == 0) plan(p, tiles[n], walk, legs[ring.slot(step)]), admitted.arrive();
        __syncwarp();
      }
      // Others will wait for the next tile by name, so it is not claimed while this one may still be held up.
      if (p.dq_order == STRICT_RELAY) tiles.wanted.arrive_as_warp();
      tiles.release(n);
    }
    Barrier& admitted = ring.acquire(step);
    if (lane_id() == 0) legs[ring.slot(step)].sum = nullptr, admitted.arrive();
  }

  DEVICE void announce(const Params& p) {
    for (u32 step = 0;; ++step) {
      ring.wait(step);
      const Leg& leg = legs[ring.slot(step)];
      if (uniform(!leg.sum)) return;
      done[ring.slot(step)].wait(step / DEPTH);
      if (lane_id() == 0 && leg.must_report) increment_releasing(&p.dq_lines[leg.slot].done);
      __syncwarp();
      ring.release(step);
    }
  }

  DEVICE const Leg& wait(u32 step) {
    ring.wait(step);
    return legs[ring.slot(step)];
  }

  // `warp` counts within the warpgroup.
  DEVICE void deliver(const Params& p, u32 step, int piece, int warp, Fragment<DQ_COLUMNS>& dq, Staging& staging) {
    const Leg leg = wait(step);
    const int row = piece / PIECES_ACROSS * 64 + warp * 16, column = piece % PIECES_ACROSS * DQ_COLUMNS;
    float4* sum = reinterpret_cast<float4*>(leg.sum + row * DIM + column * 16) + lane_id();
    const bool is_live = uniform(row < leg.rows.live);
    if (CAN_RELAY && uniform(leg.is_last)) {
      if (is_live && uniform(!leg.is_first)) {
        UNROLL for (int i = 0; i < dq.SIZE; i += 4) {
          const float4 others = __ldcg(sum + 8 * i);
          dq[i] += others.x, dq[i + 1] += others.y, dq[i + 2] += others.z, dq[i + 3] += others.w;
        }
      }
      store_rows(p.dq, {p.heads, p.dim}, leg.rows, row, dq, {p.scale, p.scale}, staging, column);
    } else if (is_live && CAN_RELAY && uniform(leg.is_first)) {
      UNROLL for (int i = 0; i < dq.SIZE; i += 4) __stcg(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    } else if (is_live) {
      UNROLL for (int i = 0; i < dq.SIZE; i += 4) atomic_add(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    }
    __syncwarp();
    if (piece + 2 >= PIECES) done[ring.slot(step)].arrive_as_warp();
  }

 private:
  static DEVICE void plan(const Params& p, const Tile& tile, const Walk& walk, Leg& leg) {
    leg.sum = dq_sum_of(p, tile.sum_slot + walk.slot(p), 0);
    leg.rows = dq_rows(p, tile.q, walk.head(tile), walk.query);
    leg.is_first = leg.is_last = leg.must_report = false;
    if (p.dq_order == FREELY) return;
    const KeyTiles sharing = key_tiles_of(p, tile.q.len, tile.kv.len, walk.query);
    const u32 slot = leg.slot = tile.slot + walk.slot(p);
    u32 place = u32(tile.first) / BLOCK_KV - sharing.first, done = 0;
    if (p.dq_order == RELAY && sharing.count > 1) {
      const u64 before = increment_acquiring(reinterpret_cast<u64*>(p.dq_lines + slot));
      place = u32(before), done = before >> 32;
    }
    const bool is_last = place + 1 == sharing.count;
    leg.is_first = place == 0, leg.is_last = is_last, leg.must_report = !is_last || p.sum_heads;

    u32 awaited = slot, wanted = is_last || p.dq_order == STRICT_RELAY ? place : min(place, 1);
    if (place == 0 && !is_last && tile.sum_slot != tile.slot) awaited -= p.sum_heads * p.slots, wanted = sharing.count;
    while (done < wanted) done = load_acquiring(&p.dq_lines[awaited].done);
  }
};
