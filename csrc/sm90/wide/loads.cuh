// The wide kernel's shared memory, and the warps that fill it.
#pragma once
#include "common/scheduler.cuh"
#if !IS_BACKWARD
#include "sm90/cache.cuh"
#endif

enum Result { OUT, DQ, DK, DV };
constexpr bool NEEDS_GRAD_WEIGHTS = RESULT == DQ || RESULT == DK;
constexpr int OUTPUT_WARPS = 4 * OUTPUT_GROUPS;
constexpr int LOADING_WARPS = GATHERS ? 3 : 1 + NEEDS_GRAD_WEIGHTS;
static_assert(BLOCK_Q == 64 && BLOCK_KV == 64 && DIM >= DIM_V);

using Block = Matrix<64, DIM>;
using Panel = Matrix<64, 64>;

// Each summing warpgroup has its part of a block's panels, and those that none has go with the first. A part is
// loaded and released on its own, because two blocks may be all that fit.
constexpr int SUM_COLUMNS = (NEEDS_GRAD_WEIGHTS ? DIM : DIM_V) / OUTPUT_GROUPS, PARTS = OUTPUT_GROUPS;
DEVICE constexpr int part_of(int panel) { return panel / (SUM_COLUMNS / 64) % PARTS; }

// Where a step takes two blocks, each slot keeps to one reader, who so sees every phase of its barriers.
static_assert(STAGES % 2 == 0 || NEEDS_GRAD_WEIGHTS);

struct Shared {
  Block own[TILE_STAGES];  // the tile's queries, or its keys
  Block blocks[STAGES];
  Panel weights;  // or the gradients of the scores
#if PANEL_STAGES
  Matrix<64, DIM_V> own_factor;  // of the weights' gradient: the tile's grad_out, or its values
  Panel panels[PANEL_STAGES];    // of the other factor
  Ring<PANEL_STAGES> panel_ring;
#endif
  float factors[64];  // for each row of the sum so far
  Ring<TILE_STAGES> own_ring;
  Ring<STAGES> part_rings[PARTS];
  Ring<1> weight_ring, turn_ring;  // the latter tells the second summing warpgroup to begin
  TileChannel tiles;

  DEVICE void init() {
    own_ring.init(CONSUMER_WARPS), weight_ring.init(OUTPUT_WARPS, CONSUMER_WARPS), turn_ring.init(4, CONSUMER_WARPS);
    UNROLL for (auto& ring : part_rings) ring.init(4, GATHERS ? 32 * LOADING_WARPS : 1);
#if PANEL_STAGES
    panel_ring.init(CONSUMER_WARPS);
#endif
    tiles.init(LOADING_WARPS, OUTPUT_WARPS);
  }

  DEVICE void wait_for_part(u32 block, int part) {
    part_rings[part].wait(block);
    if (GATHERS && !WIDENS) fence_async_proxy();
  }

