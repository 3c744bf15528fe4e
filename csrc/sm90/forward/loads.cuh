// The forward pass's shared memory, and the warps that fill it.
#pragma once
#include "common/scheduler.cuh"
#include "sm90/cache.cuh"
#include "sm90/forward/float8.cuh"

using QueryBlock = Matrix<BLOCK_Q, DIM>;
using KeyBlock = Matrix<BLOCK_KV, DIM>;
using ValueBlock = Matrix<BLOCK_KV, DIM_V>;

// Pages take many instructions to load, so where there may be any, keys and values get a warp each if there are two
// to spare. A gather of keys is also the first to read the page table, and two warps share it.
constexpr int KEY_WARPS = GATHERS && !IS_FLOAT8 ? 2 : 1;
constexpr int LOADING_WARPS = KEY_WARPS + ((GATHERS || BALANCES || HAS_LISTS) && !IS_FLOAT8);
constexpr int LOAD_ARRIVALS = GATHERS ? 32 : 1, KEY_ARRIVALS = KEY_WARPS * LOAD_ARRIVALS;
constexpr int WIDENING_WARPS = 4;

struct Shared {
  QueryBlock queries[TILE_STAGES];
  KeyBlock keys[STAGES];
#if IS_FLOAT8
  ValueBlock stored_values[STAGES];
  Matrix<DIM_V, BLOCK_KV> values[STAGES];
  Carry carries[CONSUMER_WARPS];
  Ring<STAGES> stored_value_ring;
#else
  ValueBlock values[STAGES];
#endif
#if WIDENS
  Matrix<BLOCK_KV, DIM, u8> stored_keys[STORED_STAGES];
  Matrix<BLOCK_KV, DIM_V, u8> stored_values[STORED_STAGES];
#endif
#if MASK_STAGES
  MaskBlock masks[MASK_STAGES];
  Ring<MASK_STAGES> mask_ring;
#endif
#if WIDENS
  Ring<STORED_STAGES> stored_key_ring, stored_value_ring;
#endif
  Ring<TILE_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  TileChannel tiles;
  BlockChannel blocks;

