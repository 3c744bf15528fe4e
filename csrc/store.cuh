// Writes a warp's 16 rows of a result to a contiguous [tokens, heads, dim] tensor.
#pragma once
#include "matrix.cuh"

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
  template <class T>
  DEVICE T* find(T* tensor, const Rows& rows, int row) const {
    return tensor + rows.origin * dim + u64(u32(token(row) * (heads - pack) + row)) * u32(dim);
  }
};

// Room for a warp to turn fragments into whole rows, so that it stores 128 bytes of each at once.
using Staging = Matrix<16, 64, Element>;

template <int N>
DEVICE void store_rows(Element* tensor, Shape shape, Rows rows, int first_row, const Fragment<N>& x,
                       const float (&factor)[2], Staging& staging, int from_column = 0) {
  const int chunk = lane_id() % 8, lane_row = lane_id() / 8, own_column = from_column + chunk * 8;
  Element* targets[4];
  UNROLL for (int i = 0; i < 4; ++i) targets[i] = shape.find(tensor + own_column, rows, first_row + lane_row + 4 * i);
  const int live = rows.live - first_row - lane_row, written = rows.written - first_row - lane_row;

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
    UNROLL for (int i = 0; i < 4; ++i) {
      values[i] = {0, 0, 0, 0};
      if (4 * i < live)
        values[i] = *reinterpret_cast<const uint4*>(staging.bytes + swizzled(lane_row + 4 * i, chunk * 16));
    }
    UNROLL for (int i = 0; i < 4; ++i)
      if (4 * i < written && column + own_column < shape.dim)
        *reinterpret_cast<uint4*>(targets[i] + column) = values[i];
    __syncwarp();
  }
}

// For a result that several tiles share: stored as this tile's own part, or added to their sum.
template <bool Add, int N>
DEVICE void store_float_rows(float* tensor, Shape shape, Rows rows, int first_row, const Fragment<N>& x,
                             const float (&factor)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    if (row >= rows.live) continue;
    float* target = shape.find(tensor + first_column(), rows, row);
    UNROLL for (int column = 0; column < N; column += 8) {
      if (column >= shape.dim) continue;
      const float a = x[column / 2 + 2 * half] * factor[half], b = x[column / 2 + 2 * half + 1] * factor[half];
      if (Add) atomic_add(reinterpret_cast<float2*>(target + column), {a, b});
      else *reinterpret_cast<float2*>(target + column) = {a, b};
    }
  }
}
