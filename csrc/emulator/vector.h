// Turns a function of one lane's values into a vector instruction. The function's types give its signature.
#pragma once
#include "arithmetic.h"
#include "table.h"

constexpr u32 FLAG_ROW = 2;  // The row of a result that holds each lane's carry or comparison.

// Fetches sources with their modifiers, calls `instruction.lanes`, and writes what it returns.
void run_vector(Wave& wave, const Instruction& instruction);
void run_dual(Wave& wave, const Instruction& instruction);

template <class T>
inline T read_lane(const u32* rows, u32 lane) {
  if constexpr (__is_same(T, Flag)) return {bool(rows[lane] >> lane & 1)};
  else if constexpr (IS_WIDE<T>) return Codec<T>::decode(rows[lane] | u64(rows[LANES + lane]) << 32);
  else return Codec<T>::decode(rows[lane]);
}

template <class T>
inline void write_lane(u32* rows, u32 lane, T value) {
  rows[lane] = u32(Codec<T>::encode(value));
  if constexpr (IS_WIDE<T>) rows[LANES + lane] = u32(Codec<T>::encode(value) >> 32);
}
inline void write_lane(u32* rows, u32 lane, bool flag) { rows[FLAG_ROW * LANES + lane] = flag; }
template <class T>
inline void write_lane(u32* rows, u32 lane, WithFlag<T> result) {
  write_lane(rows, lane, result.value);
  write_lane(rows, lane, result.flag);
}

template <class Function, class Call = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Sources>
struct Lanewise<Function, Result (Function::*)(Sources...) const> {
  using Text = Signature<'m', Result, Sources...>;

  template <u32... I>
  __attribute__((always_inline)) static void apply(u32* __restrict result, const u32* const* sources,
                                                   Sequence<u32, I...>) {
    const u32* rows[] = {sources[I]...};
    FOR_LANES(lane) write_lane(result, lane, Function{}(read_lane<Sources>(rows[I], lane)...));
  }

  static void lanes(u32* __restrict result, const u32* const* sources) {
    apply(result, sources, Indices<sizeof...(Sources)>{});
  }

  // For a whole wave and unmodified 32-bit operands: no call, and no copy of a VGPR.
  static void run_plain(Wave& wave, const Instruction& instruction) {
    if (wave.exec() != ALL_LANES) return run_vector(wave, instruction);
    alignas(64) u32 uniform[sizeof...(Sources)][LANES], result[LANES];
    const u32* sources[sizeof...(Sources)];
#pragma unroll
    for (u32 i = 0; i < sizeof...(Sources); ++i) {
      const Operand& source = instruction.src[i];
      sources[i] = wave.v[source.index];
      if (source.place == Place::vgpr) continue;
      u32 value = u32(wave.scalar(source));
      FOR_LANES(lane) uniform[i][lane] = value;
      sources[i] = uniform[i];
    }
    apply(result, sources, Indices<sizeof...(Sources)>{});
    __builtin_memcpy(wave.v[instruction.dst[0].index], result, sizeof result);
  }

  // The same function on both halves of a register.
  static auto paired() {
    return [](Pair<Sources>... pairs) { return Pair<Result>{Function{}(pairs.low...), Function{}(pairs.high...)}; };
  }
};

template <class Function>
void vector(Name name, Function) {
  define(name, run_vector, typename Lanewise<Function>::Text(), Lanewise<Function>::lanes);
}

// For the 32-bit instructions of main loops: also defines NAME/plain, which Python picks when there is no modifier.
template <class Function>
void frequent(const char* name, Function function) {
  vector(name, function);
  define({name, "/plain"}, Lanewise<Function>::run_plain, "", Lanewise<Function>::lanes);
}

template <class Function>
auto paired(Function) {
  return Lanewise<Function>::paired();
}
