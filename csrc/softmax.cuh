// The online softmax of a thread's two rows.
#pragma once
#include "params.cuh"
#include "ptx/wgmma.cuh"

struct RowTotals {
  float reference[2];  // the score whose weight is 1
  float sum[2];        // of this thread's weights
  float peak[2];       // of this thread's scores, for max_logit

  DEVICE void clear() {
    UNROLL for (int half = 0; half < 2; ++half) reference[half] = peak[half] = -INF, sum[half] = 0;
  }

  // Sets each row's LSE, what its output must be multiplied by, and its sink's share of the softmax.
  DEVICE void finish(const Params& p, const float (&sinks)[2], float (&lse)[2], float (&factor)[2],
                     float (&share)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float score = natural(p, reference[half]), top = fmaxf(score, sinks[half]);
      const float base = top == -INF ? 0.f : top, keys = fast_exp(score - base);
      const float sink = fast_exp(sinks[half] - base), total = sum_lanes<4>(sum[half]) * keys + sink;
      const float normaliser = total == 0 ? 0.f : fast_reciprocal(total);
      factor[half] = keys * normaliser, share[half] = sink * normaliser;
      lse[half] = base + fast_log(total);
    }
  }

  static DEVICE float natural(const Params& p, float score) {
    return HAS_BIAS || IS_FLOAT8 ? score : __fmul_rn(score, p.unit);
  }

  template <int N>
  static DEVICE float row_max(const Fragment<N>& s, int half) {
    float even = s[2 * half], odd = s[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < s.SIZE; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
    return fmaxf(even, odd);
  }
};

// Weights are taken against a reference, which need only be near a row's maximum. It is the maximum of the first
// block. Later blocks are exponentiated without looking for theirs, and done again in the rare case that the sum
// of their weights shows the reference to be too low.
struct Softmax : RowTotals {
  static constexpr float LARGEST_SUM = IS_BFLOAT16 ? 0x1p30f : 0x1p14f;

  bool is_wary;  // some row of the warp has seen no key yet, or has a huge reference

  // `counts` is false for a row that no query was loaded into. What it holds must not sway the others' rounding.
  template <int N>
  DEVICE void first_block(const Params& p, Fragment<N>& s, Packed<N>& weights, const bool (&counts)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) reference[half] = max_lanes<4>(peak[half] = row_max(s, half));
    weigh_with_care(p, s, weights, sum, counts);
  }

  // If it raises a reference, it rescales `out`, the output so far.
  template <int N, int D>
  DEVICE void next_block(const Params& p, Fragment<N>& s, Packed<N>& weights, Fragment<D>& out,
                         const bool (&counts)[2]) {
    if (HAS_MAX_LOGIT) peak[0] = fmaxf(peak[0], row_max(s, 0)), peak[1] = fmaxf(peak[1], row_max(s, 1));
    float added[2];
    bool redo = is_wary;
    if (!redo) {
      weigh(p, s, reference, weights, added);
      const auto overflows = [&](int half) { return counts[half] && !(added[half] < LARGEST_SUM); };
      redo = __any_sync(ALL_LANES, overflows(0) || overflows(1));
    }
    if (__builtin_expect(redo, false)) {
      float factor[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const float top = max_lanes<4>(row_max(s, half));
        factor[half] = top > reference[half] ? fast_exp2((reference[half] - top) * p.exponent_scale) : 1.f;
        reference[half] = fmaxf(reference[half], top);
        sum[half] *= factor[half];
      }
      UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= factor[out.half(i)];
      weigh_with_care(p, s, weights, added, counts);
    }
    sum[0] += added[0], sum[1] += added[1];
  }

 private:
  template <int N>
  static DEVICE void weigh(const Params& p, const Fragment<N>& s, const float (&base)[2], Packed<N>& weights,
                           float (&added)[2]) {
    const float offset[2] = {-base[0] * p.exponent_scale, -base[1] * p.exponent_scale};
    UNROLL for (int i = 0; i < s.SIZE; i += 2) {
      const int half = s.half(i);
      const float a = fast_exp2(fmaf(s[i], p.exponent_scale, offset[half]));
      const float b = fast_exp2(fmaf(s[i + 1], p.exponent_scale, offset[half]));
      added[half] = i < 4 ? a + b : added[half] + (a + b);
      weights.at[i / 2] = pack(a, b);
    }
  }

  template <int N>
  DEVICE void weigh_with_care(const Params& p, Fragment<N>& s, Packed<N>& weights, float (&added)[2],
                              const bool (&counts)[2]) {
    float base[2];
    bool huge = false, blind = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      base[half] = reference[half] == -INF ? 0.f : reference[half];
      huge |= counts[half] && fabsf(base[half]) * p.exponent_scale > 1024.f;
      blind |= counts[half] && reference[half] == -INF;
    }
    is_wary = __any_sync(ALL_LANES, huge || blind);
    // Rounding base * exponent_scale would lose too much, so subtract first.
    if (__builtin_expect(is_wary && __any_sync(ALL_LANES, huge), false)) {
      UNROLL for (int i = 0; i < s.SIZE; ++i) s[i] -= base[s.half(i)];
      base[0] = base[1] = 0;
    }
    weigh(p, s, base, weights, added);
  }
};
