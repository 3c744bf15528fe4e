// Merges the partial results of a forward pass with split-KV. One warp takes one token of one head.
#pragma once
#include "common/piece.cuh"
#include "common/softmax.cuh"

// The rows of the partial results that make up one row of the output: the prefix's first, then the sequence's own.
struct Parts {
  u32 row, head, sequence;
  int count, prefix_count;
  i64 first;
  u32 stride, prefix_stride;

  DEVICE i64 operator[](int part) const {
    if (BALANCES && part < prefix_count) return i64(part) * prefix_stride + row;
    return first + i64(part - prefix_count) * stride;
  }
};

// `row` counts those of the output.
DEVICE void store_lse(const Params& p, u32 row, float lse) {
  if (!p.lse || lane_id() > 0) return;
  const u32 head = row % p.heads, token = row / p.heads % p.q.tokens, batch_row = row / p.heads / p.q.tokens;
  p.lse[(i64(batch_row) * p.heads + head) * p.q.tokens + token] = lse;
}

// A strip has 128 columns, four for each lane.
constexpr int STRIPS = ceil_div(DIM_V, 128);

DEVICE int column_in(int strip) { return 128 * strip + 4 * lane_id(); }
DEVICE float4 load_columns(const Params& p, const float* row, int strip) {
  return *reinterpret_cast<const float4*>(row + min(column_in(strip), p.dim_v - 4));
}
DEVICE float4 scaled(float4 x, float factor) { return {x.x * factor, x.y * factor, x.z * factor, x.w * factor}; }
DEVICE void store_columns(const Params& p, u32 row, int strip, float4 x) {
  const uint2 packed = {pack(x.x, x.y), pack(x.z, x.w)};
  if (column_in(strip) < p.dim_v) *reinterpret_cast<uint2*>(p.out + i64(row) * p.dim_v + column_in(strip)) = packed;
}

// Of parts that are each normalised.
class Average {
  SoftmaxState state = {-INF, 0};
  float4 sums[STRIPS] = {};

 public:
  // row_of(part) is its index in `states` and in `rows`. Waiting for memory takes most of the time, so a few parts are
  // asked for at once.
  template <class RowOf>
  DEVICE Average(const Params& p, const SoftmaxState* states, const float* rows, int stride, int parts,
                 const RowOf& row_of) {
    constexpr int AT_ONCE = STRIPS == 1 ? 8 : STRIPS == 2 ? 4 : 2;
    _Pragma("unroll 1") for (int first = 0; first < parts; first += AT_ONCE) {
      const int own = first + lane_id() % AT_ONCE;
      const SoftmaxState part = own < parts ? states[row_of(own)] : SoftmaxState{-INF, 0};
      float4 columns[AT_ONCE][STRIPS] = {};
      UNROLL for (int k = 0; k < AT_ONCE; ++k) {
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
          if (first + k < parts) columns[k][strip] = load_columns(p, rows + i64(row_of(first + k)) * stride, strip);
      }
      const float top = fmaxf(state.top, max_lanes<AT_ONCE>(part.top)), base = top == -INF ? 0.f : top;
      const float scale = fast_exp(state.top - base), own_weight = part.total * fast_exp(part.top - base);
      state = {top, state.total * scale + sum_lanes<AT_ONCE>(own_weight)};
      UNROLL for (float4& sum : sums) sum = scaled(sum, scale);
      UNROLL for (int k = 0; k < AT_ONCE; ++k) {
        const float weight = __shfl_sync(ALL_LANES, own_weight, k);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          const float4 x = columns[k][strip], sum = sums[strip];
          sums[strip] = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
        }
      }
    }
    // The parts of a token that is in no sequence were never written.
    UNROLL for (float4& sum : sums) sum = state.total == 0 ? float4{} : scaled(sum, __fdividef(1.f, state.total));
  }

  DEVICE void store(const Params& p, u32 row) const {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) store_columns(p, row, strip, sums[strip]);
    store_lse(p, row, state.lse());
  }

  DEVICE void store_as_part(const Params& p, u32 row) const {
    if (lane_id() == 0) p.softmax_states[row] = state;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
      if (column_in(strip) < p.dim_v)
        *reinterpret_cast<float4*>(p.partial_out + i64(row) * p.dim_v + column_in(strip)) = sums[strip];
  }
};

DEVICE void average_parts(const Params& p, const Parts& parts) {
  const auto row_of = [&](int part) { return parts[part]; };
  Average(p, p.softmax_states, p.partial_out, p.dim_v, parts.count, row_of).store(p, parts.row);
}

// Of parts that are not normalised, with the same arithmetic as a block that folds them itself.
DEVICE void fold_parts(const Params& p, const Parts& parts) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    SoftmaxState state = {-INF, 0};
    float4 sum = {0, 0, 0, 0};
    _Pragma("unroll 4") for (int part = 0; part < parts.count; ++part) {
      const Fold fold = state.fold(p.softmax_states[parts[part]]);
      const float4 x = load_columns(p, p.partial_out + parts[part] * p.dim_v, strip);
      sum = {fold(sum.x, x.x), fold(sum.y, x.y), fold(sum.z, x.z), fold(sum.w, x.w)};
    }
    const float sink = p.sinks.data && parts.count ? load(p.sinks, 0, parts.head) : -INF;
    float factor = RowTotals::normalise(state, sink);
    if (WIDENS && parts.count) factor *= load_descale(p.value_descale, parts.sequence, parts.head / p.group);
    store_columns(p, parts.row, strip, scaled(sum, factor));
    if (strip == 0) store_lse(p, parts.row, state.lse());
  }
}

extern "C" __global__ void __launch_bounds__(128, STRIPS > 2 ? 6 : 8) unattn_combine(const __grid_constant__ Params p) {
  const u32 rows = p.batch * p.q.tokens * p.heads, own = blockIdx.x * 4 + threadIdx.x / 32;
  if (BALANCES && p.balance.pieces) {
    // The balancer has finished by now, though the forward kernel may not have.
    for (u32 index = own, end = __ldcg(&p.balance.counts->merges) * p.heads; index < end; index += 4 * gridDim.x) {
      const Merge merge = p.balance.merges[index / p.heads].read();
      const u32 head = index % p.heads;
      const Parts parts = {merge.token * p.heads + head,      head,
                           u32(merge.sequence),               merge.prefix_splits + merge.splits,
                           merge.prefix_splits,               i64(merge.partial) * p.heads + head,
                           u32(merge.stride * p.heads),       rows};
      wait_for_previous_kernel();
      IS_INVARIANT ? fold_parts(p, parts) : average_parts(p, parts);
    }
    if (own == 0) wait_for_previous_kernel();  // what follows in the stream waits for this kernel alone
  } else {
    wait_for_previous_kernel();
    if (!IS_INVARIANT && own < rows) average_parts(p, {own, own % p.heads, 0, p.splits, 0, own, rows});
  }
}
