// Dropout's draw, which is that of unattn/kernels/triton/dropout.py: each query and each key is hashed to an odd
// number, and the high bits of their product decide the pair.
// Rows are queries in the forward pass, and keys in the backward pass.
#pragma once
#include "common/tile.cuh"

class Dropout {
  static constexpr int SIZE = Fragment<LOOP_BLOCK>::SIZE;
  u32 rows[2];                   // their hashes
  u32 columns;                   // forward: the keys' stream; backward: what the stream of each head starts from
  u32 kept[ceil_div(SIZE, 32)];  // a bit for each of this thread's scores

  // MurmurHash3's finaliser.
  static DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
  }
  static DEVICE u32 hash(u32 stream, int position) { return mix(stream + position) | 1; }

 public:
  // For rows at these positions. `heads` are theirs, if they are queries.
  DEVICE void enter(const Params& p, const Tile& tile, const int (&positions)[2], const int (&heads)[2] = {}) {
    const u64 seed = __ldg(p.dropout.seed);
    const u32 low = mix(seed), high = mix(u32(seed >> 32) ^ low);
    const u32 keys = mix(high + tile.sequence * p.heads_kv + tile.head_kv);
    UNROLL for (int half = 0; half < 2; ++half)
      rows[half] = hash(IS_BACKWARD ? keys : mix(low + heads[half]), positions[half]);
    columns = IS_BACKWARD ? low : keys;
  }

  // For the block that begins at `first`, while its MMA runs. The lanes share the work of hashing its columns.
  DEVICE void draw(const Params& p, int first, int head = 0) {
    UNROLL for (u32& word : kept) word = 0;
    const u32 stream = IS_BACKWARD ? mix(columns + head) : columns;
    u32 hashes[ceil_div(LOOP_BLOCK, 32)];
    UNROLL for (int word = 0; 32 * word < LOOP_BLOCK; ++word) hashes[word] = hash(stream, first + 32 * word + lane_id());
    UNROLL for (int i = 0; i < SIZE; ++i) {
      if (Fragment<LOOP_BLOCK>::half(i)) continue;
      const int column = Fragment<LOOP_BLOCK>::column(i);
      const u32 own = __shfl_sync(ALL_LANES, hashes[column / 32], column % 32 + first_column());
      UNROLL for (int half = 0; half < 2; ++half)
        set_bits_if_at_least(kept[i / 32], 1u << (i + 2 * half) % 32, own * rows[half], p.dropout.drop_below);
    }
  }

  DEVICE bool keeps(int i) const { return kept[i / 32] & 1u << i % 32; }
  DEVICE void drop(Packed<LOOP_BLOCK>& weights) const {
    UNROLL for (int i = 0; i < SIZE; ++i)
      if (!keeps(i)) weights.at[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
  }
};
