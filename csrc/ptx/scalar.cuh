// Number types and per-thread instructions. NVRTC has no headers, so everything is spelled out.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
constexpr float LOG2E = 1.4426950408889634f;
constexpr u32 ALL_LANES = 0xffffffff;

struct Float16 {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

#if IS_BFLOAT16
using Element = BFloat16;
#define ELEMENT_PTX "bf16"
#else
using Element = Float16;
#define ELEMENT_PTX "f16"
#endif

// What the tensor cores multiply.
#if IS_FLOAT8
using Operand = u8;  // e4m3
#else
using Operand = Element;
#endif

DEVICE float widen(float x) { return x; }
DEVICE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two Elements in one register.
DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT_PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// To the type of the first argument.
DEVICE float narrow(float, float x) { return x; }
DEVICE Float16 narrow(Float16, float x) { return {u16(pack_float16(x, x))}; }
DEVICE BFloat16 narrow(BFloat16 rounded, float x) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return rounded;
}
DEVICE u32 fma_float16(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}
template <class T>
DEVICE T half_of(u32 pair, int which) {
  if constexpr (sizeof(T) == 2) return {u16(pair >> 16 * which)};
  else return {};
}
DEVICE float low_of(u32 pair) { return widen(Element{u16(pair)}); }
DEVICE float high_of(u32 pair) { return widen(Element{u16(pair >> 16)}); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2E); }
DEVICE float fast_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * (1 / LOG2E);
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
// Unlike fminf, it lets a NaN through.
DEVICE float at_most_zero(float x) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

__host__ DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int clamp(int x, int lowest, int highest) { return min(max(x, lowest), highest); }

DEVICE u32 lowest_bits(int count) { return __funnelshift_lc(ALL_LANES, 0, max(count, 0)); }

DEVICE u32 bit_field(int first, int count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(bits) : "r"(first), "r"(count));
  return bits;
}
// Adds x to both signed halves of `pair`, and clamps each between 0 and `highest`.
DEVICE u32 add_and_clamp_halves(u32 pair, int x, int highest) {
  asm("add.s16x2 %0, %0, %1; min.s16x2.relu %0, %0, %2;"
      : "+r"(pair)
      : "r"(__byte_perm(x, x, 0x1010)), "r"(__byte_perm(highest, highest, 0x1010)));
  return pair;
}

DEVICE int lane_id() { return threadIdx.x % 32; }
// Tells the compiler that all lanes agree, which lets it keep the value in a uniform register.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Over each aligned run of Lanes lanes.
template <int Lanes>
DEVICE float sum_lanes(float x) {
  UNROLL for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}
template <int Lanes>
DEVICE float max_lanes(float x) {
  UNROLL for (int step = 1; step < Lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// Floats order like signed integers when positive, and against unsigned ones when negative.
DEVICE void atomic_max(float* target, float x) {
  if (__float_as_int(x) >= 0) atomicMax(reinterpret_cast<int*>(target), __float_as_int(x));
  else atomicMin(reinterpret_cast<u32*>(target), __float_as_uint(x));
}
DEVICE void atomic_add(float2* target, float2 x) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(x.x), "f"(x.y) : "memory");
}
DEVICE void atomic_add(float4* target, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

DEVICE void add_if(bool wanted, float* target, float x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(u32(wanted)),
               "l"(target), "f"(x));
}

// Two instructions. The compiler would make three.
DEVICE void set_bits_if_at_least(u32& word, u32 bits, u32 x, u32 least) {
  asm("{ .reg .pred p; setp.ge.u32 p, %2, %3; @p or.b32 %0, %0, %1; }" : "+r"(word) : "r"(bits), "r"(x), "r"(least));
}

// One instruction, which the compiler would otherwise rearrange into six.
template <class T>
DEVICE T* advanced(const T* pointer, u32 steps, u32 bytes) {
  T* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(steps), "r"(bytes), "l"(pointer));
  return result;
}
// Written in C++, this became four stores of 4 bytes behind a branch.
DEVICE void store_if(bool wanted, void* target, uint4 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(wanted)),
               "l"(target), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}
// What another block wrote, or zeros.
DEVICE uint4 load_if(bool wanted, const void* source) {
  uint4 x = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "r"(u32(wanted)), "l"(source)
               : "memory");
  return x;
}

// ptxas makes one instruction of this, and three of the same sum in C++.
DEVICE const u8* advanced(const u8* address, u32 count, u32 stride) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
      "mov.b64 %0, {low, high}; }"
      : "+l"(address)
      : "r"(count), "r"(stride));
  return address;
}

// atomicInc, which also releases and acquires.
DEVICE u32 increment_in_order(u32* count, u32 last) {
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(last) : "l"(count) : "memory");
  return last;
}

DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A counter through which one block's writes become visible to another.
DEVICE void increment_releasing(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE u64 increment_acquiring(u64* counter) {
  u64 before;
  asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter) : "memory");
  return before;
}
DEVICE u32 load_acquiring(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
