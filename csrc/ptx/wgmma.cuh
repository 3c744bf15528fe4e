// The tensor cores (WGMMA). A warpgroup of 128 threads multiplies 64 x DEPTH by DEPTH x N, asynchronously.
#pragma once
#include "ptx/scalar.cuh"

constexpr int DEPTH = 32 / sizeof(Operand);

// A thread's share of a 64 x N float matrix. Each warp has 16 rows; this thread has two, which are 8 apart.
template <int N>
struct Fragment {
  static constexpr int SIZE = N / 2;
  float at[SIZE];

  static DEVICE constexpr int half(int i) { return i / 2 % 2; }            // which of the two rows
  static DEVICE constexpr int column(int i) { return i / 4 * 8 + i % 2; }  // plus first_column()
  DEVICE float& operator[](int i) { return at[i]; }
  DEVICE const float& operator[](int i) const { return at[i]; }
  DEVICE void clear() {
    UNROLL for (int i = 0; i < SIZE; ++i) at[i] = 0;
  }
  DEVICE u32 digest() const {
    u32 all = 0;
    UNROLL for (int i = 0; i < SIZE; ++i) all |= __float_as_uint(at[i]);
    return all;
  }
  // Keeps the compiler from moving uses of these registers across an asynchronous MMA.
  DEVICE void pin() {
    UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(at[i])::"memory");
  }
};

DEVICE int row_in_warp(int half) { return lane_id() / 4 + 8 * half; }
DEVICE int first_column() { return lane_id() % 4 * 2; }

// The same matrix rounded to Operands, which is how an MMA takes its left operand from registers.
template <int N>
struct Packed {
  static constexpr int SIZE = N / DEPTH * 4;
  u32 at[SIZE];

  DEVICE void set(const Fragment<N>& x) {
    UNROLL for (int i = 0; i < SIZE; ++i) at[i] = pack(x[2 * i], x[2 * i + 1]);
  }
  DEVICE void get(Fragment<N>& x) const {
    UNROLL for (int i = 0; i < SIZE; ++i) x[2 * i] = low_of(at[i]), x[2 * i + 1] = high_of(at[i]);
  }
  DEVICE u32 digest() const {
    u32 all = 0;
    UNROLL for (int i = 0; i < SIZE; ++i) all |= at[i];
    return all;
  }
  DEVICE void pin() {
    UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(at[i])::"memory");
  }
};

DEVICE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most Pending committed groups are unfinished; `done` are the operands of those that have.
template <int Pending, class... Operands>
DEVICE void wait_mmas(Operands&... done) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (done.pin(), ...);
}

// An operand in shared memory is the low word of its descriptor. The high word is always this:
// a 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next.
#define DESCRIPTOR(name, low) ".reg .b64 " name "; mov.b64 " name ", {" low ", 0x40000040};"

// The accumulator's operands for each N.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define VALUES_16 EIGHT(0)
#define VALUES_32 VALUES_16, EIGHT(8)
#define VALUES_48 VALUES_32, EIGHT(16)
#define VALUES_64 VALUES_48, EIGHT(24)
#define VALUES_80 VALUES_64, EIGHT(32)
#define VALUES_96 VALUES_80, EIGHT(40)
#define VALUES_112 VALUES_96, EIGHT(48)
#define VALUES_128 VALUES_112, EIGHT(56)
#define VALUES_144 VALUES_128, EIGHT(64)
#define VALUES_160 VALUES_144, EIGHT(72)
#define VALUES_176 VALUES_160, EIGHT(80)
#define VALUES_192 VALUES_176, EIGHT(88)
#define VALUES_208 VALUES_192, EIGHT(96)
#define VALUES_224 VALUES_208, EIGHT(104)
#define VALUES_240 VALUES_224, EIGHT(112)
#define VALUES_256 VALUES_240, EIGHT(120)

#if IS_FLOAT8
#define TYPES "k32.f32.e4m3.e4m3"
#define TRANSPOSES(operands)  // it has none
#else
#define TYPES "k16.f32." ELEMENT_PTX "." ELEMENT_PTX
#define TRANSPOSES(operands) ", " operands
#endif
#define WGMMA(N, accumulate) \
  ".reg .pred add; setp.ne.u32 add, " accumulate ", 0;" \
  "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" NAMES_##N "}, "

// d = a b, plus d if `accumulate`. An operand is "transposed" if the axis summed over runs down its rows in memory.
// i0 to i6 name the operands that follow the accumulator's.
#define DEFINE_WGMMA(N, i0, i1, i2, i3, i4, i5, i6) \
  template <bool TransposedA, bool TransposedB> \
  DEVICE void wgmma(Fragment<N>& d, u32 a, u32 b, bool accumulate) { \
    asm volatile("{" DESCRIPTOR("a", i0) DESCRIPTOR("b", i1) WGMMA(N, i2) "a, b, add, 1, 1" \
                 TRANSPOSES(i3 ", " i4) "; }" \
                 : VALUES_##N \
                 : "r"(a), "r"(b), "r"(u32(accumulate)), "n"(int(TransposedA)), "n"(int(TransposedB))); \
  } \
  template <bool TransposedB> \
  DEVICE void wgmma(Fragment<N>& d, const u32* a, u32 b, bool accumulate) { \
    asm volatile("{" DESCRIPTOR("b", i4) WGMMA(N, i5) "{" i0 "," i1 "," i2 "," i3 "}, b, add, 1, 1" \
                 TRANSPOSES(i6) "; }" \
                 : VALUES_##N \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(u32(accumulate)), "n"(int(TransposedB))); \
  }

DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
DEFINE_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

// d += a b^T in bfloat16, whatever Operand is. b has rows of 8 numbers with no swizzle, which serve as both halves of
// the depth.
#define DEFINE_NARROW_WGMMA(N, i0, i1, i2, i3, i4) \
  DEVICE void narrow_wgmma(Fragment<N>& d, const u32* a, const void* b) { \
    asm volatile("{ .reg .b64 b; mov.b64 b, {" i4 ", 8}; wgmma.mma_async.sync.aligned.m64n" #N \
                 "k16.f32.bf16.bf16 {" NAMES_##N "}, {" i0 "," i1 "," i2 "," i3 "}, b, 1, 1, 1, 0; }" \
                 : VALUES_##N \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(shared_address(b) / 16)); \
  }
DEFINE_NARROW_WGMMA(64, "%32", "%33", "%34", "%35", "%36")
DEFINE_NARROW_WGMMA(128, "%64", "%65", "%66", "%67", "%68")
