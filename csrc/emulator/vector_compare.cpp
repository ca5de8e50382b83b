// Vector comparisons. Python decodes v_cmpx_* as these, with EXEC for a destination.
#include "vector.h"

namespace {

// Whether `classes` has the bit for x: signalling NaN, quiet NaN, then -inf, -normal, -subnormal, -0, +0 ... +inf.
template <u32 EXPONENT_BITS, u32 FRACTION_BITS>
inline bool in_class(u32 x, u32 classes) {
  constexpr u32 ONE = 1u << FRACTION_BITS, INFINITY_BITS = ((1u << EXPONENT_BITS) - 1) * ONE;
  const u32 size = x & (INFINITY_BITS | (ONE - 1));
  const u32 rank = (size > 0) + (size >= ONE) + (size >= INFINITY_BITS);
  const u32 number = x >> (EXPONENT_BITS + FRACTION_BITS) & 1 ? 5 - rank : 6 + rank;
  return classes >> (size > INFINITY_BITS ? size >> (FRACTION_BITS - 1) & 1 : number) & 1;
}

auto comparison_of(const char* type) {
  return [type](const char* name, auto predicate) { vector({"v_cmp_", name, "_", type}, predicate); };
}

}  // namespace

void define_comparisons() {
  integer_comparisons<u16>(comparison_of("u16"), "ne");
  integer_comparisons<i16>(comparison_of("i16"), "ne");
  integer_comparisons<u32>(comparison_of("u32"), "ne");
  integer_comparisons<i32>(comparison_of("i32"), "ne");
  integer_comparisons<u64>(comparison_of("u64"), "ne");
  integer_comparisons<i64>(comparison_of("i64"), "ne");
  float_comparisons<float>(comparison_of("f32"));
  float_comparisons<Half>(comparison_of("f16"));
  vector("v_cmp_class_f32", [](float a, u32 classes) { return in_class<8, 23>(bits_as<u32>(a), classes); });
  vector("v_cmp_class_f16", [](u16 a, u32 classes) { return in_class<5, 10>(a, classes); });
}
