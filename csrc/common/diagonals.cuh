// The diagonals of a warp's 16 rows by N columns. What depends only on the distance q - kv is the same along each.
//
// Diagonal number d holds the pairs with column - row + 15 = d. A thread meets two in every eight.
#pragma once
#include "generated/mods.cuh"
#include "ptx/wgmma.cuh"

struct Diagonals {
  int sequence, head, first_row, first_column;  // of the warp

  DEVICE Pair pair_on(int diagonal) const {
    return Pair::of(sequence, head, first_row + max(15 - diagonal, 0), first_column + max(diagonal - 15, 0));
  }
  // Element i of this thread's Fragment is on diagonal 8 * group(i) + offset(i % 2).
  static DEVICE constexpr int group(int i) { return i / 4 + 1 - i / 2 % 2; }
  static DEVICE int offset(int which) { return ::first_column() + which - row_in_warp(0) + 7; }
};

// The score function's terms of the distance. One lane works out each diagonal's, and passes them to the others.
template <int N>
class DistanceTerms {
  static constexpr int GROUPS = N / 8 + 1, ROUNDS = ceil_div(GROUPS, 3);  // 32 diagonals cover three groups
  using Terms = float[ScoreMod::DISTANCE_TERMS + 1];
  Terms of_lane[ROUNDS], of_thread[GROUPS][2];

 public:
  DEVICE void find(const Params& p, const Diagonals& diagonals) {
    UNROLL for (int round = 0; round < ROUNDS; ++round)
      ScoreMod::distance_terms(p, diagonals.pair_on(24 * round + lane_id()), of_lane[round]);
  }
  DEVICE void share() {
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i) {
      const int group = i / 2, lane = group % 3 * 8 + Diagonals::offset(i % 2);
      UNROLL for (int term = 0; term != ScoreMod::DISTANCE_TERMS; ++term)
        of_thread[group][i % 2][term] = __shfl_sync(ALL_LANES, of_lane[group / 3][term], lane);
    }
  }
  DEVICE const float* of_element(int i) const { return of_thread[Diagonals::group(i)][i % 2]; }
};

// Calls `use` with the number and the sum of each diagonal, in one lane. Numbers past the last come with 0.
template <int N, class Use>
DEVICE void sum_diagonals(const Fragment<N>& x, const Use& use) {
  constexpr int GROUPS = N / 8 + 1;
  float own[GROUPS + 2][2] = {};  // with an empty group at each end
  UNROLL for (int i = 0; i < x.SIZE; ++i) own[Diagonals::group(i) + 1][i % 2] += x[i];
  const int row = lane_id() / 4, place = lane_id() % 4;
  const auto lane_at = [&](int down, int across) { return (row + down) % 8 * 4 + (place + across) % 4; };
  float kept = 0;
  UNROLL for (int group = 0; group <= GROUPS; ++group) {
    // Of the diagonals from 8 * group on, each lane has two. Those that have the same one lie on a cyclic diagonal.
    const auto part = [&](int which) {
      return Diagonals::offset(which) < 8 ? own[group + 1][which] : own[group][which];
    };
    float sum = part(0) + __shfl_sync(ALL_LANES, part(1), lane_at(1, 0));
    sum += __shfl_sync(ALL_LANES, sum, lane_at(2, 1));
    sum += __shfl_sync(ALL_LANES, sum, lane_at(4, 2));
    kept = place == group % 4 ? sum : kept;
    if (group % 4 == 3 || group == GROUPS) use(8 * (group / 4 * 4 + place) + Diagonals::offset(0) % 8, kept), kept = 0;
  }
}
