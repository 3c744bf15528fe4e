// How the tiles that share a block of queries add up its dQ.
//
// They add into a float sum in L2, in one of two ways:
// - Unordered. A kernel before zeroes the sums, and one after rounds them.
// - In order, which saves both passes over memory. Each tile takes a turn from a semaphore: the first stores the sum,
//   the next ones wait for that and add to it, and the last waits for them all, reads the sum and writes dQ.
// In arrival order, a tile only waits for others that are about to deliver. In key order each waits for all before
// it, so dQ repeats bit for bit; those tiles are ahead of it in the queue.
//
// Only a few heads are in flight at once, so in a dense batch the ordered sums go round a ring buffer. The first tile
// makes sure that the head that last had the place, far ahead in the queue, is done with it.
#pragma once
#include "sm90/backward/scratch.cuh"
#include "sm90/backward/query_loop.cuh"

// A step's dQ is cut into pieces of 64 x DQ_COLUMNS, which the two warpgroups take in turn.
constexpr int PIECES_ACROSS = ceil_div(DIM, DQ_COLUMNS);
constexpr int PIECES = BLOCK_Q / 64 * PIECES_ACROSS;
constexpr int DQ_WARPS = PIECES == 1 ? 4 : CONSUMER_WARPS;  // that have a piece in any one step
DEVICE int first_piece(int group, u32 step) { return (group + step * PIECES) % 2; }

// What to do with one step's dQ.
struct alignas(16) DqStep {
  enum : u32 { IS_FIRST = 1, IS_LAST = 2, MUST_REPORT = 4, IS_END = 8 };
  u32 sum_group, query;
  u32 slot;
  u32 flags : 4, head : 28;
};

// One step of a tile, waiting for its turn.
class DqTurn {
  DqStep dq_step;
  u32 place, sharers;

 public:
  DqTurn() = default;
  DEVICE DqTurn(const Params& p, const Tile& tile, const QueryLoop& loop)
      : dq_step{tile.sum_group + loop.sum_group(p), u32(loop.query), tile.slot + loop.slot(p), 0,
                u32(loop.head(tile))} {
    if (!WRITES_DQ) return;
    const KeyTiles sharing = key_tiles_of(p, tile.q.len, tile.kv.len, loop.query);
    place = u32(tile.first) / BLOCK_KV - sharing.first, sharers = sharing.count;
    if (HAS_LISTS && p.lists.entries && p.dq_order != UNORDERED)
      place = 0, sharers = p.dq_sharers[min(dq_step.slot, p.batch * p.heads * p.slots - 1)];
  }

  // Returns once those that must go before it have delivered.
  DEVICE const DqStep& take_turn(const Params& p) {
    if (!WRITES_DQ || p.dq_order == UNORDERED) return dq_step;
    u32 done = 0;
    if (p.dq_order == ARRIVAL_ORDER && sharers > 1) {
      const u64 before = increment_acquiring(reinterpret_cast<u64*>(p.dq_semaphores + dq_step.slot));
      place = u32(before), done = before >> 32;
    }
    const bool is_last = place + 1 == sharers;
    dq_step.flags =
        (place == 0) * DqStep::IS_FIRST | is_last * DqStep::IS_LAST | (!is_last || p.sum_heads) * DqStep::MUST_REPORT;

    u32 awaited = dq_step.slot, wanted = is_last || p.dq_order == KEY_ORDER ? place : min(place, 1);
    const u32 ring_slots = p.sum_heads * p.slots;
    if (place == 0 && !is_last && ring_slots && awaited >= ring_slots) awaited -= ring_slots, wanted = sharers;
    // Under lists that head may have had other tiles, or too few to use the sum.
    if (HAS_LISTS && p.lists.entries && awaited != dq_step.slot)
      while ((wanted = p.dq_sharers[awaited]) < 2 && awaited >= ring_slots) awaited -= ring_slots;
    while (done < wanted) done = load_acquiring(&p.dq_semaphores[awaited].done);
    return dq_step;
  }
};

