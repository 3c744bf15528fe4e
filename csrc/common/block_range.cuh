// Which blocks a tile's mainloop visits, and which of them need masking. A BlockRange has:
//
//   plan(p, tile)       for the scheduler's warp: sets the tile's blocks, and each warpgroup's share of them
//   at(tile, block)     where that block begins, and whether a mask may hide anything in it
//   enter(tile, group)  then, for that warpgroup, needs_mask(token): whether the band or the length hides anything
#pragma once
#include "common/neighborhood.cuh"

// A tile's own token t sees the other side's from t + behind to t + ahead.
struct Reach {
  int behind, ahead;

  DEVICE Reach(const Params& p, int shift)
      : behind(IS_BACKWARD ? -shift - p.right : shift - p.left), ahead(IS_BACKWARD ? p.left - shift : shift + p.right) {
  }
};

// Counted from the tile's first.
DEVICE int token_of_row(const Params& p, int row) { return IS_BACKWARD ? row : row * p.pack_reciprocal >> 16; }

// Consecutive blocks, between the two edges of a causal mask or a window.
class Band {
  int clear_begin, clear_end;

 public:
  struct Block {
    int first;

    DEVICE int token() const { return first; }
    DEVICE bool is_partial() const { return true; }
  };
  static DEVICE Block at(const Tile& tile, int block) { return {tile.begin + block * LOOP_BLOCK}; }

  DEVICE void enter(const Tile& tile, int group) {
    clear_begin = uniform(tile.shares[group].clear_begin), clear_end = uniform(tile.shares[group].clear_end);
  }
  DEVICE void mask_every_block() { clear_end = 0; }
  DEVICE bool needs_mask(int token) const { return token < clear_begin || token + LOOP_BLOCK > clear_end; }

  // Each of the first lanes also works out the share of the warpgroup with its number.
  static DEVICE void plan(const Params& p, Tile& tile) {
    const int first = tile.first, last = tile.last, shift = tile.shift;
    const int split = BALANCES && p.splits == 1 ? 0 : tile.split;  // a piece is a range of keys instead
    const int loop_len = IS_BACKWARD ? tile.q.len : tile.kv.len;
    const auto [behind, ahead] = Reach(p, shift);
    int begin = max(first + behind, 0);
    int end = clamp(last + ahead + 1, 0, loop_len);
#if !IS_BACKWARD
    tile.first_seen = begin;
#endif
#if BALANCES
    begin = max(begin, tile.keys_from), end = min(end, tile.keys_to);
    const int next_split = (begin / SPLIT_UNIT + 1) * SPLIT_UNIT;
    tile.continues = FOLDS_SPLITS && last >= first && next_split < end;
    if (FOLDS_SPLITS) end = min(end, next_split);
#endif
    tile.end = end;
    const bool sees_any = last >= first && end > begin;
    constexpr bool IS_ALIGNED = IS_BACKWARD || HAS_LISTS || MASK == FULL_MASK || BALANCES || IS_INVARIANT;
    if (IS_ALIGNED || p.page_table) begin -= u32(begin) % LOOP_BLOCK;
    const u32 all_blocks = sees_any ? u32(end - begin + LOOP_BLOCK - 1) / LOOP_BLOCK : 0;
    u32 from = all_blocks * split / p.splits, to = all_blocks * (split + 1) / p.splits;
    tile.stream_k.narrow(p, from, to);
    const int blocks = tile.blocks = to - from;
    tile.begin = begin += from * LOOP_BLOCK;

    const int group = lane_id();
    if (group >= CONSUMERS) return;
    const int low = first + token_of_row(p, 64 * group), full = first + token_of_row(p, 64 * group + 63);
    const int high = min(full, last);
    Share share;
    share.from = min(u32(max(low + behind - begin, 0)) / LOOP_BLOCK, blocks);
    share.to = min(u32(max(min(high + ahead + 1, end) - begin, 0) + LOOP_BLOCK - 1) / LOOP_BLOCK, blocks);
    if (low > high || share.to <= share.from) share.from = share.to = 0;
    share.clear_begin = high + behind;
    // Queries past the end have no weight as it is, but keys past the end must be hidden.
    if (IS_BACKWARD) share.clear_end = high < full ? 0 : low + ahead + 1;
    else share.clear_end = min(low + ahead + 1, loop_len);
    tile.shares[group] = share;
  }
};

