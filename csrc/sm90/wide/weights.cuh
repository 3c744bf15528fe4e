// From scores to what multiplies a block: the softmax in the forward pass, and its weights or their gradient after.
#pragma once
#include "common/lazy_softmax.cuh"
#include "sm90/wide/scores.cuh"

#if !IS_BACKWARD
// Where a row of a tile of queries has its LSE.
DEVICE i64 lse_index(const Params& p, const Tile& tile, int row) {
  const Shape shape = shape_of(p, 0);
  return tile.lse_origin + i64(shape.head(row)) * p.q.tokens + shape.token(row);
}

DEVICE bool writes_partial(const Params& p, const Tile& tile) {
#if BALANCES
  if (tile.partial >= 0) return true;
#endif
  return p.splits > 1;
}

// Writes all that a row has besides its output, and sets the output's factor.
DEVICE void finish_rows(const Params& p, const Tile& tile, int first_row, const RowTotals& totals, float (&factor)[2]) {
  const Shape shape = shape_of(p, p.dim_v);
  const auto head_of = [&](int half) { return tile.head + shape.head(first_row + row_in_warp(half)); };
  SoftmaxState states[2] = {{-INF, 1}, {-INF, 1}};
  if (p.sinks.data && tile.split == 0)
    states[0].top = load(p.sinks, 0, head_of(0)), states[1].top = load(p.sinks, 0, head_of(1));
  float share[2];
  totals.finish(p, states, factor, share);
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    if (WIDENS) factor[half] *= tile.value_descale;
    if (row >= tile.rows.written || lane_id() % 4 > 0) continue;
    SoftmaxState own = states[half];
    if (row >= tile.rows.live) own = {-INF, 0};
    if (writes_partial(p, tile)) p.softmax_states[tile.rows.origin + shape.rows_before(row)] = own;
    else if (p.lse) p.lse[lse_index(p, tile, row)] = own.lse();
    if (HAS_MAX_LOGIT && row < tile.rows.live)
      atomic_max(p.max_logit + head_of(half), RowTotals::natural(p, totals.peak[half]));
  }
}
#endif

// The LSE and delta of the queries in a step. A query without weights has an LSE of +inf here.
class QueryStatistics {
  ByColumn<float> lse, delta;  // a tile of queries has those of this thread's two rows instead

  static DEVICE float of(const ByColumn<float>& x, int i) { return IS_BACKWARD ? x[i] : x.own[Scores::half(i)]; }

 public:
  DEVICE void load(const Params& p, const Tile& tile, Step step, int first_row) {
    UNROLL for (int k = 0; k < 2; ++k) {
#if IS_BACKWARD
      const int query = step.block.token() + 32 * k + lane_id();
      const bool is_live = query < tile.q.len;
      const i64 index = (i64(tile.q.row) * p.heads + step.head) * p.q.tokens + tile.q.start + query;
#else
      const bool is_live = first_row + row_in_warp(k) < tile.rows.live;
      const i64 index = lse_index(p, tile, first_row + row_in_warp(k));
#endif
      lse.own[k] = is_live ? p.lse[index] : -INF;
      delta.own[k] = is_live && NEEDS_GRAD_WEIGHTS ? p.statistics[index] : 0.f;
    }
  }

  DEVICE void weigh(const Params& p, Scores& s, const Scores& slopes, const Scores& grad_weights) {
    UNROLL for (int k = 0; k < 2; ++k)
      if (lse.own[k] == -INF) lse.own[k] = INF, delta.own[k] = 0;
    UNROLL for (int i = 0; i < s.SIZE; ++i) {
      // Rounding in a huge LSE must not make a weight overflow.
      const float weight = fast_exp(at_most_zero(RowTotals::natural(p, s[i]) - of(lse, i)));
      const float slope = Score::HAS_SLOPE && weight != 0 ? slopes[i] : 1.f;  // a hidden score's may be NaN
      s[i] = NEEDS_GRAD_WEIGHTS ? weight * slope * (grad_weights[i] - of(delta, i)) : weight;
    }
  }
};

// delta = sum(out * grad_out) - grad_lse, laid out like the LSE. One warp takes one token of one head.
extern "C" __global__ void __launch_bounds__(128) unattn_prepare_backward(const __grid_constant__ Params p) {
  const i64 row = i64(blockIdx.x) * 4 + threadIdx.x / 32;
  const i64 head = row % p.heads, token = row / p.heads % p.q.tokens, batch_row = row / p.heads / p.q.tokens;
  if (batch_row >= p.batch) return;
  const i64* const strides = p.grad_out_strides;
  const Element* grads = p.grad_out_data + batch_row * strides[0] + token * strides[1] + head * strides[2];
  float sum = 0;
  UNROLL for (int base = 0; base < DIM_V; base += 128) {
    const int column = base + 4 * lane_id();
    if (column >= p.dim_v) continue;
    const uint2 a = *reinterpret_cast<const uint2*>(p.out + row * p.dim_v + column);
    const uint2 b = *reinterpret_cast<const uint2*>(grads + column);
    sum += low_of(a.x) * low_of(b.x) + high_of(a.x) * high_of(b.x) + low_of(a.y) * low_of(b.y) + high_of(a.y) * high_of(b.y);
  }
  sum = sum_lanes<32>(sum);
  const i64 index = (batch_row * p.heads + head) * p.q.tokens + token;
  if (lane_id() == 0) p.statistics[index] = p.grad_lse ? sum - p.grad_lse[index] : sum;
}
