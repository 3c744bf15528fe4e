// The backward pass's shared memory, and the warps that fill and empty it.
#pragma once
#include "backward_scratch.cuh"
#include "masking.cuh"

using KeyBlock = Matrix<BLOCK_KV, DIM>;
using ValueBlock = Matrix<BLOCK_KV, DIM_V>;
using QueryBlock = Matrix<BLOCK_Q, DIM>;
using GradOutBlock = Matrix<BLOCK_Q, DIM_V>;
using GradScoreBlock = Matrix<BLOCK_KV, BLOCK_Q>;

// A step's dQ is cut into pieces of 64 x DQ_COLUMNS, which the two warpgroups take in turn.
constexpr int PIECES_ACROSS = DIM / DQ_COLUMNS;
constexpr int PIECES = BLOCK_Q / 64 * PIECES_ACROSS;
DEVICE int first_piece(int group, u32 step) { return (group + step * PIECES) % 2; }

// A warp's 16 rows of a piece, laid out as in dq_sum_of.
struct alignas(1024) DqRows {
  float4 at[DQ_COLUMNS / 8][32];
};

struct Shared {
  KeyBlock keys[TILE_STAGES];
  QueryBlock queries[STAGES];
  GradOutBlock grad_outs[STAGES];
#if COMPUTES_DK
  ValueBlock values[TILE_STAGES];
  GradScoreBlock grad_scores[2];
#endif
#if STAGES_DQ
  DqRows dq_rows[CONSUMER_WARPS];
#endif
#if MASK_STAGES
  MaskBlock masks[MASK_STAGES];
#endif
  Statistics statistics[STAGES];
#if MASK_STAGES
  Ring<MASK_STAGES> mask_ring;
#endif
  Ring<TILE_STAGES> key_ring;  // with the values
  Ring<STAGES> query_ring;     // with the statistics
  Ring<STAGES> grad_out_ring;
  Ring<2> grad_score_ring;
  Ring<1> dq_rings[CONSUMERS];
  TileChannel tiles;
  Anchor anchor;

  DEVICE void init() {
    key_ring.init(CONSUMER_WARPS), query_ring.init(CONSUMER_WARPS), grad_out_ring.init(CONSUMER_WARPS);
    grad_score_ring.init(PIECES == 1 ? 4 : CONSUMER_WARPS, CONSUMER_WARPS);
    dq_rings[0].init(1, 4), dq_rings[1].init(1, 4);
#if MASK_STAGES
    mask_ring.init(CONSUMER_WARPS);
#endif
    tiles.init(STAGES_DQ ? 3 : 1);
  }
};
static_assert(sizeof(Shared) <= SHARED_LIMIT);

// A tile's steps: its blocks of queries from last to first, for each of its heads. Under a causal mask, tiles that
// start together then read the same queries at the same time.
struct Walk {
  int steps, query, head_in_pack = 0, blocks, block = 0;

  DEVICE Walk(const Params& p, const Tile& tile, int blocks)
      : steps(blocks * p.pack), query(uniform(tile.begin) + (blocks - 1) * BLOCK_Q), blocks(blocks) {}
  DEVICE void advance(const Params& p) {
    --steps;
    if (p.pack_outermost) {
      query -= BLOCK_Q;
      if (++block == blocks) block = 0, query += blocks * BLOCK_Q, ++head_in_pack;
    } else if (++head_in_pack == p.pack) {
      head_in_pack = 0, query -= BLOCK_Q;
    }
  }
  DEVICE int head(const Tile& tile) const { return tile.head + head_in_pack; }
  DEVICE int slot(const Params& p, const Tile& tile) const {
    return first_slot(p, tile.q, tile.sequence) + u32(query) / BLOCK_Q;
  }
  // Where warp number `warp` of a warpgroup adds its rows of a piece; null if they are all past the end.
  DEVICE float* dq_sum(const Params& p, const Tile& tile, int piece, int warp) const {
    const int row = piece / PIECES_ACROSS * 64 + warp * 16;
    float* sum = dq_sum_of(p, slot(p, tile), head(tile), row) + piece % PIECES_ACROSS * DQ_COLUMNS * 16;
    return query + row < tile.q.len ? sum : nullptr;
  }
};

DEVICE void schedule_and_load_keys(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const auto corner = [&](const TokenMap& map) { return clipped_corner(map, tile.kv, tile.head_kv, tile.first); };
    if (TILE_STAGES == 1 && elect_one()) {
      KeyBlock::prefetch(p.key.map, corner(p.key));
      if (COMPUTES_DK) ValueBlock::prefetch(p.value.map, corner(p.value));
    }
    Barrier& arrived = shared.key_ring.acquire(n, KeyBlock::BYTES + (COMPUTES_DK ? ValueBlock::BYTES : 0));
    if (elect_one()) {
      shared.keys[shared.key_ring.slot(n)].load(p.key.map, corner(p.key), arrived);
#if COMPUTES_DK
      shared.values[shared.key_ring.slot(n)].load(p.value.map, corner(p.value), arrived);
#endif
    }
  }
}

DEVICE void load_queries(const Params& p, Shared& shared) {
  wait_for_previous_kernel();
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    const Tile& tile = shared.tiles[n];
    Walk walk(p, tile, blocks);
    if (walk.steps <= LOOKAHEAD) shared.tiles.wanted.arrive_as_warp();
    for (; walk.steps > 0; walk.advance(p), ++step) {
      const auto corner = [&](const TokenMap& map) { return clipped_corner(map, tile.q, walk.head(tile), walk.query); };
      const u32 slot = shared.query_ring.slot(step);
      Barrier& grad_out_arrived = shared.grad_out_ring.acquire(step, GradOutBlock::BYTES);
      if (elect_one()) shared.grad_outs[slot].load(p.grad_out.map, corner(p.grad_out), grad_out_arrived);
      Barrier& query_arrived = shared.query_ring.acquire(step, QueryBlock::BYTES + sizeof(Statistics));
      if (elect_one()) {
        shared.queries[slot].load(p.query.map, corner(p.query), query_arrived);
        const Statistics& statistics = statistics_of(p, walk.slot(p, tile), walk.head(tile));
        load_bytes(shared.statistics + slot, &statistics, sizeof(Statistics), query_arrived);
      }
#if MASK_STAGES
      Barrier& mask_arrived = shared.mask_ring.acquire(step, MaskBlock::BYTES);
      MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
      if (elect_one()) mask.load(p.mask, mask_corner(p, tile, walk.head(tile), walk.query, tile.first), mask_arrived);
#endif
      if (walk.steps == LOOKAHEAD + 1) shared.tiles.wanted.arrive_as_warp();
    }
    shared.tiles.release(n);
  }
}

#if STAGES_DQ
// Has the copy engine add one warpgroup's pieces of dQ to their sums.
DEVICE void send_dq(const Params& p, Shared& shared, int group) {
  wait_for_previous_kernel();
  u32 step = 0, sent = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    const Tile& tile = shared.tiles[n];
    for (Walk walk(p, tile, blocks); walk.steps > 0; walk.advance(p), ++step) {
      for (int piece = first_piece(group, step); piece < PIECES; piece += 2, ++sent) {
        float* sum = lane_id() < 4 ? walk.dq_sum(p, tile, piece, lane_id()) : nullptr;
        shared.dq_rings[group].wait(sent);
        fence_async_proxy();
        if (sum) add_floats(sum, shared.dq_rows + 4 * group + lane_id(), sizeof(DqRows));
        wait_for_sources();
        __syncwarp();
        shared.dq_rings[group].release(sent);
      }
    }
    shared.tiles.release(n);
  }
}
#endif
