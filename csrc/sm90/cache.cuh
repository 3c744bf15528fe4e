// Ways into a cache: boxes of pages, tokens one by one, and float8 beside 16-bit queries.
#pragma once
#include "common/block_range.cuh"

// The corner of the box that holds the keys from `key` on, for a lane that `is_copying`.
DEVICE Corner page_corner(const Params& p, const Tile& tile, const TokenMap& map, int key, bool is_copying) {
  const u32 entry = u32(key) / p.page_tokens;
  const bool is_seen = is_copying && key < tile.end && key + p.box_tokens > tile.first_seen;
  const int page = is_seen ? p.page_table[i64(tile.sequence) * p.table_width + entry] : 0;
  const int page_start = entry * p.page_tokens, used = is_seen ? min(tile.end - page_start, p.kv.tokens) : 0;
  return clipped_corner(map, clamp(page, 0, p.pages - 1), 0, tile.head_kv, key - page_start, used);
}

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

// Copies `Rows` rows of a block, from first_row on, with cp.async. Each lane finds a row, and eight lanes copy one.
// A loading warp gets few turns to issue beside the consumers, so every instruction here counts.
template <int Rows>
class Gather {
  static_assert(Rows % 8 == 0);
  static constexpr int WORDS = ceil_div(Rows, 32), NOWHERE = -1;
  const u8* origin;
  const u32 slide_bytes;
  const int first_row;
  int places[WORDS];  // along the map's sliding axis
  bool sees_all = true;

 public:
  // `first` is the block's first key, or its first entry in a list of keys.
  DEVICE Gather(const Params& p, const Tile& tile, const TokenMap& map, int first, int first_row)
      : origin(reinterpret_cast<const u8*>(map.map.address) + tile.head_kv * map.head_bytes),
        slide_bytes(map.slide_bytes), first_row(first_row) {
    const int* const table_row = p.page_table + i64(tile.sequence) * p.table_width;
    const u32 first_seen = tile.first_seen, seen = max(tile.end - tile.first_seen, 0);
    int rows[WORDS], tokens[WORDS];  // in the cache
    bool is_seen[WORDS];
    UNROLL for (int word = 0; word < WORDS; ++word) {
      const int row = 32 * word + lane_id() % 8 * 4 + lane_id() / 8;  // among the eight lanes that will copy it
      const u32 key = key_at(p, tile, first + first_row + row);
      is_seen[word] = has(row) & (key - first_seen < seen), sees_all &= is_seen[word] | !has(row);
      rows[word] = tile.kv.row, tokens[word] = tile.kv.start + key;
      if (is_paged(p)) {
        const u32 entry = key / p.page_tokens;
        rows[word] = is_seen[word] ? __ldg(table_row + entry) : 0, tokens[word] = key - entry * p.page_tokens;
      }
    }
    sees_all = __all_sync(ALL_LANES, sees_all);
    UNROLL for (int word = 0; word < WORDS; ++word) {
      const int row = is_paged(p) ? clamp(rows[word], 0, p.pages - 1) : rows[word];
      places[word] = is_seen[word] ? row * map.row_step + tokens[word] * map.token_step : NOWHERE;
    }
  }

  // Of the panels that `is_wanted`.
  template <class Block, class IsWanted>
  DEVICE void copy(int dim, Block& block, const IsWanted& is_wanted) const {
    const int byte = lane_id() % 8 * 16, bytes_left = dim * Block::ELEMENT_BYTES - byte;
    const auto copy_rows = [&](bool is_whole) {
      for_each_row(block, byte, byte, [&](u32 target, const u8* source, bool is_seen) {
        UNROLL for (int panel = 0; panel < Block::PANELS; ++panel)
          if (is_wanted(panel))
            copy_async(target + panel * Block::PANEL_BYTES, source + panel * ROW_BYTES,
                       is_whole || (is_seen & (panel * ROW_BYTES < bytes_left)));
      });
    };
    if (sees_all & (dim * Block::ELEMENT_BYTES == Block::PANELS * ROW_BYTES)) copy_rows(true);
    else copy_rows(false);
  }
  template <class Block>
  DEVICE void copy(int dim, Block& block) const {
    copy(dim, block, [](int) { return true; });
  }

  // These two turn float8 into Elements in place. The copies must have landed in between.
  template <int Dim>
  DEVICE void copy_to_widen(int dim, Matrix<BLOCK_KV, Dim>& block) const {
    for_each_chunk(block, [&](u32 target, const u8* source, int column, bool is_seen) {
      copy_async(target, source, is_seen & (column < dim));
    });
  }
  template <int Dim>
  DEVICE void widen(Matrix<BLOCK_KV, Dim>& block) const {
    for_each_chunk(block, [&](u32 target, const u8*, int, bool) {
      const auto at = [](u32 address) { return static_cast<uint2*>(__cvta_shared_to_generic(address)); };
      const u32 swap = lane_id() % 8 / 4 * 8;
      const uint2 x = *at(target ^ swap), y = *at(target ^ swap ^ 8);
      uint4 own, other;
      widen_four(x.x, own.x, own.y), widen_four(x.y, own.z, own.w);
      widen_four(y.x, other.x, other.y), widen_four(y.y, other.z, other.w);
      *reinterpret_cast<uint4*>(at(target)) = own, *reinterpret_cast<uint4*>(at(target ^ 16)) = other;
    });
  }

 private:
  static DEVICE bool is_paged(const Params& p) { return IS_DECODING ? BALANCES && p.page_table : !IS_WIDE || p.page_table; }
  DEVICE bool has(int row) const { return row < Rows && (BLOCK_KV % Rows == 0 || first_row + row < BLOCK_KV); }

  // With the addresses of these bytes of this lane's row, in the first panel and in the cache.
  template <class Block, class Visit>
  DEVICE void for_each_row(Block& block, int target_byte, int source_byte, const Visit& visit) const {
    const u32 target = shared_address(block.row(first_row)) + swizzled(lane_id() / 8, target_byte);
    UNROLL for (int row = 0; row < Rows; row += 4) {
      if (!has(row)) return;
      const int place = __shfl_sync(ALL_LANES, places[row / 32], row % 32 / 4, 8);
      visit((target ^ row % 8 * 16) + row * ROW_BYTES, advanced(origin + source_byte, place, slide_bytes), place != NOWHERE);
    }
  }

  // A lane's 16 float8 numbers land on one half of the 32 bytes that they become. Which half differs between lanes,
  // so that no two meet in a bank.
  template <int Dim, class Visit>
  DEVICE void for_each_chunk(Matrix<BLOCK_KV, Dim>& block, const Visit& visit) const {
    const int column = lane_id() % 8 * 16, is_second = column / 64;
    for_each_row(block, column % 64 * 2 + 16 * is_second, column, [&](u32 target, const u8* source, bool is_seen) {
      UNROLL for (int first = 0; first < Dim; first += 128)
        if (first + column < Dim)
          visit(target + (first / 64 + is_second) * block.PANEL_BYTES, source + first, first + column, is_seen);
    });
  }
};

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
