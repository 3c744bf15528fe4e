// Ways into a cache that TMA and the tensor cores do not have: tokens one by one, and float8 beside 16-bit queries.
#pragma once
#include "common/tile.cuh"

// Copies `Rows` rows of a block, from first_row on, with cp.async. Each lane finds a row, and eight lanes copy one.
template <int Rows>
class Gather {
  static constexpr int WORDS = ceil_div(Rows, 32), NOWHERE = -1;
  int places[WORDS];  // along the map's sliding axis

 public:
  // `key` is that of first_row.
  DEVICE Gather(const Params& p, const Tile& tile, const TokenMap& map, int key) {
    UNROLL for (int word = 0; word < WORDS; ++word) {
      const int own = key + 32 * word + lane_id();
      const u32 entry = u32(own) / p.page_tokens;
      const bool is_seen = (32 * word + lane_id() < Rows) & (own >= tile.first_seen) & (own < tile.end);
      const int page = is_seen ? p.page_table[i64(tile.sequence) * p.table_width + entry] : 0;
      const int place = clamp(page, 0, p.pages - 1) * map.row_step + (own - entry * p.page_tokens) * map.token_step;
      places[word] = is_seen ? place : NOWHERE;
    }
  }

  template <class Block>
  DEVICE void copy(const TokenMap& map, int head, int dim, Block& block, int first_row) const {
    static_assert(Rows % 8 == 0);
    const int lane_row = lane_id() / 8, byte = lane_id() % 8 * 16, bytes_left = dim * Block::ELEMENT_BYTES - byte;
    const u8* const origin = reinterpret_cast<const u8*>(map.map.address) + head * map.head_bytes + byte;
    const u32 target = shared_address(block.row(first_row)) + swizzled(lane_row, byte);
    UNROLL for (int row = 0; row < Rows; row += 4) {
      const int place = __shfl_sync(ALL_LANES, places[row / 32], row % 32 + lane_row);
      const u8* const source = origin + u64(u32(max(place, 0))) * map.slide_bytes;
      UNROLL for (int panel = 0; panel < Block::PANELS; ++panel)
        copy_async((target ^ row % 8 * 16) + row * ROW_BYTES + panel * Block::PANEL_BYTES, source + panel * ROW_BYTES,
                   (place != NOWHERE) & (panel * ROW_BYTES < bytes_left));
    }
  }
};

// Four float8 numbers as two pairs of Elements, exactly.
DEVICE void widen_four(u32 stored, u32& low, u32& high) {
#define WIDEN_FOUR(format) \
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2." format " %0, a; cvt.rn.f16x2." format " %1, b; }" \
      : "=r"(low), "=r"(high) \
      : "r"(stored))
  if (CACHE == E4M3) WIDEN_FOUR("e4m3x2");
  else WIDEN_FOUR("e5m2x2");
  const auto as_bfloat16 = [](u32 pair) {
    const float first = widen(Float16{u16(pair)}), second = widen(Float16{u16(pair >> 16)});
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  };
  if (IS_BFLOAT16) low = as_bfloat16(low), high = as_bfloat16(high);
}

// By one warpgroup. Neighbouring threads take neighbouring rows, which the swizzle puts in different banks.
template <int Keys, int Dim>
DEVICE void widen_block(const Matrix<Keys, Dim, u8>& stored, Matrix<Keys, Dim>& wide) {
  static_assert(128 % Keys == 0);
  constexpr int STEP = 128 / Keys * 16, STEPS = ceil_div(Dim, STEP), AT_ONCE = 4;
  const u32 row = threadIdx.x % Keys, first = threadIdx.x % 128 / Keys * 16;
  const u32 from = swizzled(row, first), to = swizzled(row, 2 * first);
  UNROLL for (int base = 0; base < STEPS; base += AT_ONCE) {
    uint4 loaded[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE && base + i < STEPS; ++i) {
      const int byte = (base + i) * STEP;
      loaded[i] = *reinterpret_cast<const uint4*>(stored.bytes + byte / ROW_BYTES * stored.PANEL_BYTES +
                                                  (from ^ byte % ROW_BYTES));
    }
    UNROLL for (int i = 0; i < AT_ONCE && base + i < STEPS; ++i) {
      const int byte = 2 * (base + i) * STEP;
      uint4 low, high;
      widen_four(loaded[i].x, low.x, low.y), widen_four(loaded[i].y, low.z, low.w);
      widen_four(loaded[i].z, high.x, high.y), widen_four(loaded[i].w, high.z, high.w);
      u8* const panel = wide.bytes + byte / ROW_BYTES * wide.PANEL_BYTES;
      *reinterpret_cast<uint4*>(panel + (to ^ byte % ROW_BYTES)) = low;
      *reinterpret_cast<uint4*>(panel + (to ^ byte % ROW_BYTES ^ 16)) = high;
    }
  }
}
