// The forward pass's shared memory, and the warps that fill it.
#pragma once
#include "common/scheduler.cuh"
#include "sm90/forward/float8.cuh"

using QueryBlock = Matrix<BLOCK_Q, DIM>;
using KeyBlock = Matrix<BLOCK_KV, DIM>;
using ValueBlock = Matrix<BLOCK_KV, DIM_V>;

struct Shared {
  QueryBlock queries[TILE_STAGES];
  KeyBlock keys[STAGES];
#if IS_FLOAT8
  ValueBlock stored_values[STAGES];
  Matrix<DIM_V, BLOCK_KV> values[STAGES];
  Carry carries[CONSUMER_WARPS];
  Ring<STAGES> stored_ring;
#else
  ValueBlock values[STAGES];
#endif
#if MASK_STAGES
  MaskBlock masks[MASK_STAGES];
  Ring<MASK_STAGES> mask_ring;
#endif
  Ring<TILE_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  TileChannel tiles;
  BlockChannel blocks;

  DEVICE void init() {
    query_ring.init(CONSUMER_WARPS), key_ring.init(CONSUMER_WARPS);
#if IS_FLOAT8
    stored_ring.init(TRANSPOSING_WARPS), value_ring.init(CONSUMER_WARPS, TRANSPOSING_WARPS);
#else
    value_ring.init(CONSUMER_WARPS);
#endif
#if MASK_STAGES
    mask_ring.init(CONSUMER_WARPS);
#endif
    tiles.init(1, IS_FLOAT8 * TRANSPOSING_WARPS);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void schedule_and_load_queries(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const Corner corner = clipped_corner(p.query, tile.q, tile.head, tile.first);
    const bool is_needed = !HAS_LISTS || tile.blocks > 0;
    if (TILE_STAGES == 1 && is_needed && elect_one()) QueryBlock::prefetch(p.query.map, corner);
    Barrier& arrived =
        shared.query_ring.acquire(n, is_needed * QueryBlock::PANELS * p.tile_tokens * p.pack * ROW_BYTES);
    if (is_needed && elect_one()) shared.queries[shared.query_ring.slot(n)].load(p.query.map, corner, arrived);
  }
}

// Loads the keys, or values, from `key` on as item `step` of their ring. From a paged cache, each lane copies a box.
template <class Block>
DEVICE void load_block(const Params& p, const Tile& tile, const TokenMap& map, int key, Block* blocks,
                       Ring<STAGES>& ring, u32 step) {
  if (!p.page_table) {
    const Corner corner = clipped_corner(map, tile.kv.row, tile.kv.start, tile.head_kv, key, tile.end);
    Barrier& arrived = ring.acquire(step, Block::BYTES);
    if (elect_one()) blocks[ring.slot(step)].load(map.map, corner, arrived);
    return;
  }
  const int row = lane_id() * p.box_tokens;
  key += row;
  const u32 entry = u32(key) / p.kv.tokens;
  const int page = row < BLOCK_KV && key < tile.end ? p.page_table[i64(tile.sequence) * p.table_width + entry] : 0;
  const int page_start = entry * p.kv.tokens, used = clamp(tile.end - page_start, 0, p.kv.tokens);
  const Corner corner = clipped_corner(map, clamp(page, 0, p.pages - 1), 0, tile.head_kv, key - page_start, used);
  Barrier& arrived = ring.acquire(step, Block::BYTES);
  if (row < BLOCK_KV) blocks[ring.slot(step)].load(map.map, corner, arrived, row);
  __syncwarp();
}

DEVICE void load_keys_and_values(const Params& p, Shared& shared) {
#if IS_FLOAT8
  ValueBlock* values = shared.stored_values;
  Ring<STAGES>& value_ring = shared.stored_ring;
#else
  ValueBlock* values = shared.values;
  Ring<STAGES>& value_ring = shared.value_ring;
#endif
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    const Tile& tile = shared.tiles[n];
    // Keys run one block ahead of values, as they do in the consumers.
    for (int block = 0, key = 0; block <= blocks; ++block) {
      if (block == max(blocks - LOOKAHEAD, 0)) shared.tiles.wanted.arrive_as_warp();
      const int previous_key = key;
      if (block < blocks) {
        const BlockRange::Block own = BlockRange::at(tile, block);
        key = own.token();
        shared.blocks.send(step + block, own);
        load_block(p, tile, p.key, key, shared.keys, shared.key_ring, step + block);
#if MASK_STAGES
        const bool is_needed = HAS_FLOAT_MASK || own.is_partial();
        Barrier& arrived =
            shared.mask_ring.acquire(step + block, is_needed * MaskBlock::PANELS * p.tile_tokens * ROW_BYTES);
        MaskBlock& mask = shared.masks[shared.mask_ring.slot(step + block)];
        if (is_needed && elect_one()) mask.load(p.mask, mask_corner(p, tile, tile.head, tile.first, key), arrived);
#endif
      }
      if (block > 0) load_block(p, tile, p.value, previous_key, values, value_ring, step + block - 1);
    }
    step += blocks;
    shared.tiles.release(n);
  }
}

#if IS_FLOAT8
DEVICE void transpose_all_values(Shared& shared, int warp) {
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    shared.tiles.release(n);
    for (int block = 0; block < blocks; ++block, ++step) {
      const u32 slot = shared.value_ring.slot(step);
      shared.stored_ring.wait(step);
      Barrier& transposed = shared.value_ring.acquire(step);
      transpose_values(shared.stored_values[slot], shared.values[slot], warp);
      fence_async_proxy();
      __syncwarp();
      transposed.arrive_as_warp();
      shared.stored_ring.release(step);
    }
  }
}
#endif