// One warp admits the consumers to each step's sum, and another tells the other blocks when they are done.
struct DqAccumulator {
  static constexpr int DEPTH = 2;  // a turn taken sooner keeps others waiting
  Ring<DEPTH> ring;
  Barrier done[DEPTH];
  DqStep dq_steps[DEPTH];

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
      if (p.dq_order != KEY_ORDER) tiles.wanted.arrive_as_warp();
      // The MMAs leave this warp so little of shared memory that a dozen reads outlast a step. So each lane
      // works out a step at once, and then they take turns.
      DqTurn turn;
      _Pragma("unroll 1") for (u32 number = 0; number < blocks * p.pack; ++number, ++step) {
        if (number % 32 == 0) turn = DqTurn(p, tiles[n], QueryLoop(p, tiles[n], blocks, number + lane_id()));
        Barrier& admitted = ring.acquire(step);
        if (lane_id() == number % 32) dq_steps[ring.slot(step)] = turn.take_turn(p), admitted.arrive();
        __syncwarp();
      }
      // Others will wait for the next tile by name, so it is not claimed while this one may still be held up.
      if (p.dq_order == KEY_ORDER) tiles.wanted.arrive_as_warp();
      // A second part waits for its first, which must not wait for a turn that the tile after it has taken.
      if (tiles[n].stream_k.is(p, SECOND_PART)) tiles[n].stream_k.wait_for_first_part(p);
      tiles.release(n);
    }
    Barrier& admitted = ring.acquire(step);
    if (lane_id() == 0) dq_steps[ring.slot(step)].flags = DqStep::IS_END, admitted.arrive();
  }

  DEVICE void announce(const Params& p) {
    for (u32 step = 0;; ++step) {
      ring.wait(step);
      const u32 slot = dq_steps[ring.slot(step)].slot, flags = uniform(dq_steps[ring.slot(step)].flags);
      if (flags & DqStep::IS_END) return;
      done[ring.slot(step)].wait(step / DEPTH);
      ring.release(step);
      if (lane_id() == 0 && flags & DqStep::MUST_REPORT) increment_releasing(&p.dq_semaphores[slot].done);
      __syncwarp();
    }
  }

  DEVICE DqStep wait(u32 step) {
    ring.wait(step);
    return dq_steps[ring.slot(step)];
  }

  // `warp` counts within the warpgroup. `q_len` spares a read of shared memory.
  DEVICE void deliver(const Params& p, u32 step, const DqStep& dq_step, const Sequence& q, int q_len, int piece,
                      int warp, Fragment<DQ_COLUMNS>& dq, Staging& staging) {
    const u32 flags = uniform(dq_step.flags);
    const int row = piece / PIECES_ACROSS * 64 + warp * 16, column = piece % PIECES_ACROSS * DQ_COLUMNS;
    float4* sum = reinterpret_cast<float4*>(dq_sum_of(p, dq_step.sum_group + row / 16) + column * 16) + lane_id();
    const bool is_live = uniform(int(dq_step.query) + row < q_len);
    // The last piece may reach past the sum.
    const auto is_inside = [&](int i) { return 2 * i < DIM - (PIECES_ACROSS - 1) * DQ_COLUMNS || column + 2 * i < DIM; };
    if (WRITES_DQ && flags & DqStep::IS_LAST) {
      if (is_live && !(flags & DqStep::IS_FIRST)) {
        UNROLL for (int i = 0; i < dq.SIZE && is_inside(i); i += 4) {
          const float4 others = __ldcg(sum + 8 * i);
          dq[i] += others.x, dq[i + 1] += others.y, dq[i + 2] += others.z, dq[i + 3] += others.w;
        }
      }
      const Rows rows = dq_rows(p, q, dq_step.head, dq_step.query);
      if (HAS_STAGING) store_rows(p.dq, {p.heads, p.dim}, rows, row, dq, {p.scale, p.scale}, staging, column);
      else store_rows_directly(p.dq, {p.heads, p.dim}, rows, row, dq, {p.scale, p.scale}, column);
    } else if (is_live && WRITES_DQ && flags & DqStep::IS_FIRST) {
      UNROLL for (int i = 0; i < dq.SIZE && is_inside(i); i += 4) __stcg(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    } else if (is_live) {
      UNROLL for (int i = 0; i < dq.SIZE && is_inside(i); i += 4) atomic_add(sum + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    }
    __syncwarp();
    if (piece + 2 >= PIECES) done[ring.slot(step)].arrive_as_warp();
  }
};
