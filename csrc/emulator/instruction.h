// A decoded instruction. emulator/instruction.py packs these structures, field for field.
#pragma once
#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = ~0u;

// The scalar file, numbered as in the ISA; SCC and a sink for writes to `null` follow it.
enum : u32 { VCC = 106, TTMP = 108, EXEC = 126, SCC = 128, SCALAR_REGISTERS = 132 };

enum class Place : u8 { none, vgpr, sgpr, constant };

// Which bits of a register an operand names.
enum class Select : u8 {
  whole,
  field,         // Source: `width` bits from `shift`, and anything above. Destination: those bits, the rest kept.
  signed_field,  // Source: the same, sign-extended. Destination: sign-extended above, zero below.
  padded_field,  // Source: the same, zero-extended. Destination: the rest is zero.
  halves,        // Source of packed math: the low half comes from bit `shift`, the high half from bit `width`.
  widened_half,  // Source of mixed precision: the fp16 at `shift`, as an fp32.
};

struct Operand {
  Place place;
  Select select;
  u8 shift, width;
  u16 index;
  u8 count;     // Consecutive registers.
  u8 modified;  // Whether `select`, `clear` or `flip` does anything.
  u32 clear;    // Sign bits that `abs` clears,
  u32 flip;     // and that `neg` then flips.
  u64 value;    // A constant's bits.
};

// Accesses that return in order among themselves, but for scalar loads, which return in any order.
enum class Queue : u8 { none, vector_memory, lds, scalar_memory };
constexpr u32 QUEUES = 4;

enum class Clamp : u8 { none, f32, f16, packed_f16 };
enum class Dpp : u8 { none, keep_if_absent, zero_if_absent };  // What a lane does if its source lane is absent.
enum class Space : u8 { global, buffer, scratch };
enum class Atomic : u8 { add, sub, smin, umin, smax, umax, bit_and, bit_or, bit_xor, swap, compare_swap, add_f32 };

// One bit for each VGPR, then one for each SGPR.
struct RegisterSet {
  static constexpr u32 WORDS = 8, FIRST_SGPR = 256;
  u64 words[WORDS];
};

struct Wave;
struct Instruction;
using Handler = void (*)(Wave&, const Instruction&);

// Computes a whole wave's results. Sources and result are rows of LANES words, two rows for a 64-bit value.
using LaneFunction = void (*)(u32* __restrict result, const u32* const* sources);

struct Instruction {
  Handler run;
  LaneFunction lanes;
  Operand dst[2];  // The second takes a carry.
  Operand src[4];
  i32 offset[2];  // Address offsets, a branch's target, or a wait's counts.
  u32 dpp_lanes;  // The lanes that DPP's row and bank masks let write.
  Queue queue;
  Clamp clamp;
  Dpp dpp;
  Space space;
  Atomic atomic;
  u8 bytes;        // Accessed by each lane.
  u8 sign_extend;  // Whether a narrow load does.
  u8 dual;         // Whether the next instruction issues with this one.
  u8 source_lane[LANES];  // For DPP and ds_swizzle; LANES or more means none.
  RegisterSet registers;  // All that the operands name.
};
