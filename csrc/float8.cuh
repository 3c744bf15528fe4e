// What float8 products need: values with their keys along the rows, and short sums.
#pragma once
#include "matrix.cuh"
#include "softmax.cuh"

constexpr int TRANSPOSING_WARPS = 2;

// One warp's share. Each 16 keys are put in the order that Softmax packs their weights: 0 1 8 9 2 3 10 11 ...
template <int Keys, int Dim>
DEVICE void transpose_values(const Matrix<Keys, Dim, u8>& stored, Matrix<Dim, Keys, u8>& target, int warp) {
  // Matrices move in pairs of bytes, so each result holds every other column. Which those are changes halfway
  // down, or two of its rows would share a bank.
  const u32 lane = lane_id(), even = 0x6420, odd = 0x7531;
  const u32 first = lane < 16 ? even : odd, second = lane < 16 ? odd : even;
  const u32 column = lane % 8 * 2 + (lane / 8 + lane / 4) % 2;
  const u32 from = shared_address(stored.bytes) + swizzled(lane, 16 * warp);
  const u32 to = shared_address(target.bytes) + swizzled(16 * warp + column, lane / 16 * 16);
  _Pragma("unroll 1") for (int dim = 0; dim < Dim; dim += 16 * TRANSPOSING_WARPS) {
    u32 x[Keys / 32][4];
    UNROLL for (int k = 0; k < Keys / 32; ++k) load_matrices<true>(x[k], (from ^ dim) + 32 * k * ROW_BYTES);
    UNROLL for (int k = 0; k < Keys / 32; ++k) {
      const u32 rows[4] = {__byte_perm(x[k][0], x[k][1], first), __byte_perm(x[k][0], x[k][1], second),
                           __byte_perm(x[k][2], x[k][3], first), __byte_perm(x[k][2], x[k][3], second)};
      store_matrices(rows, (to ^ 32 * k) + dim * ROW_BYTES);
    }
  }
}

// The tensor cores sum float8 products with about 14 bits, rounding towards zero, and one high score would push all
// later weights out of e4m3's range. So a walk is cut into stretches, each with its own sum and reference.
constexpr int STRETCH_BLOCKS = 16;

// A warp's result over the stretches that have ended. It is normalised, so float16 holds it.
class Carry {
  uint4 outs[DIM_V / 16][32];
  float2 lses[32];

 public:
  DEVICE void store(const Fragment<DIM_V>& out, const float (&factor)[2], const float (&lse)[2]) {
    UNROLL for (int k = 0; k < DIM_V / 16; ++k) {
      const auto pair = [&](int i) {
        return pack_float16(out[8 * k + 2 * i] * factor[i % 2], out[8 * k + 2 * i + 1] * factor[i % 2]);
      };
      outs[k][lane_id()] = {pair(0), pair(1), pair(2), pair(3)};
    }
    lses[lane_id()] = {lse[0], lse[1]};
  }

  // As RowTotals::finish, after merging what is stored into `out`. To the last stretch, the others are like a sink.
  DEVICE void finish(const Params& p, const RowTotals& totals, Fragment<DIM_V>& out, float (&lse)[2],
                     float (&factor)[2]) const {
    const float2 stored = lses[lane_id()];
    const float before[2] = {stored.x, stored.y};
    float share[2];
    totals.finish(p, before, lse, factor, share);
    UNROLL for (int k = 0; k < DIM_V / 16; ++k) {
      const uint4 loaded = outs[k][lane_id()];
      const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int i = 0; i < 8; ++i) {
        const float old = widen(Float16{u16(pairs[i / 2] >> i % 2 * 16)});
        out[8 * k + i] = fmaf(out[8 * k + i], factor[out.half(i)], old * share[out.half(i)]);
      }
    }
    factor[0] = factor[1] = 1;
  }
};
