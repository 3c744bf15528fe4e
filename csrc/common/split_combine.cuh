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

DEVICE void store_lse(const Params& p, const Parts& parts, float lse) {
  const u32 token = parts.row / p.heads % p.q.tokens, batch_row = parts.row / p.heads / p.q.tokens;
  if (p.lse && lane_id() == 0) p.lse[(i64(batch_row) * p.heads + parts.head) * p.q.tokens + token] = lse;
}

// A lane has four columns from `base` + 4 * lane on.
DEVICE float4 load_columns(const Params& p, i64 row, int base) {
  return *reinterpret_cast<const float4*>(p.partial_out + row * p.dim_v + min(base + 4 * lane_id(), p.dim_v - 4));
}
DEVICE void store_columns(const Params& p, u32 row, int base, float4 x, float factor, bool is_zero) {
  const uint2 packed = {pack(x.x * factor, x.y * factor), pack(x.z * factor, x.w * factor)};
  const int column = base + 4 * lane_id();
  if (column < p.dim_v) *reinterpret_cast<uint2*>(p.out + i64(row) * p.dim_v + column) = is_zero ? uint2{0, 0} : packed;
}

// Of parts that are each normalised.
DEVICE void average_parts(const Params& p, const Parts& parts) {
  constexpr int WORDS = MOST_SPLITS / 32;  // each lane has the weights of this many parts
  SoftmaxState states[WORDS];
  float weights[WORDS], top = -INF, total = 0;
  UNROLL for (int word = 0; word < WORDS; ++word) {
    const int part = 32 * word + lane_id();
    states[word] = part < parts.count ? p.softmax_states[parts[part]] : SoftmaxState{-INF, 0};
    top = fmaxf(top, states[word].top);
  }
  top = max_lanes<32>(top);
  if (top == -INF) top = 0;
  UNROLL for (int word = 0; word < WORDS; ++word)
    total += weights[word] = states[word].total * fast_exp(states[word].top - top);
  total = sum_lanes<32>(total);
  store_lse(p, parts, top + __logf(total));

  UNROLL for (int base = 0; base < DIM_V; base += 128) {
    float4 sum = {0, 0, 0, 0};
    UNROLL for (int word = 0; word < WORDS; ++word) {
      _Pragma("unroll 8") for (int part = 32 * word; part < min(32 * word + 32, parts.count); ++part) {
        const float weight = __shfl_sync(ALL_LANES, weights[word], part % 32);
        const float4 x = load_columns(p, parts[part], base);
        sum = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
      }
    }
    // The parts of a token that is in no sequence were never written.
    store_columns(p, parts.row, base, sum, __fdividef(1.f, total), total == 0);
  }
}

// Of parts that are not normalised, with the same arithmetic as a block that folds them itself.
DEVICE void fold_parts(const Params& p, const Parts& parts) {
  UNROLL for (int base = 0; base < DIM_V; base += 128) {
    SoftmaxState state = {-INF, 0};
    float4 sum = {0, 0, 0, 0};
    _Pragma("unroll 4") for (int part = 0; part < parts.count; ++part) {
      const Fold fold = state.fold(p.softmax_states[parts[part]]);
      const float4 x = load_columns(p, parts[part], base);
      sum = {fold(sum.x, x.x), fold(sum.y, x.y), fold(sum.z, x.z), fold(sum.w, x.w)};
    }
    const float sink = p.sinks.data && parts.count ? load(p.sinks, 0, parts.head) : -INF;
    float factor = RowTotals::normalise(state, sink);
    if (WIDENS && parts.count) factor *= load_descale(p.value_descale, parts.sequence, parts.head / p.group);
    store_columns(p, parts.row, base, sum, factor, false);
    if (base == 0) store_lse(p, parts, state.lse());
  }
}

extern "C" __global__ void __launch_bounds__(128, 8) unattn_combine(const __grid_constant__ Params p) {
  const u32 rows = p.batch * p.q.tokens * p.heads, own = blockIdx.x * 4 + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (BALANCES && p.balance.pieces) {
    for (u32 index = own, end = p.balance.counts->merges * p.heads; index < end; index += 4 * gridDim.x) {
      const Merge merge = p.balance.merges[index / p.heads];
      const u32 head = index % p.heads;
      const Parts parts = {merge.token * p.heads + head,      head,
                           u32(merge.sequence),               merge.prefix_splits + merge.splits,
                           merge.prefix_splits,               i64(merge.partial) * p.heads + head,
                           u32(merge.stride * p.heads),       rows};
      IS_INVARIANT ? fold_parts(p, parts) : average_parts(p, parts);
    }
  } else if (!IS_INVARIANT && own < rows) {
    average_parts(p, {own, own % p.heads, 0, p.splits, 0, own, rows});
  }
}
