// The order of the backward pass's steps, which several warps follow.
#pragma once
#include "common/scheduler.cuh"

// A tile's steps: its blocks of queries from last to first, for each of its heads. Under a causal mask, tiles that
// start together then read the same queries at the same time. A staggered loop begins part of the way along, and
// goes round.
struct QueryLoop {
  int steps, query = 0, head_in_pack = 0, blocks, block;
  bool is_partial = true;  // a mask may hide something in this step

  // Where blocks are sent, `query` is left to be set at each step.
  DEVICE QueryLoop(const Params& p, const Tile& tile, int blocks)
      : steps(blocks * p.pack), blocks(blocks), block(uniform(tile.stagger)) {
    if (!SENDS_BLOCKS) query = uniform(current(tile).token());
  }
  // At step `number`, which may differ between lanes. It cannot advance.
  DEVICE QueryLoop(const Params& p, const Tile& tile, u32 blocks, u32 number) : blocks(blocks) {
    number += tile.stagger;
    if (number >= blocks * p.pack) number -= blocks * p.pack;
    const u32 period = p.pack_outermost ? blocks : p.pack, outer = number / period, inner = number - outer * period;
    head_in_pack = p.pack_outermost ? outer : inner, block = p.pack_outermost ? inner : outer;
    if (SENDS_BLOCKS) block = min(block, blocks - 1);  // the last lanes may be past the end
    query = current(tile).token();
  }
  DEVICE BlockRange::Block current(const Tile& tile) const { return BlockRange::at(tile, blocks - 1 - block); }
  DEVICE void advance(const Params& p) {
    --steps;
    if (p.pack_outermost) {
      query -= BLOCK_Q;
      if (++block == blocks) block = 0, query += blocks * BLOCK_Q, ++head_in_pack;
      if (head_in_pack == p.pack) head_in_pack = 0;
    } else if (++head_in_pack == p.pack) {
      head_in_pack = 0, query -= BLOCK_Q, block += SENDS_BLOCKS;
    }
  }
  DEVICE int head(const Tile& tile) const { return tile.head + head_in_pack; }
  // Counted from the tile's first.
  DEVICE u32 slot(const Params& p) const { return head_in_pack * p.slots + u32(query) / BLOCK_Q; }
  DEVICE u32 sum_group(const Params& p) const { return head_in_pack * p.sum_groups + u32(query) / 16; }
};
