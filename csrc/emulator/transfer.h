// What LDS and global accesses share: moving a lane's bytes to and from registers, and the arithmetic of atomics.
#pragma once
#include "arithmetic.h"

template <class T>
inline T read_unaligned(const u8* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Loads 16 bytes for every lane, transposing four lanes at a time in the CPU's registers.
template <class Where>
inline void load_whole_wave_128(u32 (*rows)[LANES], Where place) {
  using Four = u32 __attribute__((vector_size(16)));
  for (u32 lane = 0; lane < LANES; lane += 4) {
    Four from[4];
    for (u32 i = 0; i < 4; ++i) from[i] = read_unaligned<Four>(place(lane + i));
#pragma unroll
    for (u32 word = 0; word < 4; ++word)
      *(Four*)&rows[word][lane] = Four{from[0][word], from[1][word], from[2][word], from[3][word]};
  }
}

// Loads `instruction.bytes` from `place(lane)` for the active lanes, into the destination's rows from `first_row`.
template <class Where>
inline void load_lanes(Wave& wave, const Instruction& instruction, u32 first_row, Where place) {
  const Operand& dst = instruction.dst[0];
  const u32 exec = wave.exec();
  if (instruction.bytes < 4) {
    u32 values[LANES] = {};
    const bool sign = instruction.sign_extend;
    if (instruction.bytes == 1) FOR_ACTIVE(lane, exec) values[lane] = sign ? i8(*place(lane)) : *place(lane);
    else FOR_ACTIVE(lane, exec) values[lane] = sign ? read_unaligned<i16>(place(lane)) : read_unaligned<u16>(place(lane));
    return write_vgpr(wave, dst, 0, values, exec);
  }
  u32(*rows)[LANES] = wave.v + dst.index + first_row;
  if (instruction.bytes == 16 && exec == ALL_LANES) return load_whole_wave_128(rows, place);
  auto copy = [&]<u32 WORDS> {
    FOR_ACTIVE(lane, exec) {
      const u8* from = place(lane);
#pragma unroll
      for (u32 word = 0; word < WORDS; ++word) rows[word][lane] = read_unaligned<u32>(from + 4 * word);
    }
  };
  switch (instruction.bytes) {
    case 4: return copy.template operator()<1>();
    case 8: return copy.template operator()<2>();
    case 12: return copy.template operator()<3>();
    default: return copy.template operator()<4>();
  }
}

// Writes one lane's `bytes` of the operand `data`.
inline void store_lane(const Wave& wave, const Operand& data, u32 lane, u32 bytes, u8* to) {
  const u32 first = wave.v[data.index][lane] >> data.shift;
  if (bytes == 1) *to = u8(first);
  else if (bytes == 2) __builtin_memcpy(to, &first, 2);
  else for (u32 word = 0; word < bytes / 4; ++word) __builtin_memcpy(to + 4 * word, &wave.v[data.index + word][lane], 4);
}

template <class T>
inline T lane_value(const Wave& wave, u32 vgpr, u32 lane) {
  if constexpr (sizeof(T) == 4) return wave.v[vgpr][lane];
  else return wave.v[vgpr][lane] | u64(wave.v[vgpr + 1][lane]) << 32;
}

template <class T>
inline void set_lane_value(Wave& wave, const Operand& dst, u32 lane, T value) {
  for (u32 row = 0; row < dst.count; ++row) wave.v[dst.index + row][lane] = u32(u64(value) >> 32 * row);
}

// What an atomic leaves in memory.
template <class T>
inline T updated(Atomic atomic, T old, T data, T expected) {
  constexpr T FLIP = T(1) << (8 * sizeof(T) - 1);  // Makes signed order unsigned.
  switch (atomic) {
    case Atomic::add: return old + data;
    case Atomic::sub: return old - data;
    case Atomic::smin: return lesser<T>(old ^ FLIP, data ^ FLIP) ^ FLIP;
    case Atomic::smax: return greater<T>(old ^ FLIP, data ^ FLIP) ^ FLIP;
    case Atomic::umin: return lesser(old, data);
    case Atomic::umax: return greater(old, data);
    case Atomic::bit_and: return old & data;
    case Atomic::bit_or: return old | data;
    case Atomic::bit_xor: return old ^ data;
    case Atomic::swap: return data;
    case Atomic::compare_swap: return old == expected ? data : old;
    case Atomic::add_f32: return bits_as<u32>(bits_as<float>(u32(old)) + bits_as<float>(u32(data)));
  }
  __builtin_unreachable();
}
