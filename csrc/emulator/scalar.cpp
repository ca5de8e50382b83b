// The scalar ALU. A function's bool or WithFlag result is SCC, as is a Flag among its sources.
#include "arithmetic.h"
#include "table.h"

namespace {

template <class T>
T read(const Wave& wave, const Operand& source) {
  if constexpr (__is_same(T, Flag)) return {wave.s[SCC] != 0};
  else return Codec<T>::decode(wave.scalar(source));
}

template <class T>
void write(Wave& wave, const Operand& dst, T value) { wave.set_scalar(dst, Codec<T>::encode(value)); }
void write(Wave& wave, const Operand&, bool flag) { wave.s[SCC] = flag; }
template <class T>
void write(Wave& wave, const Operand& dst, WithFlag<T> result) {
  write(wave, dst, result.value);
  wave.s[SCC] = result.flag;
}

template <class Function, class Call = decltype(&Function::operator())>
struct Scalar;

template <class Function, class Result, class... Sources>
struct Scalar<Function, Result (Function::*)(Sources...) const> {
  using Text = Signature<'c', Result, Sources...>;

  static void run(Wave& wave, const Instruction& instruction) {
    [&]<u32... I>(Sequence<u32, I...>) {
      write(wave, instruction.dst[0], Function{}(read<Sources>(wave, instruction.src[I])...));
    }(Indices<sizeof...(Sources)>{});
  }
};

template <class Function>
void scalar(Name name, Function) {
  define(name, Scalar<Function>::run, typename Scalar<Function>::Text());
}

template <class T>
WithFlag<T> nonzero(T value) { return {value, value != 0}; }
WithFlag<u32> carried(u64 sum) { return {u32(sum), sum >> 32 != 0}; }
WithFlag<i32> overflowed(i64 sum) { return {i32(sum), i32(sum) != sum}; }

template <class T, class Signed>
void define_bitwise(const char* bits) {
  constexpr u32 WIDTH = 8 * sizeof(T);
  scalar({"s_mov_b", bits}, [](T a) { return a; });
  scalar({"s_cselect_b", bits}, [](T a, T b, Flag scc) { return scc ? a : b; });
  scalar({"s_not_b", bits}, [](T a) { return nonzero<T>(~a); });
  scalar({"s_and_b", bits}, [](T a, T b) { return nonzero<T>(a & b); });
  scalar({"s_or_b", bits}, [](T a, T b) { return nonzero<T>(a | b); });
  scalar({"s_xor_b", bits}, [](T a, T b) { return nonzero<T>(a ^ b); });
  scalar({"s_nand_b", bits}, [](T a, T b) { return nonzero<T>(~(a & b)); });
  scalar({"s_nor_b", bits}, [](T a, T b) { return nonzero<T>(~(a | b)); });
  scalar({"s_xnor_b", bits}, [](T a, T b) { return nonzero<T>(~(a ^ b)); });
  scalar({"s_and_not1_b", bits}, [](T a, T b) { return nonzero<T>(a & ~b); });
  scalar({"s_or_not1_b", bits}, [](T a, T b) { return nonzero<T>(a | ~b); });
  scalar({"s_lshl_b", bits}, [](T a, u32 n) { return nonzero<T>(a << n % WIDTH); });
  scalar({"s_lshr_b", bits}, [](T a, u32 n) { return nonzero<T>(a >> n % WIDTH); });
  scalar({"s_ashr_i", bits}, [](Signed a, u32 n) { return nonzero<Signed>(a >> n % WIDTH); });
  scalar({"s_bfm_b", bits}, [](u32 width, u32 shift) { return T(((T(1) << width % WIDTH) - 1) << shift % WIDTH); });
  scalar({"s_brev_b", bits}, [](T a) { return T(__builtin_bitreverse64(a) >> (64 - WIDTH)); });
  scalar({"s_bcnt1_i32_b", bits}, [](T a) { return nonzero<u32>(__builtin_popcountll(a)); });
  scalar({"s_bcnt0_i32_b", bits}, [](T a) { return nonzero<u32>(WIDTH - __builtin_popcountll(a)); });
  scalar({"s_ctz_i32_b", bits}, [](T a) { return i32(__builtin_ctzg(a, -1)); });
  scalar({"s_clz_i32_u", bits}, [](T a) { return i32(__builtin_clzg(a, -1)); });
  scalar({"s_bitcmp0_b", bits}, [](T a, u32 n) { return (a >> n % WIDTH & 1) == 0; });
  scalar({"s_bitcmp1_b", bits}, [](T a, u32 n) { return (a >> n % WIDTH & 1) == 1; });
  scalar({"s_bitset0_b", bits}, [](u32 n, T old) { return T(old & ~(T(1) << n % WIDTH)); });
  scalar({"s_bitset1_b", bits}, [](u32 n, T old) { return T(old | T(1) << n % WIDTH); });

  // The field's offset is in the low bits of the second source, and its width in bits 22:16.
  static constexpr auto extract = []<class Value>(Value a, u32 field) {
    const u32 width = lesser(field >> 16 & 0x7f, u32(WIDTH)), spare = WIDTH - width;
    return nonzero<Value>(width ? Value(T(a >> field % WIDTH) << spare) >> spare : 0);
  };
  scalar({"s_bfe_u", bits}, [](T a, u32 field) { return extract(a, field); });
  scalar({"s_bfe_i", bits}, [](Signed a, u32 field) { return extract(a, field); });
}

void define_integer() {
  scalar("s_add_u32", [](u32 a, u32 b) { return carried(u64(a) + b); });
  scalar("s_sub_u32", [](u32 a, u32 b) { return carried(u64(a) - b); });
  scalar("s_addc_u32", [](u32 a, u32 b, Flag carry) { return carried(u64(a) + b + carry); });
  scalar("s_subb_u32", [](u32 a, u32 b, Flag borrow) { return carried(u64(a) - b - borrow); });
  scalar("s_add_i32", [](i32 a, i32 b) { return overflowed(i64(a) + b); });
  scalar("s_sub_i32", [](i32 a, i32 b) { return overflowed(i64(a) - b); });
  scalar("s_lshl1_add_u32", [](u32 a, u32 b) { return carried((u64(a) << 1) + b); });
  scalar("s_lshl2_add_u32", [](u32 a, u32 b) { return carried((u64(a) << 2) + b); });
  scalar("s_lshl3_add_u32", [](u32 a, u32 b) { return carried((u64(a) << 3) + b); });
  scalar("s_lshl4_add_u32", [](u32 a, u32 b) { return carried((u64(a) << 4) + b); });
  scalar("s_add_nc_u64", [](u64 a, u64 b) { return a + b; });
  scalar("s_sub_nc_u64", [](u64 a, u64 b) { return a - b; });
  scalar("s_mul_u64", [](u64 a, u64 b) { return a * b; });
  scalar("s_mul_i32", [](u32 a, u32 b) { return a * b; });
  scalar("s_mul_hi_u32", [](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  scalar("s_mul_hi_i32", [](i32 a, i32 b) { return i32(i64(a) * b >> 32); });
  scalar("s_min_i32", [](i32 a, i32 b) { return WithFlag<i32>{lesser(a, b), a < b}; });
  scalar("s_min_u32", [](u32 a, u32 b) { return WithFlag<u32>{lesser(a, b), a < b}; });
  scalar("s_max_i32", [](i32 a, i32 b) { return WithFlag<i32>{greater(a, b), a > b}; });
  scalar("s_max_u32", [](u32 a, u32 b) { return WithFlag<u32>{greater(a, b), a > b}; });
  scalar("s_abs_i32", [](i32 a) { return nonzero(a < 0 ? -u32(a) : u32(a)); });
  scalar("s_absdiff_i32", [](u32 a, u32 b) { return nonzero(i32(a - b) < 0 ? b - a : a - b); });
  scalar("s_cls_i32", [](i32 a) { return leading_sign_bits(a); });
  scalar("s_sext_i32_i8", [](u32 a) { return i32(i8(a)); });
  scalar("s_sext_i32_i16", [](u32 a) { return i32(i16(a)); });
  scalar("s_pack_ll_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  scalar("s_pack_lh_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  scalar("s_pack_hl_b32_b16", [](u32 a, u32 b) { return a >> 16 | b << 16; });
  scalar("s_pack_hh_b32_b16", [](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
}

auto comparison_of(const char* type) {
  return [type](const char* name, auto predicate) { scalar({"s_cmp_", name, "_", type}, predicate); };
}

template <class T>
void define_float(const char* type) {
  scalar({"s_add_", type}, [](T a, T b) -> T { return a + b; });
  scalar({"s_sub_", type}, [](T a, T b) -> T { return a - b; });
  scalar({"s_mul_", type}, [](T a, T b) -> T { return a * b; });
  scalar({"s_fma_", type}, [](T a, T b, T c) -> T { return fused(a, b, c); });
  scalar({"s_min_", type}, [](T a, T b) -> T { return min_number(a, b); });
  scalar({"s_max_", type}, [](T a, T b) -> T { return max_number(a, b); });
  scalar({"s_minimum_", type}, [](T a, T b) -> T { return minimum(a, b); });
  scalar({"s_maximum_", type}, [](T a, T b) -> T { return maximum(a, b); });
  scalar({"s_floor_", type}, [](T a) -> T { return __builtin_floorf(a); });
  scalar({"s_ceil_", type}, [](T a) -> T { return __builtin_ceilf(a); });
  scalar({"s_trunc_", type}, [](T a) -> T { return __builtin_truncf(a); });
  scalar({"s_rndne_", type}, [](T a) -> T { return __builtin_rintf(a); });
  float_comparisons<T>(comparison_of(type));
}

void define_conversions() {
  scalar("s_cvt_f32_i32", [](i32 a) { return float(a); });
  scalar("s_cvt_f32_u32", [](u32 a) { return float(a); });
  scalar("s_cvt_i32_f32", [](float a) { return to_i32(a); });
  scalar("s_cvt_u32_f32", [](float a) { return to_u32(a); });
  scalar("s_cvt_f16_f32", [](float a) { return Half(a); });
  scalar("s_cvt_f32_f16", [](Half a) { return a.value; });
  scalar("s_cvt_hi_f32_f16", [](u32 a) { return half_to_float(a >> 16); });
  scalar("s_cvt_pk_rtz_f16_f32", [](float a, float b) { return Pair<Half>{half_toward_zero(a), half_toward_zero(b)}; });
}

// Saves EXEC, then sets it to a function of the source and itself.
template <class Function>
void save_exec(const char* name, Function) {
  Handler run = [](Wave& wave, const Instruction& instruction) {
    const u32 old = wave.exec(), next = Function{}(u32(wave.scalar(instruction.src[0])), old);
    wave.set_scalar(instruction.dst[0], old);
    wave.s[EXEC] = next;
    wave.s[SCC] = next != 0;
  };
  define({"s_", name, "_saveexec_b32"}, run, "b:b");
}

// The vector unit's transcendentals on one scalar (v_s_*), with the vector instruction's lane function.
void run_pseudo_scalar(Wave& wave, const Instruction& instruction) {
  const Operand& source = instruction.src[0];
  u32 row[LANES], result[LANES];
  FOR_LANES(lane) row[lane] = (u32(wave.scalar(source)) & ~source.clear) ^ source.flip;
  const u32* sources[] = {row};
  instruction.lanes(result, sources);
  wave.set_scalar(instruction.dst[0], result[0]);
}

}  // namespace

void define_scalar_operations() {
  define_bitwise<u32, i32>("32");
  define_bitwise<u64, i64>("64");
  define_integer();
  integer_comparisons<u32>(comparison_of("u32"), "lg");
  integer_comparisons<i32>(comparison_of("i32"), "lg");
  scalar("s_cmp_eq_u64", [](u64 a, u64 b) { return a == b; });
  scalar("s_cmp_lg_u64", [](u64 a, u64 b) { return a != b; });
  define_float<float>("f32");
  define_float<Half>("f16");
  define_conversions();
  save_exec("and", [](u32 a, u32 exec) { return a & exec; });
  save_exec("or", [](u32 a, u32 exec) { return a | exec; });
  save_exec("xor", [](u32 a, u32 exec) { return a ^ exec; });
  save_exec("and_not0", [](u32 a, u32 exec) { return ~a & exec; });
  save_exec("and_not1", [](u32 a, u32 exec) { return a & ~exec; });
  save_exec("or_not0", [](u32 a, u32 exec) { return ~a | exec; });
  save_exec("or_not1", [](u32 a, u32 exec) { return a | ~exec; });
  define("pseudo_scalar", run_pseudo_scalar);
}