  DEVICE void init() {
    query_ring.init(CONSUMER_WARPS), key_ring.init(CONSUMER_WARPS, WIDENS ? WIDENING_WARPS : KEY_ARRIVALS);
    value_ring.init(CONSUMER_WARPS, WIDENS ? WIDENING_WARPS : IS_FLOAT8 ? TRANSPOSING_WARPS : LOAD_ARRIVALS);
#if IS_FLOAT8
    stored_value_ring.init(TRANSPOSING_WARPS, LOAD_ARRIVALS);
#elif WIDENS
    stored_key_ring.init(WIDENING_WARPS, KEY_ARRIVALS), stored_value_ring.init(WIDENING_WARPS, LOAD_ARRIVALS);
#endif
#if MASK_STAGES
    mask_ring.init(CONSUMER_WARPS);
#endif
    tiles.init(LOADING_WARPS, IS_FLOAT8 * TRANSPOSING_WARPS + WIDENS * WIDENING_WARPS);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void schedule_and_load_queries(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const Corner corner = tile_corner(p, p.query, tile, tile.head);
    const bool is_needed = !HAS_LISTS || tile.blocks > 0;
    if (TILE_STAGES == 1 && is_needed && elect_one()) QueryBlock::prefetch(p.query.map, corner);
    Barrier& arrived =
        shared.query_ring.acquire(n, is_needed * QueryBlock::PANELS * p.tile_tokens * p.pack * ROW_BYTES);
    if (is_needed && elect_one()) shared.queries[shared.query_ring.slot(n)].load(p.query.map, corner, arrived);
  }
}

// Loads a block of keys, or values, as item `step` of their ring. From a paged cache, each lane copies a box.
template <int Warps, class Block, int Stages>
DEVICE void load_block(const Params& p, const Tile& tile, const TokenMap& map, int dim, BlockRange::Block block,
                       Block* blocks, Ring<Stages>& ring, u32 step) {
  int key = block.token();
  if (GATHERS) {
    constexpr int ROWS = BLOCK_KV / Warps;
    const Gather<ROWS> gather(p, tile, map, key, threadIdx.x / 32 % Warps * ROWS);
    Barrier& arrived = ring.acquire(step);
    gather.copy(dim, blocks[ring.slot(step)]);
    arrived.arrive_after_copies();
    return;
  }
  if (HAS_GRID || !p.page_table) {
#if HAS_GRID
    const Corner corner = block_corner(p, map, tile, tile.head_kv, block);
#else
    const Corner corner = clipped_corner(map, tile.kv.row, tile.kv.start, tile.head_kv, key, tile.end);
#endif
    Barrier& arrived = ring.acquire(step, Block::BYTES);
    if (elect_one()) blocks[ring.slot(step)].load(map.map, corner, arrived);
    return;
  }
  const int row = lane_id() * p.box_tokens;
  const Corner corner = page_corner(p, tile, map, key + row, row < BLOCK_KV);
  Barrier& arrived = ring.acquire(step, Block::BYTES);
  if (row < BLOCK_KV) blocks[ring.slot(step)].load(map.map, corner, arrived, row);
  __syncwarp();
}

#if MASK_STAGES
DEVICE void load_mask(const Params& p, Shared& shared, const Tile& tile, BlockRange::Block block, u32 step) {
  const bool is_needed = HAS_FLOAT_MASK || block.is_partial();
  Barrier& arrived = shared.mask_ring.acquire(step, is_needed * MaskBlock::PANELS * p.tile_tokens * ROW_BYTES);
  MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
  if (is_needed && elect_one()) mask.load(p.mask, mask_corner(p, tile, tile.head, tile.first, block.token()), arrived);
}
#endif

// `warp` counts the loading warps.
DEVICE void load_keys_and_values(const Params& p, Shared& shared, int warp) {
#if WIDENS
  auto& keys = shared.stored_keys;
  auto& key_ring = shared.stored_key_ring;
#else
  auto& keys = shared.keys;
  auto& key_ring = shared.key_ring;
#endif
#if WIDENS || IS_FLOAT8
  auto& values = shared.stored_values;
  auto& value_ring = shared.stored_value_ring;
#else
  auto& values = shared.values;
  auto& value_ring = shared.value_ring;
#endif
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    const Tile& tile = shared.tiles[n];
    // Keys run one block ahead of values, as they do in the consumers.
    BlockRange::Block own = {};
    for (int block = 0; block <= blocks; ++block) {
      if (block == max(blocks - LOOKAHEAD, 0)) shared.tiles.wanted.arrive_as_warp();
      const BlockRange::Block previous = own;
      if (block < blocks) {
        own = BlockRange::at(tile, block);
        if (warp == 0) shared.blocks.send(step + block, own);
        if (warp < KEY_WARPS) load_block<KEY_WARPS>(p, tile, p.key, p.dim, own, keys, key_ring, step + block);
#if MASK_STAGES
        if (warp == 0) load_mask(p, shared, tile, own, step + block);
#endif
      }
      if (block > 0 && warp == LOADING_WARPS - 1)
        load_block<1>(p, tile, p.value, p.dim_v, previous, values, value_ring, step + block - 1);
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
      shared.stored_value_ring.wait(step);
      Barrier& transposed = shared.value_ring.acquire(step);
      transpose_values(shared.stored_values[slot], shared.values[slot], warp);
      fence_async_proxy();
      __syncwarp();
      transposed.arrive_as_warp();
      shared.stored_value_ring.release(step);
    }
  }
}
#endif

#if WIDENS
template <class Stored, class Wide>
DEVICE void widen_item(Stored* stored, Ring<STORED_STAGES>& stored_ring, Wide* wide, Ring<STAGES>& ring, u32 step) {
  stored_ring.wait(step);
  Barrier& widened = ring.acquire(step);
  widen_block(stored[stored_ring.slot(step)], wide[ring.slot(step)]);
  fence_async_proxy();
  __syncwarp();
  widened.arrive_as_warp();
  stored_ring.release(step);
}

// In the order in which they are loaded.
DEVICE void widen_keys_and_values(Shared& shared) {
  u32 step = 0;
  for (u32 n = 0;; ++n) {
    const int blocks = shared.tiles.receive(n);
    if (blocks < 0) return;
    shared.tiles.release(n);
    for (int block = 0; block <= blocks; ++block) {
      if (block < blocks)
        widen_item(shared.stored_keys, shared.stored_key_ring, shared.keys, shared.key_ring, step + block);
      if (block > 0)
        widen_item(shared.stored_values, shared.stored_value_ring, shared.values, shared.value_ring, step + block - 1);
    }
    step += blocks;
  }
}
#endif
