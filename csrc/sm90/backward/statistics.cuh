// Two numbers for each query of a block: its LSE, which is +inf if it has no weights, and
// delta = sum(out * grad_out) - grad_lse. The first is taken from its scores and the second from their gradients.
#pragma once
#include "common/params.cuh"
#include "ptx/wgmma.cuh"

#if FOLDS_STATISTICS
// One more MMA subtracts them: a row of ones, times three bfloat16 terms that add up to the number. That takes a
// quarter of the shared memory bandwidth that reading them into every thread does.
struct alignas(16) Statistics {
  uint4 lse[BLOCK_Q], delta[BLOCK_Q];

  DEVICE void write(const Params& p, int query, float own_lse, float own_delta) {
    constexpr float LARGEST = 3e38f;  // an infinity would leave NaN for the later terms
    const float as_dot = own_lse / p.scale;
    lse[query] = split(as_dot > LARGEST ? -LARGEST : -as_dot), delta[query] = split(-own_delta);
  }
  // There is nothing left to subtract.
  static DEVICE void read(const uint4*, int, float* own) {
    UNROLL for (int i = 0; i < 8; ++i) own[i] = 0;
  }

 private:
  static DEVICE uint4 split(float x) {
    u32 terms[3];
    UNROLL for (int i = 0; i < 3; ++i) terms[i] = __float_as_uint(x) & 0xffff0000, x -= __uint_as_float(terms[i]);
    return {terms[0] | terms[1] >> 16, terms[2], 0, 0};
  }
};

class StatisticsMma {
  Packed<16> ones = {{0x3f803f80, 0x3f803f80, 0, 0}};

 public:
  DEVICE StatisticsMma() { ones.pin(); }
  DEVICE auto subtracting(Fragment<BLOCK_Q>& x, const uint4* terms) const {
    return [&x, terms, this] { narrow_wgmma(x, ones.at, terms); };
  }
};
#else
// They are ordered so that a thread finds its columns four at a time.
struct alignas(16) Statistics {
  float lse[BLOCK_Q];  // times log2(e) unless there is a bias
  float delta[BLOCK_Q];

  DEVICE void write(const Params&, int query, float own_lse, float own_delta) {
    const int place = query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
    lse[place] = own_lse * (HAS_BIAS ? 1.f : LOG2E), delta[place] = own_delta;
  }
  // Those of elements 8 k to 8 k + 7 of this thread's Fragment.
  static DEVICE void read(const float* values, int k, float* own) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(own[0]), "=f"(own[1]), "=f"(own[4]), "=f"(own[5])
                 : "r"(shared_address(values + 16 * k + 2 * first_column())));
    own[2] = own[0], own[3] = own[1], own[6] = own[4], own[7] = own[5];
  }
};

struct StatisticsMma {
  DEVICE auto subtracting(Fragment<BLOCK_Q>&, const float*) const {
    return [] {};
  }
};
#endif
