// The band, attn_mask and the mask function.
// Rows are queries in the forward pass, and keys in the backward pass.
#pragma once
#include "common/tile.cuh"
#include "generated/mods.cuh"
#include "sm90/smem_tile.cuh"

// How many of this thread's columns in a row are below `column`.
DEVICE int own_columns_below(int column) {
  column -= first_column();
  return (column >> 3) * 2 + min(column & 7, 2);
}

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

// Which of this thread's scores the mask function leaves visible. It is worked out while the MMA runs, in a loop, so
// that a long function takes neither many registers nor much code.
class VisibleBits {
 protected:
  u32 rows[2];

 public:
  // Of a block that begins at `first`, for rows at these positions.
  DEVICE void set(const Params& p, int sequence, int head, const int (&positions)[2], int first, bool is_seen) {
    constexpr int AT_ONCE = 32;
    rows[0] = rows[1] = 0;
    if (!is_seen) return;
    const u32 columns = MaskMod::HIDES_COLUMNS ? find_columns(p, sequence, head, first) : 0;
    _Pragma("unroll 1") for (u32 base = 0; base < LOOP_BLOCK; base += AT_ONCE) {
      u32 bits[2] = {};
      UNROLL for (int k = 0; k < AT_ONCE / 4; ++k) {
        const int column = first | (base & (LOOP_BLOCK - AT_ONCE)) | first_column() | (k / 2 * 8 + k % 2);
        UNROLL for (int half = 0; half < 2; ++half)
          if (MaskMod::is_pair_visible(p, Pair::of(sequence, head, positions[half], column))) bits[half] |= 1 << k;
      }
      rows[0] |= bits[0] << base / 4, rows[1] |= bits[1] << base / 4;
    }
    if (MaskMod::HIDES_COLUMNS) rows[0] &= columns, rows[1] &= columns;
  }
  DEVICE void hide_rest(Fragment<LOOP_BLOCK>& s) const {
    UNROLL for (int i = 0; i < s.SIZE; ++i)
      if (!(rows[s.half(i)] & 1u << (i / 4 * 2 + i % 2))) s[i] = -INF;
  }

 private:
  // For the conditions that are the same in every row. Each lane tests one column of 32, in such an order that a
  // thread's own eight come out as a byte.
  static DEVICE u32 find_columns(const Params& p, int sequence, int head, int first) {
    const int k = lane_id() % 8, column = first + lane_id() / 8 * 2 + k / 2 * 8 + k % 2;
    u32 bits = 0;
    UNROLL for (int base = 0; base < LOOP_BLOCK; base += 32) {
      const bool is_visible = MaskMod::is_column_visible(p, Pair::of(sequence, head, 0, column + base));
      bits |= (__ballot_sync(ALL_LANES, is_visible) >> lane_id() % 4 * 8 & 0xff) << base / 4;
    }
    return bits;
  }
};
static_assert(!HAS_MASK_MOD || LOOP_BLOCK == 32 || LOOP_BLOCK == 64 || LOOP_BLOCK == 128);

// Four bytes of a mask that hides everything.
DEVICE constexpr u32 hidden_word(bool) { return 0; }
DEVICE constexpr u32 hidden_word(float) { return 0xff800000; }
DEVICE constexpr u32 hidden_word(BFloat16) { return 0xff80ff80; }
DEVICE constexpr u32 hidden_word(Float16) { return 0xfc00fc00; }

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
