// The backward pass's shared memory, and the two warps that fill it.
#pragma once
#include "backward_scratch.cuh"
#include "masking.cuh"

using KeyBlock = Matrix<BLOCK_KV, DIM>;
using ValueBlock = Matrix<BLOCK_KV, DIM_V>;
using QueryBlock = Matrix<BLOCK_Q, DIM>;
using GradOutBlock = Matrix<BLOCK_Q, DIM_V>;
using GradScoreBlock = Matrix<BLOCK_KV, BLOCK_Q>;

struct Shared {
  KeyBlock keys[TILE_STAGES];
  QueryBlock queries[STAGES];
  GradOutBlock grad_outs[STAGES];
#if COMPUTES_DK
  ValueBlock values[TILE_STAGES];
  GradScoreBlock grad_scores[2];
#endif
#if STAGES_DQ
  Matrix<16, DQ_COLUMNS * 2> dq_staging[CONSUMER_WARPS];  // holds floats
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
  Barrier grad_scores_written[2];
  TileChannel tiles;
  Anchor anchor;

  DEVICE void init() {
    key_ring.init(CONSUMER_WARPS), query_ring.init(CONSUMER_WARPS), grad_out_ring.init(CONSUMER_WARPS);
    grad_scores_written[0].init(CONSUMER_WARPS), grad_scores_written[1].init(CONSUMER_WARPS);
#if MASK_STAGES
    mask_ring.init(CONSUMER_WARPS);
#endif
    tiles.init();
  }
};
static_assert(sizeof(Shared) <= SHARED_LIMIT);

// A tile's steps: its blocks of queries from last to first, and each for all its heads. Under a causal mask, tiles
// that start together then read the same queries at the same time.
struct Walk {
  int steps, query, head_in_pack = 0;

  DEVICE Walk(const Params& p, const Tile& tile, int blocks)
      : steps(blocks * p.pack), query(uniform(tile.begin) + (blocks - 1) * BLOCK_Q) {}
  DEVICE void advance(const Params& p) {
    --steps;
    if (++head_in_pack == p.pack) head_in_pack = 0, query -= BLOCK_Q;
  }
  DEVICE int head(const Tile& tile) const { return tile.head + head_in_pack; }
  DEVICE int slot(const Params& p, const Tile& tile) const { return first_slot(p, tile.q, tile.sequence) + u32(query) / BLOCK_Q; }
};

DEVICE void schedule_and_load_keys(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const Corner corner = clipped_corner(p.kv, tile.kv, tile.head_kv, tile.first);
    if (TILE_STAGES == 1 && elect_one()) {
      KeyBlock::prefetch(p.key, corner);
      if (COMPUTES_DK) ValueBlock::prefetch(p.value, corner);
    }
    Barrier& arrived = shared.key_ring.acquire(n, KeyBlock::BYTES + (COMPUTES_DK ? ValueBlock::BYTES : 0));
    if (elect_one()) {
      shared.keys[shared.key_ring.slot(n)].load(p.key, corner, arrived);
#if COMPUTES_DK
      shared.values[shared.key_ring.slot(n)].load(p.value, corner, arrived);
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
      const Corner corner = clipped_corner(p.q, tile.q, walk.head(tile), walk.query);
      const u32 slot = shared.query_ring.slot(step);
      Barrier& grad_out_arrived = shared.grad_out_ring.acquire(step, GradOutBlock::BYTES);
      if (elect_one()) shared.grad_outs[slot].load(p.grad_out, corner, grad_out_arrived);
      Barrier& query_arrived = shared.query_ring.acquire(step, QueryBlock::BYTES + sizeof(Statistics));
      if (elect_one()) {
        shared.queries[slot].load(p.query, corner, query_arrived);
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
