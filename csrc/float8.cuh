// What float8 products need: values with their keys along the rows, and a softmax whose weights fit in 8 bits.
#pragma once
#include "matrix.cuh"
#include "softmax.cuh"

constexpr int TRANSPOSING_WARPS = 2;

// One warp's share. Each 16 keys are put in the order that Float8Softmax packs their weights: 0 1 8 9 2 3 10 11 ...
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

// The tensor cores sum float8 products with about 14 bits, and e4m3 spans only 18 doublings. So each block's
// weights are taken against its own maximum, and its product starts from zero and is added to the output in float.
struct Float8Softmax : RowTotals {
  static constexpr float TOP_EXPONENT = 8;  // a block's largest weight is 256
  static constexpr float SLACK = 20;        // how far a score may be above the reference

  float share[2];  // what the last block's weights must be multiplied by

  // A score is `unit` times an entry of s. If it raises a reference, it rescales `out`, the output so far.
  template <bool IsFirst, int N, int D>
  DEVICE void add_block(float unit, Fragment<N>& s, Packed<N>& weights, Fragment<D>& out, const bool (&counts)[2]) {
    float top[2], level[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      top[half] = max_lanes<4>(row_max(s, half));
      level[half] = __fmul_rn(top[half], unit);
      if (top[half] == -INF) top[half] = 0;
      if (IsFirst) reference[half] = peak[half] = level[half], sum[half] = 0;
      if (HAS_MAX_LOGIT) peak[half] = fmaxf(peak[half], level[half]);
    }
    const auto outgrows = [&](int half) { return level[half] - reference[half] > SLACK; };
    const auto is_huge = [&](int half) { return counts[half] & (fabsf(top[half] * unit) > 1024.f); };
    if (__builtin_expect(__any_sync(ALL_LANES, outgrows(0) | outgrows(1) | is_huge(0) | is_huge(1)), false)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        if (!IsFirst && outgrows(half)) raise_reference(half, level[half], out);
        if (is_huge(half)) subtract(s, half, top[half]), top[half] = 0;  // rounding their product would lose too much
      }
    }
    const float scale = unit * LOG2E;
    const float offset[2] = {fmaf(-top[0], scale, TOP_EXPONENT), fmaf(-top[1], scale, TOP_EXPONENT)};
    float added[2];
    UNROLL for (int i = 0; i < weights.SIZE; ++i) {
      const int half = i % 2, j = i / 2 * 8 + 2 * half;
      const auto weigh = [&](int k) { return fast_exp2(fmaf(s[j + k], scale, offset[half])); };
      const float a = weigh(0), b = weigh(1), c = weigh(4), d = weigh(5);
      added[half] = i < 2 ? (a + b) + (c + d) : added[half] + ((a + b) + (c + d));
      weights.at[i] = pack_e4m3(a, b, c, d);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      share[half] = level[half] == -INF ? 0.f : fast_exp2(fmaf(level[half] - reference[half], LOG2E, -TOP_EXPONENT));
      sum[half] = fmaf(added[half], share[half], sum[half]);
    }
  }

  template <int D>
  DEVICE void add_product(Fragment<D>& out, const Fragment<D>& product) const {
    UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] = fmaf(product[i], share[out.half(i)], out[i]);
  }

 private:
  template <int D>
  DEVICE void raise_reference(int half, float level, Fragment<D>& out) {
    const float factor = fast_exp(reference[half] - level);
    reference[half] = level, sum[half] *= factor;
    UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= out.half(i) == half ? factor : 1.f;
  }

  template <int N>
  static DEVICE void subtract(Fragment<N>& s, int half, float base) {
    UNROLL for (int i = 0; i < s.SIZE; ++i) s[i] -= s.half(i) == half ? base : 0.f;
  }
};
