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

// A thread takes four columns in each strip of 128.
constexpr int STRIPS = ceil_div(DIM_V, 128);

DEVICE float4 load_columns(const Params& p, const float* row, int column) {
  return *reinterpret_cast<const float4*>(row + min(column, p.dim_v - 4));
}
DEVICE float4 scaled(float4 x, float factor) { return {x.x * factor, x.y * factor, x.z * factor, x.w * factor}; }
DEVICE void store_columns(const Params& p, u32 row, int column, float4 x) {
  const uint2 packed = {pack(x.x, x.y), pack(x.z, x.w)};
  if (column < p.dim_v) *reinterpret_cast<uint2*>(p.out + i64(row) * p.dim_v + column) = packed;
}

// One thread's columns of parts that are each normalised. Waiting for memory takes most of the time, so it asks for a
// few parts at once.
template <int AtOnce>
class Average {
  const int column;  // in the first strip
  SoftmaxState state = {-INF, 0};
  float4 sums[STRIPS] = {};

 public:
  // row_of(part) is its index in `states` and in `rows`.
  template <class RowOf>
  DEVICE Average(const Params& p, const SoftmaxState* states, const float* rows, int stride, int column, int parts,
                 const RowOf& row_of)
      : column(column) {
    _Pragma("unroll 1") for (int first = 0; first < parts; first += AtOnce) {
      SoftmaxState part_states[AtOnce];
      float4 columns[AtOnce][STRIPS];
      float top = state.top;
      UNROLL for (int k = 0; k < AtOnce; ++k) {
        const i64 row = row_of(min(first + k, parts - 1));
        part_states[k] = states[row];
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
          columns[k][strip] = load_columns(p, rows + row * stride, column + 128 * strip);
      }
      UNROLL for (const SoftmaxState& part : part_states) top = fmaxf(top, part.top);
      const float base = top == -INF ? 0.f : top, scale = fast_exp(state.top - base);
      state = {top, state.total * scale};
      UNROLL for (float4& sum : sums) sum = scaled(sum, scale);
      UNROLL for (int k = 0; k < AtOnce; ++k)
        if (first + k < parts) add(columns[k], part_states[k].total * fast_exp(part_states[k].top - base));
    }
    // The parts of a token that is in no sequence were never written.
    UNROLL for (float4& sum : sums) sum = state.total == 0 ? float4{} : scaled(sum, __fdividef(1.f, state.total));
  }

  DEVICE float lse() const { return state.lse(); }

  DEVICE void store(const Params& p, u32 row) const {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) store_columns(p, row, column + 128 * strip, sums[strip]);
  }

  DEVICE void store_as_part(const Params& p, u32 row) const {
    if (column == 0) p.softmax_states[row] = state;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
      if (column + 128 * strip < p.dim_v)
        *reinterpret_cast<float4*>(p.partial_out + i64(row) * p.dim_v + column + 128 * strip) = sums[strip];
  }

 private:
  DEVICE void add(const float4 (&columns)[STRIPS], float weight) {
    state.total += weight;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const float4 x = columns[strip], sum = sums[strip];
      sums[strip] = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
    }
  }
};

DEVICE void average_parts(const Params& p, const Parts& parts) {
  constexpr int AT_ONCE = STRIPS == 1 ? 8 : STRIPS == 2 ? 4 : 2;
  const auto row_of = [&](int part) { return parts[part]; };
  const Average<AT_ONCE> average(p, p.softmax_states, p.partial_out, p.dim_v, 4 * lane_id(), parts.count, row_of);
  average.store(p, parts.row), store_lse(p, parts.row, average.lse());
}

// Of parts that are not normalised, with the same arithmetic as a block that folds them itself.
DEVICE void fold_parts(const Params& p, const Parts& parts) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    const int column = 128 * strip + 4 * lane_id();
    SoftmaxState state = {-INF, 0};
    float4 sum = {0, 0, 0, 0};
    _Pragma("unroll 4") for (int part = 0; part < parts.count; ++part) {
      const Fold fold = state.fold(p.softmax_states[parts[part]]);
      const float4 x = load_columns(p, p.partial_out + parts[part] * p.dim_v, column);
      sum = {fold(sum.x, x.x), fold(sum.y, x.y), fold(sum.z, x.z), fold(sum.w, x.w)};
    }
    const float sink = p.sinks.data && parts.count ? load(p.sinks, 0, parts.head) : -INF;
    float factor = RowTotals::normalise(state, sink);
    if (WIDENS && parts.count) factor *= load_descale(p.value_descale, parts.sequence, parts.head / p.group);
    store_columns(p, parts.row, column, scaled(sum, factor));
    if (strip == 0) store_lse(p, parts.row, state.lse());
  }
}

extern "C" __global__ void __launch_bounds__(128, 6) unattn_combine(const __grid_constant__ Params p) {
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
