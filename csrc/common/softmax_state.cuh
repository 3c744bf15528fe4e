// A row's sum of exp(score), in the form that the parts of a mainloop pass on to each other.
#pragma once
#include "ptx/scalar.cuh"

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
  DEVICE float lse() const { return top + fast_log(total); }
};
