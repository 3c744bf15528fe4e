// The gradients of the tensors that a score function loads from.
#pragma once
#include "common/score.cuh"

// Sums in a register for as long as the address stays the same. A table's far entries then reach memory once a tile.
class RunningSum {
  float* address = nullptr;
  float sum = 0;

 public:
  DEVICE void add(float* target, float x) {
    const bool moves = target != address;
    add_if(moves & (sum != 0), address, sum);
    sum = moves ? x : sum + x, address = target;
  }
  DEVICE void flush() { add_if(sum != 0, address, sum); }
};

class CaptureGradients {
  RunningSum sums[ScoreMod::LOADS + 1][2];

 public:
  // `grads` are by the value that load number `load` gave. `corner` is the pair of this thread's first element.
  DEVICE void add(const Params& p, int load, const Fragment<BLOCK_Q>& grads, const Pair& corner,
                  const Diagonals& diagonals) {
    if (ScoreMod::is_by_distance(load)) {
      sum_diagonals(grads, [&](int diagonal, float sum) {
        sums[load][0].add(ScoreMod::gradient_of(p, load, diagonals.pair_on(diagonal)), sum);
      });
      return;
    }
    UNROLL for (int i = 0; i < grads.SIZE; ++i) {
      const Pair pair = {corner.b, corner.h, corner.q + grads.column(i), corner.kv + 8 * grads.half(i)};
      sums[load][grads.half(i)].add(ScoreMod::gradient_of(p, load, pair), grads[i]);
    }
  }
  DEVICE void flush() {
    UNROLL for (int load = 0; load < ScoreMod::LOADS; ++load) sums[load][0].flush(), sums[load][1].flush();
  }
};
