// What float8 products need: values with their keys along the rows, weights that fit in 8 bits, and short sums.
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

// e4m3 leaves no room to find an overflow afterwards, as Softmax does. But each thread need only check its own scores
// against a limit, and a row's maximum is sought when one fails.
class Float8Softmax {
  static constexpr float REFERENCE_EXPONENT = 7, HEADROOM = 1.8f;  // so a weight is at most 448

  float reference[2], limit[2], offset[2], sum[2];
  float top[2], peak[2];  // of this thread's scores, in this block and in all

 public:
  float unit;  // a score is this times an entry of s

  DEVICE void clear() {
    UNROLL for (int half = 0; half < 2; ++half) reference[half] = peak[half] = -INF, sum[half] = 0;
    unit = 1;
  }

  // Comes first in each block. Returns a word that depends on all its work.
  template <int N>
  DEVICE u32 scan(const Fragment<N>& s) {
    UNROLL for (int half = 0; half < 2; ++half) top[half] = RowTotals::row_max(s, half);
    return __float_as_uint(top[0]) | __float_as_uint(top[1]);
  }

  // Of a tile if `IsFirst`, and otherwise of a later stretch of its walk.
  template <bool IsFirst, int N>
  DEVICE void first_block(Fragment<N>& s, Packed<N>& weights, const bool (&counts)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      peak[half] = IsFirst ? top[half] : fmaxf(peak[half], top[half]);
      set_reference(half, max_lanes<4>(top[half]), s, counts[half]);
      sum[half] = 0;
    }
    weigh(s, weights);
  }

  // If it raises a reference, it rescales `out`, the output so far.
  template <int N, int D>
  DEVICE void next_block(Fragment<N>& s, Packed<N>& weights, Fragment<D>& out, const bool (&counts)[2]) {
    if (HAS_MAX_LOGIT) peak[0] = fmaxf(peak[0], top[0]), peak[1] = fmaxf(peak[1], top[1]);
    if (__builtin_expect(__any_sync(ALL_LANES, (top[0] > limit[0]) | (top[1] > limit[1])), false)) {
      float factor[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(reference[half], max_lanes<4>(top[half]));
        factor[half] = raised > reference[half] ? fast_exp((reference[half] - raised) * unit) : 1.f;
        sum[half] *= factor[half];
        set_reference(half, raised, s, counts[half]);
      }
      UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= factor[out.half(i)];
    }
    weigh(s, weights);
  }

  DEVICE operator RowTotals() const {
    RowTotals totals;
    UNROLL for (int half = 0; half < 2; ++half) {
      totals.reference[half] = fmaf(reference[half], unit, -REFERENCE_EXPONENT / LOG2E);
      totals.sum[half] = sum[half], totals.peak[half] = peak[half] * unit;
    }
    return totals;
  }

 private:
  template <int N>
  DEVICE void set_reference(int half, float score, Fragment<N>& s, bool counts) {
    reference[half] = score;
    const float scale = unit * LOG2E, product = score * scale;
    // Rounding a huge product would lose too much, so such a row comes here in every block, to subtract first.
    const bool is_usual = fabsf(product) < 1024.f, is_huge = !is_usual && score != -INF;
    offset[half] = REFERENCE_EXPONENT - (is_usual ? product : 0.f);
    limit[half] = !counts ? INF : is_usual ? fmaf(HEADROOM, fast_reciprocal(scale), score) : -INF;
    if (__builtin_expect(__any_sync(ALL_LANES, is_huge), false)) {
      UNROLL for (int i = 0; i < s.SIZE; ++i) s[i] -= is_huge && s.half(i) == half ? score : 0.f;
    }
  }

  template <int N>
  DEVICE void weigh(const Fragment<N>& s, Packed<N>& weights) {
    const float scale = unit * LOG2E;
    UNROLL for (int i = 0; i < weights.SIZE; ++i) {
      const int half = i % 2, j = i / 2 * 8 + 2 * half;
      const auto weight = [&](int k) { return fast_exp2(fmaf(s[j + k], scale, offset[half])); };
      const float a = weight(0), b = weight(1), c = weight(4), d = weight(5);
      sum[half] += (a + b) + (c + d);
      weights.at[i] = pack_e4m3(a, b, c, d);
    }
  }
};

// The tensor cores sum float8 products with about 14 bits, and one high score would push all later weights out of
// e4m3's range. So a long walk is cut into stretches, each with a sum and a reference of its own.
constexpr int STRETCH_BLOCKS = 32;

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
