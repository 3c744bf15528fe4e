// The band and attn_mask.
// Rows are queries in the forward pass, and keys in the backward pass.
#pragma once
#include "common/tile.cuh"
#include "sm90/smem_tile.cuh"

// How many of this thread's columns in a row are below `column`.
DEVICE int own_columns_below(int column) {
  column -= first_column();
  return (column >> 3) * 2 + min(column & 7, 2);
}
DEVICE u32 lowest_bits(int count) { return __funnelshift_lc(ALL_LANES, 0, max(count, 0)); }

// Hides all of one of this thread's rows but the columns from `begin` up to `end`.
template <int N>
DEVICE void hide_outside(Fragment<N>& s, int half, int begin, int end) {
  const int from = own_columns_below(begin), to = own_columns_below(end);
  UNROLL for (int base = 0; base < N / 4; base += 32) {
    const u32 visible = lowest_bits(to - base) & ~lowest_bits(from - base);
    UNROLL for (int k = base; k < N / 4 && k < base + 32; ++k)
      if (!(visible & (1u << (k - base)))) s[k / 2 * 4 + half * 2 + k % 2] = -INF;
  }
}

DEVICE float as_bias(bool visible) { return visible ? 0.f : -INF; }
template <class T>
DEVICE float as_bias(T x) {
  return widen(x);
}

DEVICE float key_bias(const Params& p, int sequence, int head, int key, int len) {
  if (key >= len) return 0;
  return as_bias(p.key_mask[sequence * p.mask_strides[0] + head * p.mask_strides[1] + key * p.mask_strides[2]]);
}

// A block of a full mask, queries by keys.
using MaskBlock = Matrix<BLOCK_Q, BLOCK_KV, MaskElement>;

DEVICE Corner mask_corner(const Params& p, const Tile& tile, int head, int query, int key) {
  return {{key, query, head * int(p.mask_strides[1]), tile.sequence * int(p.mask_strides[0]), 0}};
}
