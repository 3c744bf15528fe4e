// The tensor cores for a single warp. It multiplies 16 x 16 by 16 x 8, all in registers.
#pragma once
#include "ptx/wgmma.cuh"

// Adds a b to the 8 columns of d with this number. `a` is part of a Packed.
template <int N>
DEVICE void mma(Fragment<N>& d, int number, const u32* a, u32 b_upper, u32 b_lower) {
  float* const own = d.at + 4 * number;
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_PTX "." ELEMENT_PTX
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
}
