// Vector instructions on fp32 and fp16, rounding to nearest even with subnormals kept.
#include "vector.h"

namespace {

inline bool is_subnormal(double x) { return x != 0 && __builtin_fabs(x) < SMALLEST_NORMAL; }
inline bool is_finite(float x) { return magnitude(x) < INFINITE; }

inline float scaled(float x, i32 exponent) {
  return float(x * bits_as<double>(u64(1023 + lesser(greater(exponent, -400), 400)) << 52));
}

inline i32 frexp_exponent(float x) {
  return x != 0 && is_finite(x) ? i32(bits_as<u64>(double(x)) >> 52 & 0x7ff) - 1022 : 0;
}

inline float median(float a, float b, float c) {
  const float ordered = max_number(min_number(a, b), min_number(max_number(a, b), c));
  return is_nan(a) || is_nan(b) || is_nan(c) ? min_number(min_number(a, b), c) : ordered;
}

// The first step of a division: moves its terms away from the subnormals. The flag says that the quotient moved too.
WithFlag<float> division_scale(float term, float denominator, float numerator) {
  if (numerator == 0 || denominator == 0) return {__builtin_nanf(""), false};
  const bool tiny_reciprocal = is_subnormal(1.0 / denominator);
  const bool tiny_quotient = is_subnormal(double(numerator) / denominator);
  if (exponent_bits(numerator) - exponent_bits(denominator) >= 96) return {scaled(term, term == denominator ? 64 : 0), true};
  if (is_subnormal(denominator)) return {scaled(term, 64), false};
  // The ISA documents print +64 for this case, which would overflow a denominator above 2^126.
  if (tiny_reciprocal && tiny_quotient) return {scaled(term, term == denominator ? -64 : 0), true};
  if (tiny_reciprocal) return {scaled(term, -64), false};
  if (tiny_quotient) return {scaled(term, term == numerator ? 64 : 0), true};
  return {scaled(term, exponent_bits(numerator) <= 23 ? 64 : 0), false};
}

// Undoes division_scale's 2^64: a quotient that it shrank is still large, and one that it grew is still small.
float division_fma(float a, float b, float quotient, bool moved) {
  if (!moved) return fused(a, b, quotient);
  return float((double(a) * b + quotient) * (exponent_bits(quotient) > 127 ? 0x1p64 : 0x1p-64));
}

float division_fixup(float quotient, float denominator, float numerator) {
  const float exact = numerator / denominator;
  if (numerator == 0 || denominator == 0 || !is_finite(numerator) || !is_finite(denominator)) return exact;
  if (exponent_bits(numerator) - exponent_bits(denominator) < -150) return __builtin_copysignf(0, exact);
  return __builtin_copysignf(is_finite(quotient) ? quotient : INFINITE, exact);
}

template <class T>
void define_common(const char* type) {
  vector({"v_sub_", type}, [](T a, T b) -> T { return a - b; });
  vector({"v_subrev_", type}, [](T a, T b) -> T { return b - a; });
  vector({"v_min_", type}, [](T a, T b) -> T { return min_number(a, b); });
  vector({"v_max_", type}, [](T a, T b) -> T { return max_number(a, b); });
  vector({"v_min3_", type}, [](T a, T b, T c) -> T { return min_number(min_number(a, b), c); });
  vector({"v_max3_", type}, [](T a, T b, T c) -> T { return max_number(max_number(a, b), c); });
  vector({"v_minmax_", type}, [](T a, T b, T c) -> T { return max_number(min_number(a, b), c); });
  vector({"v_maxmin_", type}, [](T a, T b, T c) -> T { return min_number(max_number(a, b), c); });
  vector({"v_med3_", type}, [](T a, T b, T c) -> T { return median(a, b, c); });
  vector({"v_minimum_", type}, [](T a, T b) -> T { return minimum(a, b); });
  vector({"v_maximum_", type}, [](T a, T b) -> T { return maximum(a, b); });
  vector({"v_minimum3_", type}, [](T a, T b, T c) -> T { return minimum(minimum(a, b), c); });
  vector({"v_maximum3_", type}, [](T a, T b, T c) -> T { return maximum(maximum(a, b), c); });
  vector({"v_minimummaximum_", type}, [](T a, T b, T c) -> T { return maximum(minimum(a, b), c); });
  vector({"v_maximumminimum_", type}, [](T a, T b, T c) -> T { return minimum(maximum(a, b), c); });
  vector({"v_floor_", type}, [](T a) -> T { return __builtin_floorf(a); });
  vector({"v_ceil_", type}, [](T a) -> T { return __builtin_ceilf(a); });
  vector({"v_trunc_", type}, [](T a) -> T { return __builtin_truncf(a); });
  vector({"v_rndne_", type}, [](T a) -> T { return __builtin_rintf(a); });
  vector({"v_frexp_mant_", type}, [](T a) -> T { return scaled(a, -frexp_exponent(a)); });
  vector({"v_div_fixup_", type}, [](T q, T d, T n) -> T { return division_fixup(q, d, n); });
  // The hardware is good to 1 ulp and these to half of one. In fp32 they flush subnormals whatever the mode.
  vector({"v_rcp_", type}, [](T a) -> T { return flushed(1 / flushed(a)); });
  vector({"v_sqrt_", type}, [](T a) -> T { return __builtin_sqrtf(flushed(a)); });
  vector({"v_rsq_", type}, [](T a) -> T { return float(1 / __builtin_sqrt(flushed(a))); });
  vector({"v_exp_", type}, [](T a) -> T { return flushed(__builtin_exp2f(a)); });
  vector({"v_log_", type}, [](T a) -> T { return __builtin_log2f(flushed(a)); });
}

void define_fp32() {
  frequent("v_add_f32", [](float a, float b) { return a + b; });
  frequent("v_mul_f32", [](float a, float b) { return a * b; });
  frequent("v_fma_f32", [](float a, float b, float c) { return fused(a, b, c); });
  vector("v_fract_f32", [](float a) { return lesser(a - __builtin_floorf(a), 0x1.fffffep-1f); });
  vector("v_ldexp_f32", [](float a, i32 exponent) { return scaled(a, exponent); });
  vector("v_frexp_exp_i32_f32", [](float a) { return frexp_exponent(a); });
  vector("v_div_scale_f32", [](float term, float d, float n) { return division_scale(term, d, n); });
  vector("v_div_fmas_f32", [](float a, float b, float c, Flag moved) { return division_fma(a, b, c, moved); });
  vector("v_fma_mix_f32", [](Mixed a, Mixed b, Mixed c) { return __builtin_fmaf(a, b, c); });
}

void define_fp16() {
  auto add = [](Half a, Half b) -> Half { return a + b; };
  auto multiply = [](Half a, Half b) -> Half { return a * b; };
  auto fma = [](Half a, Half b, Half c) { return fused(a, b, c); };
  vector("v_add_f16", add);
  vector("v_mul_f16", multiply);
  vector("v_fma_f16", fma);
  frequent("v_pk_add_f16", paired(add));
  frequent("v_pk_mul_f16", paired(multiply));
  frequent("v_pk_fma_f16", paired(fma));
  vector("v_pk_min_f16", paired([](Half a, Half b) -> Half { return min_number(a, b); }));
  vector("v_pk_max_f16", paired([](Half a, Half b) -> Half { return max_number(a, b); }));
  vector("v_pk_minimum_f16", paired([](Half a, Half b) -> Half { return minimum(a, b); }));
  vector("v_pk_maximum_f16", paired([](Half a, Half b) -> Half { return maximum(a, b); }));
  vector("v_ldexp_f16", [](Half a, i16 exponent) -> Half { return scaled(a, exponent); });
  vector("v_frexp_exp_i16_f16", [](Half a) { return i16(frexp_exponent(a)); });
  vector("v_pack_b32_f16", [](Half low, Half high) { return Pair<Half>{low, high}; });
  // An fp32 result, rounded again: LLVM selects these for a conversion of an fp32 fma.
  auto mixed = [](Mixed a, Mixed b, Mixed c) -> Half { return __builtin_fmaf(a, b, c); };
  vector("v_fma_mixlo_f16", mixed);
  vector("v_fma_mixhi_f16", mixed);
}

void define_conversions() {
  vector("v_cvt_f32_i32", [](i32 a) { return float(a); });
  vector("v_cvt_f32_u32", [](u32 a) { return float(a); });
  vector("v_cvt_i32_f32", [](float a) { return to_i32(a); });
  vector("v_cvt_u32_f32", [](float a) { return to_u32(a); });
  vector("v_cvt_floor_i32_f32", [](float a) { return to_i32(__builtin_floorf(a)); });
  vector("v_cvt_f32_f16", [](Half a) { return a.value; });
  vector("v_cvt_f16_f32", [](float a) { return Half(a); });
  vector("v_cvt_f16_i16", [](i16 a) { return Half(a); });
  vector("v_cvt_f16_u16", [](u16 a) { return Half(a); });
  vector("v_cvt_i16_f16", [](Half a) { return saturated<i16>(to_i32(a)); });
  vector("v_cvt_u16_f16", [](Half a) { return saturated<u16>(to_i32(a)); });
  vector("v_cvt_f32_ubyte0", [](u32 a) { return float(a & 0xff); });
  vector("v_cvt_f32_ubyte1", [](u32 a) { return float(a >> 8 & 0xff); });
  vector("v_cvt_f32_ubyte2", [](u32 a) { return float(a >> 16 & 0xff); });
  vector("v_cvt_f32_ubyte3", [](u32 a) { return float(a >> 24); });
  vector("v_cvt_off_f32_i4", [](i32 a) { return signed_field(a, 0, 4) / 16.0f; });
  vector("v_cvt_pk_rtz_f16_f32", [](float a, float b) { return Pair<Half>{half_toward_zero(a), half_toward_zero(b)}; });
  vector("v_cvt_pk_u8_f32", [](float a, u32 byte, u32 rest) {
    const u32 shift = 8 * (byte & 3);
    return (rest & ~(0xffu << shift)) | lesser(to_u32(__builtin_rintf(a)), 255u) << shift;
  });
}

}  // namespace

void define_float_operations() {
  define_common<float>("f32");
  define_common<Half>("f16");
  define_fp32();
  define_fp16();
  define_conversions();
}
