// A tile holds a few tokens of one side (queries in the forward pass, keys in the backward), and its mainloop runs
// over blocks of the other.
#pragma once
#include "common/block_list.cuh"
#include "common/grid.cuh"
#include "common/piece.cuh"
#include "common/stream_k.cuh"
#include "sm90/store.cuh"

// Of a tile of queries.
DEVICE Shape shape_of(const Params& p, int dim) { return {p.heads, dim, p.pack, p.pack_reciprocal}; }

// One warpgroup's share of a tile.
struct alignas(16) Share {
  int from, to;                // the blocks in which it sees anything
  int clear_begin, clear_end;  // the band hides nothing from it in a block inside this range of tokens
};

struct Tile {
  Share shares[CONSUMERS];
  Rows rows;          // of the output, or of dk and dv
  i64 lse_origin;     // of the first row
  int blocks;         // in its mainloop; negative after the last tile
  int begin;          // the first of their tokens
  int end;            // nothing from this token on is visible
  int first, last;    // of its own tokens
  int nominal_first;  // if the tiles before it were all full
  int sequence, pack, head, head_kv, split;
  int shift;  // query i is level with key i + shift
  StreamK stream_k;
  Sequence q, kv;
#if HAS_LISTS
  const Entry* list;  // of its blocks; null if it takes all from `begin` on
#endif
#if HAS_INDICES
  const int* indices;  // of its one query
#endif
#if IS_BACKWARD
  u32 slot, sum_group;  // of the sequence's first queries, for the first head
  int stagger;          // steps of the mainloop that are put off to its end
#else
  float dot_descale, value_descale;  // of float8 operands
  int first_seen;                    // of the keys; pages before it may hold anything
#endif
#if HAS_GRID
  TileBox box;
  Cover covers[AXES];
  int rotation;  // blocks that are put off to the end of its mainloop
#endif
#if BALANCES
  int keys_from, keys_to;        // of its piece
  int partial;                   // as in Piece
  bool is_continued, continues;  // it is folded with the tile before it, and with the one after
#endif
};
