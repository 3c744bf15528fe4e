// Merges the partial results of a forward pass with split-KV. One warp takes one token of one head.
#pragma once
#include "common/params.cuh"

extern "C" __global__ void __launch_bounds__(128, 8) unattn_combine(const __grid_constant__ Params p) {
  const u32 rows = p.batch * p.q.tokens * p.heads, row = blockIdx.x * 4 + threadIdx.x / 32;
  if (row >= rows) return;
  const u32 head = row % p.heads, token = row / p.heads % p.q.tokens, batch_row = row / p.heads / p.q.tokens;
  Element* const out = p.out + i64(row) * p.dim_v;
  wait_for_previous_kernel();

  // Each lane has the weights of this many splits.
  constexpr int WORDS = 4;
  SoftmaxState states[WORDS];
  float weights[WORDS], top = -INF, total = 0;
  UNROLL for (int word = 0; word < WORDS; ++word) {
    const int split = 32 * word + lane_id();
    states[word] = split < p.splits ? p.softmax_states[i64(split) * rows + row] : SoftmaxState{-INF, 0};
    top = fmaxf(top, states[word].top);
  }
  top = max_lanes<32>(top);
  if (top == -INF) top = 0;
  UNROLL for (int word = 0; word < WORDS; ++word)
    total += weights[word] = states[word].total * fast_exp(states[word].top - top);
  total = sum_lanes<32>(total);
  if (p.lse && lane_id() == 0) p.lse[(i64(batch_row) * p.heads + head) * p.q.tokens + token] = top + __logf(total);

  UNROLL for (int base = 0; base < DIM_V; base += 128) {
    const int column = min(base + 4 * lane_id(), p.dim_v - 4);
    float4 sum = {0, 0, 0, 0};
    UNROLL for (int word = 0; word < WORDS; ++word) {
      _Pragma("unroll 8") for (int split = 32 * word; split < min(32 * word + 32, p.splits); ++split) {
        const float weight = __shfl_sync(ALL_LANES, weights[word], split % 32);
        const float* source = p.partial_out + (i64(split) * rows + row) * p.dim_v + column;
        const float4 part = *reinterpret_cast<const float4*>(source);
        sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
      }
    }
    // The parts of a token that is in no sequence were never written.
    const float factor = __fdividef(1.f, total);
    const uint2 packed = {pack(sum.x * factor, sum.y * factor), pack(sum.z * factor, sum.w * factor)};
    if (base + 4 * lane_id() < p.dim_v) *reinterpret_cast<uint2*>(out + column) = total == 0 ? uint2{0, 0} : packed;
  }
}
