// What float8 MMAs need: values with their keys along the rows, and short sums.
#pragma once
#include "common/softmax.cuh"
#include "sm90/smem_tile.cuh"

constexpr int TRANSPOSING_WARPS = 2;

// One warp's share. Each 16 keys are put in the order that Softmax packs their weights: 0 1 8 9 2 3 10 11 ...
template <int Keys, int Dim>
DEVICE void transpose_values(const Matrix<Keys, Dim, u8>& stored, Matrix<Dim, Keys, u8>& target, int warp) {
  // Matrices move in pairs of bytes, so each result holds every other column. Which those are changes halfway
  // down, or two of its rows would share a bank.
  const u32 lane = lane_id(), even = 0x6420, odd = 0x7531;
  const u32 first = lane < 16 ? even : odd, second = lane < 16 ? odd : even;
  const u32 column = lane % 8 * 2 + (lane / 8 + lane / 4) % 2;
  const u32 from = shared_address(stored.bytes) + swizzled(lane, 16 * warp);
  const u32 to = shared_address(target.bytes) + swizzled(16 * warp + column, lane / 16 * 16);
  _Pragma("unroll 1") for (int dim = 0; dim < Dim; dim += 16 * TRANSPOSING_WARPS) {
    u32 x[Keys / 32][4];
    UNROLL for (int k = 0; k < Keys / 32; ++k) load_matrices<true>(x[k], (from ^ dim) + 32 * k * ROW_BYTES);
    UNROLL for (int k = 0; k < Keys / 32; ++k) {
      const u32 rows[4] = {__byte_perm(x[k][0], x[k][1], first), __byte_perm(x[k][0], x[k][1], second),
                           __byte_perm(x[k][2], x[k][3], first), __byte_perm(x[k][2], x[k][3], second)};
      store_matrices(rows, (to ^ 32 * k) + dim * ROW_BYTES);
    }
  }
}

// The tensor cores sum float8 products with about 14 bits, rounding towards zero, and one high score would push all
// later weights out of e4m3's range. So a mainloop is cut into stretches, each with its own sum and reference.
constexpr int STRETCH_BLOCKS = 16;

// A warp's result over the stretches that have ended. It is normalised, so float16 holds it.
class Carry {
  uint4 outs[DIM_V / 16][32];
  SoftmaxState states[2][32];

 public:
  // To a stretch, those before it are like a sink.
  DEVICE void read(SoftmaxState (&state)[2]) const { state[0] = states[0][lane_id()], state[1] = states[1][lane_id()]; }

  // Adds a stretch, given the results of RowTotals::finish.
  DEVICE void add(const Fragment<DIM_V>& out, const SoftmaxState (&state)[2], const float (&factor)[2],
                  const float (&share)[2], bool is_first) {
    const u32 shares[2] = {pack_float16(share[0], share[0]), pack_float16(share[1], share[1])};
    UNROLL for (int k = 0; k < DIM_V / 16; ++k) {
      const auto merge = [&](int i, u32 old) {
        const float* own = out.at + 8 * k + 2 * i;
        return fma_float16(old, shares[i % 2], pack_float16(own[0] * factor[i % 2], own[1] * factor[i % 2]));
      };
      const uint4 old = is_first ? uint4{} : outs[k][lane_id()];
      outs[k][lane_id()] = {merge(0, old.x), merge(1, old.y), merge(2, old.z), merge(3, old.w)};
    }
    states[0][lane_id()] = state[0], states[1][lane_id()] = state[1];
  }

  // Sets `out` to `factor` times itself, plus `share` times the stretches before it.
  DEVICE void merge_into(Fragment<DIM_V>& out, const float (&factor)[2], const float (&share)[2]) const {
    UNROLL for (int k = 0; k < DIM_V / 16; ++k) {
      const uint4 loaded = outs[k][lane_id()];
      const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int i = 0; i < 8; ++i) {
        const float old = widen(Float16{u16(pairs[i / 2] >> i % 2 * 16)});
        out[8 * k + i] = fmaf(out[8 * k + i], factor[out.half(i)], old * share[out.half(i)]);
      }
    }
  }
};
