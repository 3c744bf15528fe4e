// Which blocks a tile's mainloop visits, and which of them need masking. A BlockRange has:
//
//   plan(p, tile)       for the scheduler's warp: sets the tile's blocks, and each warpgroup's share of them
//   token(tile, block)  where that block begins
//   enter(tile, group)  then, for that warpgroup, needs_mask(token)
#pragma once
#include "common/tile.cuh"

// Consecutive blocks, between the two edges of a causal mask or a window.
class Band {
  int clear_begin, clear_end;

 public:
  static DEVICE int token(const Tile& tile, int block) { return tile.begin + block * LOOP_BLOCK; }

  DEVICE void enter(const Tile& tile, int group) {
    clear_begin = uniform(tile.shares[group].clear_begin), clear_end = uniform(tile.shares[group].clear_end);
  }
  DEVICE void mask_every_block() { clear_end = 0; }
  DEVICE bool needs_mask(int token) const { return token < clear_begin || token + LOOP_BLOCK > clear_end; }

  // Each of the first lanes also works out the share of the warpgroup with its number.
  static DEVICE void plan(const Params& p, Tile& tile) {
    const int first = tile.first, last = tile.last, shift = tile.shift, split = tile.split;
    const int loop_len = IS_BACKWARD ? tile.q.len : tile.kv.len;
    // Own token t sees the other side's from t + behind to t + ahead.
    const int behind = IS_BACKWARD ? -shift - p.right : shift - p.left;
    const int ahead = IS_BACKWARD ? p.left - shift : shift + p.right;
    int begin = max(first + behind, 0);
    const int end = tile.end = clamp(last + ahead + 1, 0, loop_len);
    const bool sees_any = last >= first && end > begin;
    if (IS_BACKWARD || MASK == FULL_MASK || p.page_table) begin -= u32(begin) % LOOP_BLOCK;
    const u32 all_blocks = sees_any ? u32(end - begin + LOOP_BLOCK - 1) / LOOP_BLOCK : 0;
    u32 from = all_blocks * split / p.splits, to = all_blocks * (split + 1) / p.splits;
    tile.stream_k.narrow(p, from, to);
    const int blocks = tile.blocks = to - from;
    tile.begin = begin += from * LOOP_BLOCK;

    const int group = lane_id(), reciprocal = IS_BACKWARD ? 1 << 16 : p.pack_reciprocal;
    if (group >= CONSUMERS) return;
    const int low = first + (64 * group * reciprocal >> 16), full = first + ((64 * group + 63) * reciprocal >> 16);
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

using BlockRange = Band;
