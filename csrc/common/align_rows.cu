// Copies rows that may start at any byte into rows of whole 16-byte vectors, which TMA can address.
#include "ptx/scalar.cuh"
#include "generated/row_copy.cuh"

// The aligned word at `at`, without its bytes from `end` on.
DEVICE u32 load_word(const u8* at, const u8* end) {
  if (at + 4 <= end) return __ldg(reinterpret_cast<const u32*>(at));
  u32 word = 0;
  UNROLL for (int byte = 0; byte < 3; ++byte)
    if (at + byte < end) word |= u32(__ldg(at + byte)) << 8 * byte;
  return word;
}

// A thread writes one vector.
extern "C" __global__ void unattn_align_rows(const RowCopy p) {
  const u64 vector = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (vector >= p.vectors) return;
  const u64 row = vector / p.row_vectors, plane = row / p.rows;
  const u8* start =
      p.from + plane / p.heads * p.strides[0] + plane % p.heads * p.strides[1] + row % p.rows * p.strides[2];
  const u32 skew = reinterpret_cast<u64>(start) % 4;
  const u8* first = start - skew + 16 * (vector % p.row_vectors);
  u32 words[5];
  UNROLL for (int k = 0; k < 5; ++k) words[k] = load_word(first + 4 * k, start + p.row_bytes);
  UNROLL for (int k = 0; k < 4; ++k) words[k] = __funnelshift_r(words[k], words[k + 1], 8 * skew);
  p.to[vector] = {words[0], words[1], words[2], words[3]};
}