  // Calls `visit` with each tile's number, the tile, and the steps of its mainloop.
  template <class Visit>
  DEVICE void for_each_tile(const Params& p, const Visit& visit) {
    for (u32 n = 0;; ++n) {
      const int count = tiles.receive(n);
      if (count < 0) return;
      visit(n, tiles[n], IS_BACKWARD ? count * p.pack : count);
      tiles.release(n);
    }
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Whether the weights multiply the block that was scored. In absorbed MLA, the value is the start of the key.
DEVICE bool reuses_block(const Params& p) {
  if (RESULT != OUT) return NEEDS_GRAD_WEIGHTS;
  const TokenMap &key = p.key, &value = p.value;
  return key.map.address == value.map.address && p.dim_v <= p.dim && key.slide_bytes == value.slide_bytes &&
         key.row_step == value.row_step && key.token_step == value.token_step && key.head_bytes == value.head_bytes;
}

// A tile of keys takes its queries from last to first, so that tiles that start together share them through L2.
struct Step {
  BlockRange::Block block;
  int head;

  DEVICE Step(const Params& p, const Tile& tile, int number)
      : block(BlockRange::at(tile, IS_BACKWARD ? tile.blocks - 1 - number % tile.blocks : number)),
        head(IS_BACKWARD ? tile.head + number / tile.blocks : tile.head_kv) {}

  // Each lane copies the box at this row of the block, if it is below 64.
  static DEVICE int box_row(const Params& p) { return lane_id() * (p.page_table ? p.box_tokens : 64); }
  DEVICE Corner corner(const Params& p, const Tile& tile, const TokenMap& map) const {
#if IS_BACKWARD
    return clipped_corner(map, tile.q, head, block.token());
#else
    if (p.page_table) return page_corner(p, tile, map, block.token() + box_row(p), box_row(p) < 64);
    return clipped_corner(map, tile.kv.row, tile.kv.start, head, block.token(), tile.end);
#endif
  }
};

DEVICE void schedule_and_load_tiles(const Params& p, Shared& shared) {
  const TokenMap &map = IS_BACKWARD ? p.key : p.query, &factor_map = IS_BACKWARD ? p.value : p.grad_out;
  const int rows = IS_BACKWARD ? 64 : p.tile_tokens * p.pack;
  const int panels = Block::PANELS + NEEDS_GRAD_WEIGHTS * DIM_V / 64;
  Scheduler scheduler(p, shared.tiles);
  for (u32 n = 0; scheduler.publish(n); ++n) {
    const Tile& tile = shared.tiles[n];
    const Sequence own = IS_BACKWARD ? tile.kv : tile.q;
    const int head = IS_BACKWARD ? tile.head_kv : tile.head;
    const Corner corner = clipped_corner(map, own, head, tile.first);
    [[maybe_unused]] const Corner factor_corner = clipped_corner(factor_map, own, head, tile.first);
    const bool is_needed = tile.blocks > 0;
    if (n > 0 && is_needed && elect_one()) Block::prefetch(map.map, corner);
    Barrier& arrived = shared.own_ring.acquire(n, is_needed * panels * rows * ROW_BYTES);
    if (is_needed && elect_one()) {
      shared.own[shared.own_ring.slot(n)].load(map.map, corner, arrived);
#if PANEL_STAGES
      shared.own_factor.load(factor_map.map, factor_corner, arrived);
#endif
    }
  }
}

// As item n of the ring. `warp` counts the loading warps.
DEVICE void load_block(const Params& p, Shared& shared, const Tile& tile, Step step, const TokenMap& map, int dim,
                       u32 n, int warp) {
  Block& block = shared.blocks[n % STAGES];
#if GATHERS
  const Gather<24> gather(p, tile, map, step.block.token(), 24 * warp);
  if (WIDENS) {
    UNROLL for (auto& ring : shared.part_rings) ring.acquire(n);
    gather.copy_to_widen(dim, block);
    wait_for_copies();
    gather.widen(block), fence_async_proxy();
    UNROLL for (auto& ring : shared.part_rings) ring.full[ring.slot(n)].arrive();
  } else {
    UNROLL for (int part = 0; part < PARTS; ++part) {
      Barrier& arrived = shared.part_rings[part].acquire(n);
      gather.copy(dim, block, [&](int panel) { return part_of(panel) == part; });
      arrived.arrive_after_copies();
    }
  }
#else
  Corner corner = step.corner(p, tile, map);
  const int row = Step::box_row(p);
  UNROLL for (int part = 0; part < PARTS; ++part) {
    int bytes = 0;
    UNROLL for (int panel = 0; panel < Block::PANELS; ++panel) bytes += (part_of(panel) == part) * Block::PANEL_BYTES;
    Barrier& arrived = shared.part_rings[part].acquire(n, bytes);
    UNROLL for (int panel = 0; panel < Block::PANELS; ++panel) {
      corner.at[0] = panel * Block::PANEL_COLUMNS;
      if (part_of(panel) == part && row < 64)
        load_box(block.row(row) + panel * Block::PANEL_BYTES, map.map, corner, arrived);
    }
    __syncwarp();
  }
#endif
}

// Calls `load` with each step of each tile, and asks for the next tile in time.
template <class Load>
DEVICE void load_steps(const Params& p, Shared& shared, const Load& load) {
  shared.for_each_tile(p, [&](u32, const Tile& tile, int steps) {
    for (int step = 0; step <= steps; ++step) {
      if (step == max(steps - LOOKAHEAD, 0)) shared.tiles.wanted.arrive_as_warp();
      if (step < steps) load(tile, Step(p, tile, step));
    }
  });
}

DEVICE void load_blocks(const Params& p, Shared& shared, int warp) {
  const int blocks_in_step = reuses_block(p) ? 1 : 2;
  u32 n = 0;
  load_steps(p, shared, [&](const Tile& tile, Step step) {
    _Pragma("unroll 1") for (int second = 0; second < blocks_in_step; ++second) {
      const TokenMap& map = IS_BACKWARD ? (second ? p.grad_out : p.query) : second ? p.value : p.key;
      load_block(p, shared, tile, step, map, second ? p.dim_v : p.dim, n++, warp);
    }
  });
}

#if PANEL_STAGES
DEVICE void load_panels(const Params& p, Shared& shared) {
  const TokenMap& map = IS_BACKWARD ? p.grad_out : p.value;
  u32 n = 0;
  load_steps(p, shared, [&](const Tile& tile, Step step) {
    Corner corner = step.corner(p, tile, map);
    if (elect_one()) Matrix<64, DIM_V>::prefetch(map.map, corner);
    _Pragma("unroll 1") for (; corner.at[0] < DIM_V; corner.at[0] += Panel::PANEL_COLUMNS, ++n) {
      Barrier& arrived = shared.panel_ring.acquire(n, Panel::BYTES);
      if (elect_one()) shared.panels[shared.panel_ring.slot(n)].load(map.map, corner, arrived);
    }
  });
}
#endif
