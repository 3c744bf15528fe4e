// Where several tiles share keys, they add dK and dV into float sums. These are zeroed before and rounded after.
#pragma once
#include "common/params.cuh"

// By all threads of a kernel.
DEVICE void zero_key_sums(const Params& p) {
  const i64 count = p.key_rows * (p.dim + p.dim_v) / 4, threads = i64(gridDim.x) * blockDim.x;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads) p.key_sums[i] = {0, 0, 0, 0};
}

// Each thread takes 8 numbers.
extern "C" __global__ void __launch_bounds__(256) unattn_round_key_sums(const __grid_constant__ Params p) {
  const i64 own = i64(blockIdx.x) * 256 + threadIdx.x, of_dk = p.key_rows * p.dim / 8;
  wait_for_previous_kernel();
  if (own >= of_dk + p.key_rows * p.dim_v / 8) return;
  const float4 low = __ldcs(p.key_sums + 2 * own), high = __ldcs(p.key_sums + 2 * own + 1);
  uint4* const target = own < of_dk ? static_cast<uint4*>(p.dk) + own : static_cast<uint4*>(p.dv) + (own - of_dk);
  *target = {pack(low.x, low.y), pack(low.z, low.w), pack(high.x, high.y), pack(high.z, high.w)};
}
