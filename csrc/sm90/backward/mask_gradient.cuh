// The gradient of a float attn_mask. An entry that only one score reads is stored, and the others are summed in L2.
#pragma once
#include "common/mod_operations.cuh"
#include "ptx/wgmma.cuh"

#if HAS_MASK_GRAD
// `corner` is the pair of this thread's first element.
DEVICE void write_mask_gradient(const Params& p, const Fragment<BLOCK_Q>& grads, const Pair& corner) {
  const MaskGradient& target = p.grad_mask;
  const i64 plane = corner.b * target.sequence_stride + corner.h * target.head_stride;
  // clang-format off
  if (MASK == KEY_MASK) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float sum = 0;
      UNROLL for (int i = 2 * half; i < grads.SIZE; i += 4) sum += grads[i] + grads[i + 1];
      sum = sum_lanes<4>(sum);
      add_if(first_column() == 0, target.sums + plane + min(corner.kv + 8 * half, target.keys - 1), sum);
    }
  } else if (target.sums) {
    // The sums are kept as the warps' Fragments are: [keys / 16, queries / 8, lane, 4].
    const int groups = u32(target.queries + 7) / 8, group = uniform(corner.q / 8), key = uniform(corner.kv);
    float4* const first = reinterpret_cast<float4*>(target.sums + plane) + (i64(key / 16) * groups + group) * 32;
    if (key >= target.keys) return;
    UNROLL for (int i = 0; i < grads.SIZE; i += 4)
      if (group + i / 4 < groups)
        atomic_add(first + 8 * i + lane_id(), {grads[i], grads[i + 1], grads[i + 2], grads[i + 3]});
  } else {
    MaskElement* const first = target.entries + plane + i64(corner.q) * target.keys + corner.kv;
    UNROLL for (int i = 0; i < grads.SIZE; ++i)
      if ((corner.q + grads.column(i) < target.queries) & (corner.kv + 8 * grads.half(i) < target.keys))
        advanced(first, grads.column(i), sizeof(MaskElement) * target.keys)[8 * grads.half(i)] =
            narrow(MaskElement{}, grads[i]);
  }
  // clang-format on
}
#else
DEVICE void write_mask_gradient(const Params&, const Fragment<BLOCK_Q>&, const Pair&) {}
#endif
