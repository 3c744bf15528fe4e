// An online softmax that looks for every block's maxima, but seldom has the output rescaled.
#pragma once
#include "common/softmax.cuh"

// A row's reference follows its maximum only once that is far above it.
struct LazySoftmax : RowTotals {
  static constexpr float MOST_DOUBLINGS = 6;

  // Turns scores into weights, and sets the factors that the output from earlier blocks needs.
  template <int N>
  DEVICE void weigh(const Params& p, Fragment<N>& s, float (&factor)[2]) {
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float top = max_lanes<4>(row_max(s, half)), rise = (top - reference[half]) * p.exponent_scale;
      const bool moves = rise > MOST_DOUBLINGS;
      factor[half] = moves ? fast_exp2(-rise) : 1.f;
      if (moves) reference[half] = top;
      if (HAS_MAX_LOGIT) peak[half] = fmaxf(peak[half], top);
      base[half] = reference[half] == -INF ? 0.f : reference[half], sum[half] *= factor[half];
    }
    UNROLL for (int i = 0; i < s.SIZE; ++i) {
      s[i] = fast_exp2(fmaf(s[i] - base[s.half(i)], p.exponent_scale, LIFT));
      sum[s.half(i)] += s[i];
    }
  }

  // For any row of the warp.
  static DEVICE bool has_moved(const float (&factor)[2]) {
    return __any_sync(ALL_LANES, (factor[0] != 1) | (factor[1] != 1));
  }
};