#if HAS_LISTS
// Those of the band's blocks that the mask does not hide. A small call has no lists, and masks all of them.
class BlockList : public Band {
 public:
  using Block = Entry;
  static DEVICE Entry at(const Tile& tile, int block) {
    if (!tile.list) return Entry::of(u32(tile.begin) / LOOP_BLOCK + block, Entry::ALL_PARTIAL);
    // Wrong offsets can leave a list unwritten.
    return {min(tile.list[block].bits, Entry::of(u32(tile.end - 1) / LOOP_BLOCK, Entry::ALL_PARTIAL).bits)};
  }

  static DEVICE void plan(const Params& p, Tile& tile) {
    Band::plan(p, tile);
    __syncwarp();
    tile.list = nullptr;
    if (!p.lists.entries || tile.last < tile.first || tile.end == 0) return;
    const u32 own =
        first_listed_tile(p, IS_BACKWARD ? tile.kv : tile.q, tile.sequence) + u32(tile.first) / p.tile_tokens;
    const i64 list = i64(list_unit(p, tile.sequence, tile.pack)) * p.lists.tiles + own;
    const ListHead& head = p.lists.heads[list];
    const int group = min(lane_id(), CONSUMERS - 1), seen_from = head.from[group], seen_to = head.to[group];
    const u32 count = min(u32(head.count), p.lists.blocks);
    const int from = count * tile.split / p.splits, blocks = count * (tile.split + 1) / p.splits - from;
    tile.blocks = blocks, tile.list = p.lists.entries + list * p.lists.blocks + from;
    Share& share = tile.shares[group];
    const int share_from = clamp(seen_from - from, 0, blocks), share_to = clamp(seen_to - from, 0, blocks);
    share.from = share_from < share_to ? share_from : 0, share.to = share_from < share_to ? share_to : 0;
  }
};

using BlockRange = BlockList;
#elif HAS_INDICES
// The tile has one query, and its blocks are stretches of that query's key_indices.
class IndexList : public Band {
 public:
  static DEVICE void plan(const Params& p, Tile& tile) {
    Band::plan(p, tile);
    __syncwarp();
    const bool sees_any = tile.last >= tile.first && tile.end > tile.first_seen;
    const u32 all_blocks = sees_any * ceil_div(p.index_count, LOOP_BLOCK), from = all_blocks * tile.split / p.splits;
    tile.blocks = all_blocks * (tile.split + 1) / p.splits - from, tile.begin = from * LOOP_BLOCK;
    const i64 list = (tile.q.first(p.q) + tile.first) * p.index_heads + min(tile.head_kv, p.index_heads - 1);
    tile.indices = p.key_indices + list * p.index_count;
  }
};

using BlockRange = IndexList;
#elif HAS_GRID
using BlockRange = Neighborhood;
#else
using BlockRange = Band;
#endif

// The key that a place in the mainloop stands for, counted as Block::token() counts. It may lie outside the sequence.
DEVICE int key_at(const Params& p, const Tile& tile, int place) {
#if HAS_INDICES
  if (place + 2 * LOOP_BLOCK < p.index_count) prefetch_to_l1(tile.indices + place + 2 * LOOP_BLOCK);
  return place < p.index_count ? tile.indices[place] : -1;
#else
  return place;
#endif
}

constexpr bool SENDS_BLOCKS = HAS_LISTS || HAS_GRID;  // since one does not follow from the one before
#if HAS_GRID
using Visible = VisibleWindows;
#else
using Visible = VisibleBits;

DEVICE Corner tile_corner(const Params&, const TokenMap& map, const Tile& tile, int head) {
  return clipped_corner(map, IS_BACKWARD ? tile.kv : tile.q, head, tile.first);
}
#endif

// The warp that loads a step's block tells the consumers which it is. It is never this many steps ahead of them.
struct BlockChannel {
  static constexpr int DEPTH = 16;
  static_assert(STAGES + STORED_STAGES < DEPTH);
  BlockRange::Block blocks[SENDS_BLOCKS ? DEPTH : 1];

  DEVICE void send(u32 step, BlockRange::Block block) {
    if (SENDS_BLOCKS) blocks[step % DEPTH] = block, __syncwarp();
  }
#if HAS_LISTS
  DEVICE Entry receive(u32 step) const { return {u32(uniform(blocks[step % DEPTH].bits))}; }
#elif HAS_GRID
  DEVICE Neighborhood::Block receive(u32 step) const {
    Neighborhood::Block block = blocks[step % DEPTH];
    block.bits = uniform(block.bits);
    return block;
  }
#endif
};
