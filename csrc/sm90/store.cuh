// Moves a warp's 16 rows of a result between its registers and a contiguous [tokens, heads, dim] tensor.
#pragma once
#include "sm90/smem_tile.cuh"

// The rows of a tile.
struct alignas(16) Rows {
  i64 origin;   // row 0, counted in rows of the tensor
  int live;     // rows before this get their values,
  int written;  // and from there up to this, zeros
};

// With several heads packed into a tile, its row r is token r / pack of head r % pack.
struct Shape {
  int heads, dim;
  int pack = 1, pack_reciprocal = 1 << 16;

  DEVICE int token(int row) const { return row * pack_reciprocal >> 16; }
  DEVICE int head(int row) const { return row - token(row) * pack; }
  DEVICE u32 rows_before(int row) const { return token(row) * (heads - pack) + row; }  // in the tensor
  template <class T>
  DEVICE T* find(T* tensor, const Rows& rows, int row) const {
    return tensor + rows.origin * dim + u64(rows_before(row)) * u32(dim);
  }
};

// Room for a warp to turn fragments into whole rows, so that it stores 128 bytes of each at once.
using Staging = Matrix<16, 64, Element>;

// A lane's part of 64 columns of those rows: 16 bytes of every fourth.
template <class T>
class Chunks {
  const int lane_row = lane_id() / 8, lane_column = lane_id() % 8 * 8, rows_left, columns_left;
  T* starts[4];

 public:
  DEVICE Chunks(T* tensor, Shape shape, Rows rows, int first_row, int from_column)
      : rows_left(rows.live - first_row - lane_row), columns_left(shape.dim - from_column - lane_column) {
    const T* origin = shape.find(tensor + from_column + lane_column, rows, 0);
    UNROLL for (int i = 0; i < 4; ++i)
      starts[i] = advanced<T>(origin, shape.rows_before(first_row + lane_row + 4 * i), shape.dim * sizeof(T));
  }
  // For a box of a grid. `find_row` gives null for a row outside it.
  template <class Find>
  DEVICE Chunks(const Find& find_row, int dim) : rows_left(16), columns_left(dim - lane_column) {
    UNROLL for (int i = 0; i < 4; ++i) {
      T* const row = find_row(lane_row + 4 * i);
      starts[i] = row ? row + lane_column : nullptr;
    }
  }
  DEVICE uint4& in(Staging& staging, int i) const {
    const u32 first = swizzled(lane_row, 2 * lane_column);
    return *reinterpret_cast<uint4*>(staging.row(4 * i) + (first ^ i % 2 * 64));
  }
  DEVICE bool is_live(int i, int column) const {
    return (HAS_GRID ? starts[i] != nullptr : 4 * i < rows_left) & (column < columns_left);
  }
  DEVICE uint4 load(int i, int column) const { return load_if(is_live(i, column), starts[i] + column); }
  DEVICE void store(int i, int column, uint4 x) const { store_if(is_live(i, column), starts[i] + column, x); }
};

template <int N>
DEVICE void store_chunks(const Chunks<Element>& chunks, const Fragment<N>& x, const float (&factor)[2],
                         Staging& staging) {
  UNROLL for (int column = 0; column < N; column += 64) {
    UNROLL for (int k = 0; k < 4 && column + 16 * k < N; ++k) {
      const float* source = x.at + column / 2 + 8 * k;
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i)
        pairs[i] = pack(source[2 * i] * factor[i % 2], source[2 * i + 1] * factor[i % 2]);
      staging.write16(pairs, 0, k);
    }
    __syncwarp();
    uint4 values[4];
    UNROLL for (int i = 0; i < 4; ++i) values[i] = chunks.in(staging, i);
    UNROLL for (int i = 0; i < 4; ++i) chunks.store(i, column, values[i]);
    __syncwarp();
  }
}

template <int N>
DEVICE void store_rows(Element* tensor, Shape shape, Rows rows, int first_row, const Fragment<N>& x,
                       const float (&factor)[2], Staging& staging, int from_column = 0) {
  store_chunks(Chunks(tensor, shape, rows, first_row, from_column), x, factor, staging);
  _Pragma("unroll 1") for (int row = max(rows.live, first_row); row < min(rows.written, first_row + 16); ++row) {
    const int column = from_column + 8 * lane_id();
    store_if((8 * lane_id() < N) & (column < shape.dim), shape.find(tensor + column, rows, row), {});
  }
}

// Where there is no room for staging. Neighbouring lanes trade columns, so that a row gets 32 bytes at once.
template <int N>
DEVICE void store_rows_directly(Element* tensor, Shape shape, Rows rows, int first_row, const Fragment<N>& x,
                                const float (&factor)[2], int from_column) {
  const bool is_odd = lane_id() % 2;
  const int own_column = from_column + first_column() + 6 * is_odd;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    Element* const target = shape.find(tensor + own_column, rows, row);
    UNROLL for (int column = 0; column < N; column += 16) {
      const auto pair = [&](int i) { return row < rows.live ? pack(x[i] * factor[half], x[i + 1] * factor[half]) : 0; };
      const u32 left = pair(column / 2 + 2 * half), right = pair(column / 2 + 2 * half + 4);
      const u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
      if (row < rows.written && own_column + column < shape.dim)
        *reinterpret_cast<uint2*>(target + column) = {is_odd ? traded : left, is_odd ? right : traded};
    }
  }
}

// Sets x to `factor` times itself plus `share` times what the tensor holds, and the factor to 1.
template <int N>
DEVICE void add_stored_rows(const Element* tensor, Shape shape, Rows rows, int first_row, Fragment<N>& x,
                            float (&factor)[2], const float (&share)[2], Staging& staging) {
  const Chunks chunks(tensor, shape, rows, first_row, 0);
  UNROLL for (int column = 0; column < N; column += 64) {
    uint4 values[4];
    UNROLL for (int i = 0; i < 4; ++i) values[i] = chunks.load(i, column);
    UNROLL for (int i = 0; i < 4; ++i) chunks.in(staging, i) = values[i];
    __syncwarp();
    UNROLL for (int k = 0; k < 4 && column + 16 * k < N; ++k) {
      float* own = x.at + column / 2 + 8 * k;
      u32 pairs[4];
      staging.read16(pairs, 0, k);
      UNROLL for (int i = 0; i < 8; ++i) {
        const float stored = i % 2 ? high_of(pairs[i / 2]) : low_of(pairs[i / 2]);
        own[i] = fmaf(own[i], factor[x.half(i)], stored * share[x.half(i)]);
      }
    }
    __syncwarp();
  }
  factor[0] = factor[1] = 1;
}

// For a result that several tiles share: stored as this tile's own part, or added to their sum.
template <bool Add, int N>
DEVICE void store_float_rows(float* tensor, Shape shape, Rows rows, int first_row, const Fragment<N>& x,
                             const float (&factor)[2], int from_column = 0) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    if (row >= rows.live) continue;
    float* target = shape.find(tensor + from_column + first_column(), rows, row);
    UNROLL for (int column = 0; column < N; column += 8) {
      if (from_column + column >= shape.dim) continue;
      const float a = x[column / 2 + 2 * half] * factor[half], b = x[column / 2 + 2 * half + 1] * factor[half];
      if (Add) atomic_add(reinterpret_cast<float2*>(target + column), {a, b});
      else *reinterpret_cast<float2*>(target + column) = {a, b};
    }
  }
}
