// The online softmax of a thread's two rows.
#pragma once
#include "params.cuh"
#include "ptx/wgmma.cuh"

// Weights are taken against a reference, which is raised to a row's maximum only when that passes it by p.slack.
// After the first block that is rare, so the output is seldom rescaled and the four lanes of a row seldom talk.
struct Softmax {
  float reference[2];
  float sum[2];   // of this thread's weights
  float peak[2];  // of this thread's scores, for max_logit
  bool is_huge;   // reference * exponent_scale is too large to be rounded

  template <int N>
  DEVICE void start(const Params& p, const Fragment<N>& s) {
    UNROLL for (int half = 0; half < 2; ++half) {
      peak[half] = row_max(s, half);
      reference[half] = max_lanes<4>(peak[half]);
      sum[half] = 0;
    }
    check_magnitude(p);
  }

  // Whether any row of the warp was raised. If so, the output so far must be multiplied by `factor`.
  template <int N>
  DEVICE bool raise(const Params& p, const Fragment<N>& s, float (&factor)[2]) {
    const float top[2] = {row_max(s, 0), row_max(s, 1)};
    if (HAS_MAX_LOGIT) peak[0] = fmaxf(peak[0], top[0]), peak[1] = fmaxf(peak[1], top[1]);
    if (!__any_sync(ALL_LANES, top[0] > reference[0] + p.slack || top[1] > reference[1] + p.slack)) return false;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float row_top = max_lanes<4>(top[half]);
      const bool rises = row_top > reference[half] + p.slack;
      factor[half] = rises ? fast_exp2((reference[half] - row_top) * p.exponent_scale) : 1.f;
      sum[half] *= factor[half];
      if (rises) reference[half] = row_top;
    }
    check_magnitude(p);
    return true;
  }

  // Turns scores into weights.
  template <int N>
  DEVICE void exponentiate(const Params& p, Fragment<N>& s) {
    float base[2] = {finite_reference(0), finite_reference(1)};
    if (__builtin_expect(is_huge, false)) {
      UNROLL for (int i = 0; i < s.SIZE; ++i) s[i] -= base[s.half(i)];
      base[0] = base[1] = 0;
    }
    const float offset[2] = {-base[0] * p.exponent_scale, -base[1] * p.exponent_scale};
    UNROLL for (int i = 0; i < s.SIZE; ++i) {
      s[i] = fast_exp2(fmaf(s[i], p.exponent_scale, offset[s.half(i)]));
      sum[s.half(i)] += s[i];
    }
  }

  // Returns a row's LSE, and sets what its output must be multiplied by.
  DEVICE float finish(const Params& p, int half, float sink, float& factor) const {
    const float score = natural(p, reference[half]), top = fmaxf(score, sink);
    const float base = top == -INF ? 0.f : top, keys = fast_exp(score - base);
    const float total = sum_lanes<4>(sum[half]) * keys + fast_exp(sink - base);
    factor = total == 0 ? 0.f : __fdividef(keys, total);
    return base + __logf(total);
  }

  DEVICE void clear() {
    UNROLL for (int half = 0; half < 2; ++half) reference[half] = peak[half] = -INF, sum[half] = 0;
  }

  static DEVICE float natural(const Params& p, float score) { return HAS_BIAS ? score : __fmul_rn(score, p.unit); }

 private:
  DEVICE float finite_reference(int half) const { return reference[half] == -INF ? 0.f : reference[half]; }

  DEVICE void check_magnitude(const Params& p) {
    const float largest = fmaxf(fabsf(finite_reference(0)), fabsf(finite_reference(1)));
    is_huge = __any_sync(ALL_LANES, largest * p.exponent_scale > 1024.f);
  }

  template <int N>
  static DEVICE float row_max(const Fragment<N>& s, int half) {
    float even = s[2 * half], odd = s[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < s.SIZE; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
    return fmaxf(even, odd);
  }
};
