// Arithmetic that the scalar and vector units share, written without branches so that it vectorises.
#pragma once
#include "values.h"

constexpr u32 SIGN = 0x80000000;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
constexpr float INFINITE = __builtin_inff();

inline bool is_nan(float x) { return x != x; }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline i32 exponent_bits(float x) { return bits_as<u32>(x) >> 23 & 0xff; }
inline float flushed(float x) { return magnitude(x) < SMALLEST_NORMAL ? __builtin_copysignf(0, x) : x; }

// A NaN loses to a number, and -0 is less than +0.
inline float min_number(float a, float b) {
  float tie = bits_as<float>(bits_as<u32>(a) | bits_as<u32>(b));
  return a == b ? tie : (a < b || is_nan(b)) ? a : b;
}
inline float max_number(float a, float b) { return -min_number(-a, -b); }

// A NaN wins.
inline float minimum(float a, float b) { return is_nan(a) || is_nan(b) ? a + b : min_number(a, b); }
inline float maximum(float a, float b) { return -minimum(-a, -b); }

inline float clamp_to_unit(float x) { return x > 0 ? lesser(x, 1.0f) : 0; }  // NaN gives 0.

// `sum` is an exact result less `error`. Making an inexact one odd lets a second rounding, to fp16, be right.
inline float rounded_to_odd(float sum, float error) {
  u32 bits = bits_as<u32>(sum);
  u32 toward_zero = bits - ((bits ^ bits_as<u32>(error)) >> 31);
  return magnitude(error) > 0 ? bits_as<float>(toward_zero | 1) : sum;
}

inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Half fused(Half a, Half b, Half c) {
  float product = a * b, sum = product + c, c_part = sum - product;  // The product is exact.
  return rounded_to_odd(sum, (product - (sum - c_part)) + (c - c_part));
}

inline Half half_toward_zero(float x) {
  u32 nearest = float_to_half(x);
  return half_to_float(nearest - (magnitude(half_to_float(nearest)) > magnitude(x)));
}

// Conversions to integers truncate and saturate; NaN gives 0.
inline i32 to_i32(float x) {
  i32 inside = i32(magnitude(x) < 0x1p31f ? x : 0);
  return x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : inside;
}
inline u32 to_u32(float x) {
  u32 inside = u32(x > 0 && x < 0x1p32f ? x : 0);
  return x >= 0x1p32f ? UINT32_MAX : inside;
}

template <class T>
inline T saturated(i64 x) {
  constexpr i64 LOWEST = T(-1) < 0 ? -(i64(1) << (8 * sizeof(T) - 1)) : 0;
  return T(lesser(greater(x, LOWEST), LOWEST + (i64(1) << 8 * sizeof(T)) - 1));
}

// Bit searches give -1 when there is nothing to find.
inline u32 leading_zeros(u32 x) { return x ? __builtin_clz(x) : ~0u; }
inline u32 trailing_zeros(u32 x) { return x ? __builtin_ctz(x) : ~0u; }
inline u32 leading_sign_bits(i32 x) { return leading_zeros(x ^ x >> 31); }

inline u32 unsigned_field(u32 x, u32 shift, u32 width) { return x >> shift & ((1u << width) - 1); }
inline i32 signed_field(i32 x, u32 shift, u32 width) {
  u32 spare = (32 - width) & 31;
  return width ? i32(u32(x >> shift) << spare) >> spare : 0;
}

// Calls `each(name, predicate)` for every comparison of an integer type, and of a floating-point one.
template <class T, class Each>
void integer_comparisons(Each each, const char* unequal) {
  each("lt", [](T a, T b) { return a < b; });
  each("le", [](T a, T b) { return a <= b; });
  each("gt", [](T a, T b) { return a > b; });
  each("ge", [](T a, T b) { return a >= b; });
  each("eq", [](T a, T b) { return a == b; });
  each(unequal, [](T a, T b) { return a != b; });
}

template <class T, class Each>
void float_comparisons(Each each) {
  integer_comparisons<T>(each, "neq");
  each("lg", [](T a, T b) { return a < b || a > b; });
  each("nlg", [](T a, T b) { return !(a < b || a > b); });
  each("nlt", [](T a, T b) { return !(a < b); });
  each("nle", [](T a, T b) { return !(a <= b); });
  each("ngt", [](T a, T b) { return !(a > b); });
  each("nge", [](T a, T b) { return !(a >= b); });
  each("o", [](T a, T b) { return !(is_nan(a) || is_nan(b)); });
  each("u", [](T a, T b) { return is_nan(a) || is_nan(b); });
}
