// From a dot product to a score, with its derivative. Both passes use this and nothing else.
// Rows are queries in the forward pass, and keys in the backward pass.
#pragma once
#include "common/diagonals.cuh"

// Where one of a thread's rows lies in the matrix of scores.
struct ScoreRow {
  int sequence, head;
  int position;      // of the row, in its sequence
  int first_column;  // the position of the block's first column
  int shift;         // query i is level with key i + shift
};

// The steps of a score. Each has `apply`, which also multiplies `slope` by its derivative.

// Its result is in units of p.unit, which is the cap.
struct Softcap {
  static DEVICE float apply(const Params& p, float dot, float& slope) {
    const float squashed = fast_tanh(dot * p.scale_over_cap);
    slope *= fmaf(-squashed, squashed, 1.f);
    return squashed;
  }
};

class Alibi {
  float rate, offset;

 public:
  DEVICE void set(const Params& p, const ScoreRow& row) {
    rate = load(p.slopes, row.sequence, row.head);
    const int diagonal = row.position + (IS_BACKWARD ? -row.shift : row.shift) - row.first_column;
    offset = first_column() - diagonal;
  }
  DEVICE float apply(float score, int column, float&) const { return fmaf(-rate, fabsf(offset + column), score); }
};

// The caller's score_mod, printed as ScoreMod.
class Function {
  ScoreRow row;

 public:
  DEVICE void set(const Params&, const ScoreRow& given) { row = given; }
  // `partials` gets the derivative by each load whose tensor has a gradient.
  DEVICE float apply(const Params& p, float score, int column, const float* terms, float& slope,
                     float* partials) const {
    float result, own_slope, own_terms[ScoreMod::DISTANCE_TERMS + 1];
    const Pair pair = Pair::of(row.sequence, row.head, row.position, row.first_column + first_column() + column);
    if (!terms) ScoreMod::distance_terms(p, pair, own_terms);
    ScoreMod::apply(p, pair, terms ? terms : own_terms, score, result, own_slope, partials);
    slope *= own_slope;
    return HAS_FLOAT_MASK && score == -INF ? score : result;
  }
};

// All the steps that this variant has, for one row. attn_mask is added between the two halves.
class Score {
  Alibi alibi;
  Function function;

 public:
  static constexpr bool HAS_SLOPE = HAS_SOFTCAP || ScoreMod::HAS_SLOPE;  // else the derivative is the scale alone

  // In units of p.unit.
  static DEVICE float before_bias(const Params& p, float dot, float& slope) {
    return HAS_SOFTCAP ? Softcap::apply(p, dot, slope) : dot;
  }

  DEVICE void set(const Params& p, const ScoreRow& row) {
    if (HAS_ALIBI) alibi.set(p, row);
    if (HAS_SCORE_MOD) function.set(p, row);
  }
  // `column` is that of a Fragment. `terms` are from DistanceTerms, or null.
  DEVICE float after_bias(const Params& p, float score, int column, float& slope, const float* terms = nullptr,
                          float* partials = nullptr) const {
    if (HAS_ALIBI) score = alibi.apply(score, column, slope);
    return HAS_SCORE_MOD ? function.apply(p, score, column, terms, slope, partials) : score;
  }
};
