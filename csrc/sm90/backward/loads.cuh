// The backward pass's shared memory, and the two warps that fill it.
#pragma once
#include "sm90/backward/dq.cuh"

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
#if HAS_STAGING
  Staging staging[CONSUMER_WARPS];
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
  DqAccumulator dq;
  TileChannel tiles;
  BlockChannel blocks;
  Anchor anchor;

  DEVICE void init() {
    key_ring.init(CONSUMER_WARPS), query_ring.init(CONSUMER_WARPS), grad_out_ring.init(CONSUMER_WARPS);
    grad_score_ring.init(DQ_WARPS, CONSUMER_WARPS);
    dq.init();
#if MASK_STAGES
    mask_ring.init(CONSUMER_WARPS);
#endif
    tiles.init(COMPUTES_DK ? 2 : 1);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A launch for dV alone begins once the one before it has waited, so it fills the processors that this leaves idle.
DEVICE void wait_for_statistics() {
  if (COMPUTES_DK) wait_for_previous_kernel();
}

DEVICE void schedule_and_load_keys(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const auto corner = [&](const TokenMap& map) { return tile_corner(p, map, tile, tile.head_kv); };
    const bool is_needed = !HAS_LISTS || tile.blocks > 0;
    if (TILE_STAGES == 1 && is_needed && elect_one()) {
      KeyBlock::prefetch(p.key.map, corner(p.key));
      if (COMPUTES_DK) ValueBlock::prefetch(p.value.map, corner(p.value));
    }
    Barrier& arrived = shared.key_ring.acquire(n, is_needed * (KeyBlock::BYTES + COMPUTES_DK * ValueBlock::BYTES));
    if (is_needed && elect_one()) {
      shared.keys[shared.key_ring.slot(n)].load(p.key.map, corner(p.key), arrived);
#if COMPUTES_DK
      shared.values[shared.key_ring.slot(n)].load(p.value.map, corner(p.value), arrived);
#endif
    }
  }
}

DEVICE void load_queries(const Params& p, Shared& shared) {
  wait_for_statistics();
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    const Tile& tile = shared.tiles[n];
    QueryLoop loop(p, tile, blocks);
    if (loop.steps <= LOOKAHEAD) shared.tiles.wanted.arrive_as_warp();
    for (; loop.steps > 0; loop.advance(p), ++step) {
      const BlockRange::Block block = loop.current(tile);
      if (SENDS_BLOCKS) loop.query = block.token();
      shared.blocks.send(step, block);
#if HAS_GRID
      const auto corner = [&](const TokenMap& map) { return block_corner(p, map, tile, loop.head(tile), block); };
#else
      const auto corner = [&](const TokenMap& map) { return clipped_corner(map, tile.q, loop.head(tile), loop.query); };
#endif
      const u32 slot = shared.query_ring.slot(step);
      Barrier& grad_out_arrived = shared.grad_out_ring.acquire(step, GradOutBlock::BYTES);
      if (elect_one()) shared.grad_outs[slot].load(p.grad_out.map, corner(p.grad_out), grad_out_arrived);
      Barrier& query_arrived = shared.query_ring.acquire(step, QueryBlock::BYTES + sizeof(Statistics));
      if (elect_one()) {
        shared.queries[slot].load(p.query.map, corner(p.query), query_arrived);
        const Statistics& statistics = statistics_of(p, tile.slot + loop.slot(p));
        load_bytes(shared.statistics + slot, &statistics, sizeof(Statistics), query_arrived);
      }
#if MASK_STAGES
      const bool is_needed = HAS_FLOAT_MASK || block.is_partial();
      Barrier& mask_arrived = shared.mask_ring.acquire(step, is_needed * MaskBlock::BYTES);
      MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
      if (is_needed && elect_one())
        mask.load(p.mask, mask_corner(p, tile, loop.head(tile), loop.query, tile.first), mask_arrived);
#endif
      if (loop.steps == LOOKAHEAD + 1) shared.tiles.wanted.arrive_as_warp();
    }
    shared.tiles.release(n);
  }
}
