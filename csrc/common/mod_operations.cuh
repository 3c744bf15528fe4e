// What the code that is printed for a score or mask function calls; see unattn/mods/operations.py.
#pragma once
#include "common/params.cuh"

// Integers wrap around, as in torch. A product of floats is never fused, since it may decide an index.
#define FLOAT_OPERATIONS(T) \
  DEVICE T add(T a, T b) { return a + b; } \
  DEVICE T subtract(T a, T b) { return a - b; } \
  DEVICE T c_remainder(T a, T b) { return fmod(a, b); } \
  DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; } \
  DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
FLOAT_OPERATIONS(float)
FLOAT_OPERATIONS(double)
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }

// A result in 32 bits is known to fit.
DEVICE int add(int a, int b) { return a + b; }
DEVICE int subtract(int a, int b) { return a - b; }
DEVICE int multiply(int a, int b) { return a * b; }
DEVICE i64 add(i64 a, i64 b) { return u64(a) + u64(b); }
DEVICE i64 subtract(i64 a, i64 b) { return u64(a) - u64(b); }
DEVICE i64 multiply(i64 a, i64 b) { return u64(a) * u64(b); }

#define INTEGER_OPERATIONS(T) \
  DEVICE T minimum(T a, T b) { return min(a, b); } \
  DEVICE T maximum(T a, T b) { return max(a, b); } \
  DEVICE T shift_left(T a, T b) { return T(u64(a) << b); } \
  DEVICE T c_remainder(T a, T b) { return a % b; } \
  DEVICE T floor_divide(T a, T b) { return a / b - (a % b != 0 && (a ^ b) < 0); } \
  DEVICE T modulo(T a, T b) { return a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0); }
INTEGER_OPERATIONS(int)
INTEGER_OPERATIONS(i64)

template <class T>
DEVICE float rounded_to(T type, float x) {
  return widen(narrow(type, x));
}

#if CAPTURES
// The indices are within range.
template <class T, class... Indices>
DEVICE T* element(const Capture& tensor, Indices... indices) {
  constexpr int AXES = sizeof...(Indices);
  const u32 at[] = {u32(indices)..., 0};
  u8* address = tensor.data;
  UNROLL for (int axis = 0; axis < AXES; ++axis)
    address += axis + 1 < AXES ? at[axis] * tensor.strides[axis] : i64(u64(at[axis]) * tensor.last_stride);
  return reinterpret_cast<T*>(address);
}
#endif

template <class T>
DEVICE T read(const T* element) {
  return __ldg(element);
}
DEVICE bool read(const bool* element) { return __ldg(reinterpret_cast<const u8*>(element)); }
DEVICE float read(const Float16* element) { return widen(Float16{__ldg(&element->bits)}); }
DEVICE float read(const BFloat16* element) { return widen(BFloat16{__ldg(&element->bits)}); }

// One score's place.
struct Pair {
  int b, h, q, kv;

  // From the positions on a tile's own side and on the side that it loops over.
  static DEVICE Pair of(int sequence, int head, int own, int other) {
    return {sequence, head, IS_BACKWARD ? other : own, IS_BACKWARD ? own : other};
  }
};

// Of a term of the mask; see unattn/mods/intervals.py.
struct Interval {
  double low, high;
};
