// Where the lists of a masked call lie: find_blocks.cuh writes them, and the BlockList in block_range.cuh reads them.
//
// Each tile has a list of the blocks in which it may see something. Sequences and packs of heads that have the same
// mask share their lists, and together are a unit.
#pragma once
#include "common/sequences.cuh"

constexpr int LOOP_BLOCK = IS_BACKWARD ? BLOCK_Q : BLOCK_KV;
constexpr u32 ALL_GROUPS = 15;

// A block's number, above its verdict. That has a bit for each warpgroup that sees anything in the block, and four
// bits higher one for each from which the mask may hide something.
struct Entry {
  static constexpr u32 ALL_PARTIAL = 255;
  u32 bits;

  static DEVICE Entry of(u32 block, u32 verdict) { return {block << 8 | verdict}; }
  DEVICE int token() const { return (bits >> 8) * LOOP_BLOCK; }
  DEVICE bool is_seen(int group) const { return bits >> group & 1; }
  DEVICE bool is_partial(int group) const { return bits >> 4 >> group & 1; }
  DEVICE bool is_partial() const { return bits >> 4 & ALL_GROUPS; }
};

struct ListHead {
  int count;
  int from[4], to[4];  // the entries between which each warpgroup sees anything
};

DEVICE const Side& own_side(const Params& p) { return IS_BACKWARD ? p.kv : p.q; }
DEVICE const Side& loop_side(const Params& p) { return IS_BACKWARD ? p.q : p.kv; }

DEVICE u32 list_unit(const Params& p, int sequence, int pack) {
  return min(sequence, p.lists.sequences - 1) * p.lists.packs + min(pack, p.lists.packs - 1);
}

// Of the tiles that a unit has lists for, the first that belongs to this sequence. Each packed one begins a new tile.
DEVICE u32 first_listed_tile(const Params& p, const Sequence& own, int sequence) {
  return own_side(p).offsets ? u32(own.start) / p.tile_tokens + sequence + 1 : 0;
}

// In the backward pass, a byte for each tile that says whether it lists that block.
DEVICE u8* listings_of(const Params& p, u32 unit, u32 block) {
  return p.lists.listings + (i64(unit) * p.lists.blocks + block) * p.lists.tiles;
}
