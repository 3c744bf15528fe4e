// From one step's dot products to its scores. Rows are the tile's own tokens, and columns are the step's.
#pragma once
#include "common/score.cuh"
#include "sm90/wide/loads.cuh"

using Scores = Fragment<64>;

// A number for each column, spread over a warp's lanes.
template <class T>
struct ByColumn {
  T own[2];

  template <class Find>
  DEVICE void set(const Find& find) {
    own[0] = find(lane_id()), own[1] = find(32 + lane_id());
  }
  // For element i of this thread's Scores.
  DEVICE T operator[](int i) const {
    return __shfl_sync(ALL_LANES, i < 16 ? own[0] : own[1], Scores::column(i) + first_column());
  }
};

class StepScores {
  const Params& p;
  const Tile& tile;
  const Step step;
  const int first_row;  // of this warp
  ByColumn<int> keys;   // if HAS_INDICES

 public:
  // Before the MMAs, which hide the wait for memory.
  DEVICE StepScores(const Params& p, const Tile& tile, Step step, int first_row)
      : p(p), tile(tile), step(step), first_row(first_row) {
    if (HAS_INDICES) keys.set([&](int column) { return key_at(p, tile, step.block.token() + column); });
  }

  // In units of p.unit, unless there is a bias. `slopes` gets their derivatives, if Score::HAS_SLOPE.
  DEVICE void apply(Scores& scores, Scores& slopes) const {
    const bool is_masked = needs_mask();
    const u32 visible = is_masked ? find_visible() : ALL_LANES;
    Score rows[2];
    UNROLL for (int half = 0; half < 2; ++half)
      rows[half].set(p, {tile.sequence, head_of(half), position_of_row(half), 0, tile.shift});
    UNROLL for (int i = 0; i < scores.SIZE; ++i) {
#if WIDENS
      scores[i] *= tile.dot_descale;
#endif
      slopes[i] = 1;
      scores[i] = Score::before_bias(p, scores[i], slopes[i]);
      if (!HAS_BIAS) continue;
      const Pair pair = pair_of(i);
      const float bias = HAS_FLOAT_MASK && visible >> i & 1 ? mask_at(pair) : 0.f;
      const int column = (IS_BACKWARD ? pair.q : pair.kv) - first_column();
      scores[i] = rows[scores.half(i)].after_bias(p, fmaf(scores[i], p.unit, bias), column, slopes[i]);
    }
    if (!is_masked) return;
    UNROLL for (int i = 0; i < scores.SIZE; ++i)
      if (!(visible >> i & 1)) scores[i] = -INF;
  }

 private:
  DEVICE int row_of(int half) const { return first_row + row_in_warp(half); }
  DEVICE int position_of_row(int half) const { return tile.first + token_of_row(p, row_of(half)); }
  DEVICE int head_of(int half) const {
    return IS_BACKWARD ? step.head : tile.head + row_of(half) - token_of_row(p, row_of(half)) * p.pack;
  }
  DEVICE bool is_in_loop(int position) const {
#if IS_BACKWARD
    return position < tile.q.len;
#else
    return position >= tile.first_seen && position < tile.end;
#endif
  }
  DEVICE Pair pair_of(int i) const {
    const int half = Scores::half(i);
    const int column = HAS_INDICES ? clamp(keys[i], -1, tile.end) : step.block.token() + Scores::column(i) + first_column();
    return Pair::of(tile.sequence, head_of(half), position_of_row(half), column);
  }

  DEVICE float mask_at(const Pair& pair) const {
    if (MASK == KEY_MASK) return key_bias(p, pair.b, pair.h, pair.kv, tile.kv.len);
    const i64* const strides = p.lists.mask_strides;
    const u8* row = reinterpret_cast<const u8*>(p.key_mask) + pair.b * strides[0] + pair.h * strides[1] + pair.q * strides[2];
    return as_bias(reinterpret_cast<const MaskElement*>(row)[pair.kv]);
  }

  DEVICE bool needs_mask() const {
    if (HAS_FLOAT_MASK || ((HAS_BOOL_MASK || HAS_MASK_MOD) && step.block.is_partial())) return true;
    if (HAS_INDICES) return !__all_sync(ALL_LANES, is_in_loop(keys.own[0]) && is_in_loop(keys.own[1]));
    BlockRange range;
    range.enter(tile, 0);
    return range.needs_mask(step.block.token());
  }

  // A bit for each of this thread's scores.
  DEVICE u32 find_visible() const {
    u32 bits = 0;
    _Pragma("unroll 4") for (int i = 0; i < Scores::SIZE; ++i) {
      const Pair pair = pair_of(i);
      const int distance = pair.kv - pair.q - tile.shift;
      bool is_visible = (row_of(Scores::half(i)) < tile.rows.live) & is_in_loop(IS_BACKWARD ? pair.q : pair.kv) &
                        (distance >= -p.left) & (distance <= p.right);
      if (HAS_MASK_MOD) is_visible &= MaskMod::is_visible(p, pair);
      if (HAS_BOOL_MASK && is_visible) is_visible = mask_at(pair) == 0;
      bits |= u32(is_visible) << i;
    }
    return bits;
  }
};
