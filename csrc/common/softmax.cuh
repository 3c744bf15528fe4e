// The online softmax of a thread's two rows.
#pragma once
#include "common/params.cuh"
#include "ptx/wgmma.cuh"

struct RowTotals {
  // The reference's weight is 2^LIFT. float16 has only 14 doublings below 1, which the keys behind an attention sink
  // would use up. bfloat16 has room to start low, so that a far larger weight times a huge value stays finite.
  static constexpr int LIFT = IS_FLOAT8 ? 0 : IS_BFLOAT16 ? -20 : 8;
  static constexpr float REFERENCE_WEIGHT = LIFT < 0 ? 1.f / (1 << -LIFT) : 1 << LIFT;

  float reference[2];  // a score near the row's maximum
  float sum[2];        // of this thread's weights
  float peak[2];       // of this thread's scores, for max_logit

  DEVICE void clear() {
    UNROLL for (int half = 0; half < 2; ++half) reference[half] = peak[half] = -INF, sum[half] = 0;
  }

  DEVICE SoftmaxState state(const Params& p, int half) const {
    return {natural(p, reference[half]), sum_lanes<4>(sum[half]) * (1 / REFERENCE_WEIGHT)};
  }

  // Adds a sink to the state of all of a row's keys, and gives its output's factor.
  static DEVICE float normalise(SoftmaxState& keys, float sink) {
    float factor, share;
    keys.add({sink, 1}, factor, share);
    return factor * (1 / REFERENCE_WEIGHT);
  }

  // Adds each row's keys to its softmax state. Sets its output's factor, and the share of what the state had before.
  DEVICE void finish(const Params& p, SoftmaxState (&states)[2], float (&factor)[2], float (&share)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      SoftmaxState keys = state(p, half);
      keys.add(states[half], factor[half], share[half]);
      states[half] = keys, factor[half] *= 1 / REFERENCE_WEIGHT;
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
//
// The reference's weight is exact in 16 bits, and others are rounded. That would show in a row that sees little but one
// key, so where a bfloat16 block outweighs all before it, the sum takes its weights as rounded. In float16, such a
// block is done again.
//
// e4m3 spans only 18 doublings, so there the reference's weight is lifted to 2^4 and the sum must not be too low
// either. A warp that has to redo a block looks for maxima in the rest of its tile, and lifts them to 2^8.
//
// Under batch invariance no row may sway another. A redo then moves only the references of the rows that asked for
// it, and gives the others the weights that they had.
struct Softmax : RowTotals {
  static constexpr float LARGEST_SUM = IS_FLOAT8 ? 448.f : 65280.f;
  static constexpr bool SUMS_AS_ROUNDED = IS_BFLOAT16 && !IS_FLOAT8;
  static constexpr float DOMINANCE = 512;
  static constexpr float SMALLEST_SUM = 0x1p-3f, LAZY_LIFT = 4, EXACT_LIFT = 8;

  bool is_wary;  // some row of the warp has seen no key yet, or has a huge reference
  bool strayed[2];  // under batch invariance: this thread asks to redo its row
  float unit, lift;  // for float8; a score is `unit` times an entry of s

  DEVICE void clear() { RowTotals::clear(), unit = lift = 1; }

  DEVICE RowTotals totals() const {
    RowTotals totals = *this;
    UNROLL for (int half = 0; half < 2 * IS_FLOAT8; ++half)
      totals.reference[half] = fmaf(reference[half], unit, lift * (-1 / LOG2E)), totals.peak[half] *= unit;
    return totals;
  }

  // `counts` is false for a row that no query was loaded into. What it holds must not sway the others' rounding.
  template <bool OfTile, int N>
  DEVICE void first_block(const Params& p, Fragment<N>& s, Packed<N>& weights, const bool (&counts)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float top = row_max(s, half);
      reference[half] = max_lanes<4>(top), peak[half] = OfTile ? top : fmaxf(peak[half], top);
    }
    if (OfTile) lift = LAZY_LIFT;
    weigh_with_care(p, s, weights, sum, counts);
  }

  // Weighs a block against the references as they are. If that was not sound for some lane, mend_block must follow.
  template <int N>
  DEVICE bool try_block(const Params& p, const Fragment<N>& s, Packed<N>& weights) {
    // The next MMAs wait for this verdict, so the limits are worked out first.
    float limit[2], added[2];
    UNROLL for (int half = 0; half < 2; ++half)
      limit[half] = fminf(SUMS_AS_ROUNDED ? fmaf(sum[half], DOMINANCE, DOMINANCE * REFERENCE_WEIGHT) : INF, LARGEST_SUM);
    weigh(p, s, reference, weights, added);
    bool strays = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      strayed[half] = added[half] >= limit[half];
      if (IS_FLOAT8) strayed[half] |= (added[half] < SMALLEST_SUM) & (added[half] > 0);
      if (IS_INVARIANT) strayed[half] |= is_huge(p, reference[half]);
      strays |= strayed[half];
      sum[half] += added[half];
    }
    return !strays;
  }

