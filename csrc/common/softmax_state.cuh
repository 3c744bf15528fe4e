// A row's sum of exp(score), in the form that the parts of a mainloop pass on to each other.
#pragma once
#include "ptx/scalar.cuh"

// Adds two outputs that are not normalised.
struct Fold {
  float earlier_scale, later_scale;

  DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_scale, later * later_scale);
  }
};

// It is total * e^top. An LSE would lose the total beside a huge top.
struct alignas(8) SoftmaxState {
  float top, total;

  // Takes in more. Gives what turns the weights that were counted against `top` into shares, and the other's share.
  DEVICE void add(SoftmaxState other, float& factor, float& share) {
    const float highest = fmaxf(top, other.top), base = highest == -INF ? 0.f : highest;
    const float scale = fast_exp(top - base), added = other.total * fast_exp(other.top - base);
    top = highest, total = fmaf(total, scale, added);
    const float normaliser = total == 0 ? 0.f : fast_reciprocal(total);
    factor = scale * normaliser, share = added * normaliser;
  }
  // Takes in the keys that follow. If either side has none, the other keeps its bits.
  DEVICE Fold fold(SoftmaxState later) {
    const float highest = fmaxf(top, later.top), base = highest == -INF ? 0.f : highest;
    const Fold fold = {fast_exp(top - base), fast_exp(later.top - base)};
    top = highest, total = fold(total, later.total);
    return fold;
  }
  DEVICE float lse() const { return top + fast_log(total); }
};