  template <int N, int D>
  DEVICE void mend_block(const Params& p, Fragment<N>& s, Packed<N>& weights, const float (&sum_before)[2],
                         Fragment<D>& out, const bool (&counts)[2]) {
    const bool overflows = (counts[0] & !(sum[0] < LARGEST_SUM)) | (counts[1] & !(sum[1] < LARGEST_SUM));
    if (SUMS_AS_ROUNDED && !IS_INVARIANT && !is_wary && !__any_sync(ALL_LANES, overflows)) {
      UNROLL for (int half = 0; half < 2; ++half)
        if (__any_sync(ALL_LANES, sum[half] > DOMINANCE * sum_before[half]))
          sum_as_rounded<N>(p, weights, half, sum_before[half]);
    } else {
      redo_block(p, s, weights, sum_before, out, counts);
    }
  }

  // Raises the references to the block's maxima, and rescales the sums and the output from before the block.
  template <int N, int D>
  DEVICE void redo_block(const Params& p, Fragment<N>& s, Packed<N>& weights, const float (&sum_before)[2],
                         Fragment<D>& out, const bool (&counts)[2]) {
    float factor[2], added[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float top = max_lanes<4>(row_max(s, half));
      if (IS_INVARIANT && !(__ballot_sync(ALL_LANES, strayed[half]) >> lane_id() / 4 * 4 & 15)) top = -INF;
      factor[half] = top > reference[half] ? fast_exp2((reference[half] - top) * scale(p)) : 1.f;
      if (IS_FLOAT8) factor[half] *= lift == LAZY_LIFT ? 1 << int(EXACT_LIFT - LAZY_LIFT) : 1;
      reference[half] = fmaxf(reference[half], top);
    }
    UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= factor[out.half(i)];
    lift = EXACT_LIFT;
    weigh_with_care(p, s, weights, added, counts);
    UNROLL for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum_before[half], factor[half], added[half]);
  }

  template <int N>
  DEVICE void note_peaks(const Fragment<N>& s) {
    if (HAS_MAX_LOGIT) peak[0] = fmaxf(peak[0], row_max(s, 0)), peak[1] = fmaxf(peak[1], row_max(s, 1));
  }

 private:
  DEVICE float scale(const Params& p) const { return IS_FLOAT8 ? unit * LOG2E : p.exponent_scale; }
  DEVICE bool is_huge(const Params& p, float base) const { return fabsf(base) * scale(p) > 1024.f; }

  // The reference moves by as much as the row's sum does, which keeps the LSE exact.
  template <int N>
  DEVICE void sum_as_rounded(const Params& p, const Packed<N>& weights, int half, float sum_before) {
    float low = sum_before, high = 0;
    UNROLL for (int i = half; i < weights.SIZE; i += 2)
      low += __uint_as_float(weights.at[i] << 16), high += __uint_as_float(weights.at[i] & 0xffff0000);
    const float rounded = sum_lanes<4>(low + high), exact = sum_lanes<4>(sum[half]);
    const float excess = __fdividef(rounded - exact, rounded + exact);  // half the logarithm of their ratio
    reference[half] -= excess * __fdividef(2 * LOG2E, scale(p));
    sum[half] = rounded / 4;
  }

  template <int N>
  DEVICE void weigh(const Params& p, const Fragment<N>& s, const float (&base)[2], Packed<N>& weights,
                    float (&added)[2]) const {
    float offset[2] = {-base[0] * scale(p), -base[1] * scale(p)};
    if (IS_FLOAT8) offset[0] += lift, offset[1] += lift;
    if (LIFT) offset[0] += LIFT, offset[1] += LIFT;
    UNROLL for (int i = 0; i < weights.SIZE; ++i) {
      const int half = i % 2, first = IS_FLOAT8 ? i / 2 * 8 + 2 * half : 2 * i;
      const auto weight = [&](int j) { return fast_exp2(fmaf(s[first + j], scale(p), offset[half])); };
      const float a = weight(0), b = weight(1);
      float all = a + b;
      if constexpr (IS_FLOAT8) {
        const float c = weight(4), d = weight(5);
        weights.at[i] = pack_e4m3(a, b, c, d), all += c + d;
      } else {
        weights.at[i] = pack(a, b);
      }
      added[half] = i < 2 ? all : added[half] + all;
    }
  }

  template <int N>
  DEVICE void weigh_with_care(const Params& p, Fragment<N>& s, Packed<N>& weights, float (&added)[2],
                              const bool (&counts)[2]) {
    float base[2];
    bool huge = false, blind = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      if (!counts[half]) reference[half] = NOT_A_NUMBER;  // which fails every test from here on
      base[half] = reference[half] == -INF ? 0.f : reference[half];
      huge |= is_huge(p, base[half]), blind |= reference[half] == -INF;
    }
    is_wary = __any_sync(ALL_LANES, huge || blind || (IS_FLOAT8 && lift == EXACT_LIFT));
    // Rounding base * scale would lose too much, so subtract first.
    if (__builtin_expect(is_wary && __any_sync(ALL_LANES, huge), false)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float taken = !IS_INVARIANT || is_huge(p, base[half]) ? base[half] : 0.f;
        UNROLL for (int i = 2 * half; i < s.SIZE; i += 4) s[i] -= taken, s[i + 1] -= taken;
        base[half] = IS_INVARIANT ? base[half] - taken : 0.f;
      }
    }
    if (IS_INVARIANT) is_wary = false;  // such rows stray by themselves
    weigh(p, s, base, weights, added);
  }
};
