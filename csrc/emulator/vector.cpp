// Operands of vector instructions: SDWA and op_sel selection, abs and neg, DPP, clamping, and EXEC.
#include "vector.h"

namespace {

struct Result {
  alignas(64) u32 rows[FLAG_ROW + 1][LANES];
  u32 mask;  // The lanes that write.
};

void modify(u32* __restrict row, const Operand& source) {
  const u32 shift = source.shift, width = source.width, clear = source.clear, flip = source.flip;
  switch (source.select) {
    case Select::field:
    case Select::padded_field: FOR_LANES(lane) row[lane] = unsigned_field(row[lane], shift, width); break;
    case Select::signed_field: FOR_LANES(lane) row[lane] = signed_field(row[lane], shift, width); break;
    case Select::halves: FOR_LANES(lane) row[lane] = (row[lane] >> shift & 0xffff) | row[lane] >> width << 16; break;
    case Select::widened_half: FOR_LANES(lane) row[lane] = bits_as<u32>(half_to_float(row[lane] >> shift)); break;
    default: break;
  }
  FOR_LANES(lane) row[lane] = (row[lane] & ~clear) ^ flip;
}

inline const u32* fetch(const Wave& wave, const Operand& source, u32* __restrict rows) {
  if (source.place == Place::vgpr) {
    if (!source.modified) return wave.v[source.index];
    __builtin_memcpy(rows, wave.v[source.index], LANES * sizeof(u32));
  } else {
    const u64 value = wave.scalar(source);
    FOR_LANES(lane) rows[lane] = u32(value);
    if (source.count == 2) FOR_LANES(lane) rows[LANES + lane] = u32(value >> 32);
  }
  if (source.modified) modify(rows, source);
  return rows;
}

// Fetches the first source from other lanes, and returns the lanes that may write.
u32 fetch_dpp(const Wave& wave, const Instruction& instruction, u32* __restrict row) {
  const Operand& source = instruction.src[0];
  const u32 exec = wave.exec();
  u32 present = 0;
  FOR_LANES(lane) {
    const u32 from = instruction.source_lane[lane];
    const u32 found = (from < LANES) & (exec >> from % LANES);
    row[lane] = wave.v[source.index][from % LANES] & -found;
    present |= found << lane;
  }
  if (source.modified) modify(row, source);
  return exec & instruction.dpp_lanes & (instruction.dpp == Dpp::zero_if_absent ? ALL_LANES : present);
}

void clamp(u32* __restrict row, Clamp kind) {
  auto half = [](u32 bits) { return float_to_half(clamp_to_unit(half_to_float(bits))); };
  if (kind == Clamp::f32) FOR_LANES(lane) row[lane] = bits_as<u32>(clamp_to_unit(bits_as<float>(row[lane])));
  else FOR_LANES(lane) row[lane] = half(row[lane]) | half(row[lane] >> 16) << 16;
}

inline void compute(const Wave& wave, const Instruction& instruction, Result& result) {
  alignas(64) u32 fetched[4][2 * LANES];
  const u32* sources[4];
  u32 i = 0;
  result.mask = wave.exec();
  if (instruction.dpp != Dpp::none) {
    result.mask = fetch_dpp(wave, instruction, fetched[0]);
    sources[i++] = fetched[0];
  }
  for (; i < 4 && instruction.src[i].place != Place::none; ++i) sources[i] = fetch(wave, instruction.src[i], fetched[i]);
  instruction.lanes(result.rows[0], sources);
  if (instruction.clamp != Clamp::none) clamp(result.rows[0], instruction.clamp);
}

inline void commit(Wave& wave, const Instruction& instruction, const Result& result) {
  for (const Operand& dst : instruction.dst) {
    if (dst.place == Place::vgpr) {
      for (u32 row = 0; row < dst.count; ++row) write_vgpr(wave, dst, row, result.rows[row], result.mask);
    } else if (dst.place == Place::sgpr) {
      u32 flags = 0;
      FOR_LANES(lane) flags |= result.rows[FLAG_ROW][lane] << lane;
      wave.s[dst.index] = flags & result.mask;
    }
  }
}

}  // namespace

void write_vgpr(Wave& wave, const Operand& dst, u32 row, const u32* __restrict values, u32 mask) {
  u32* __restrict target = wave.v[dst.index + row];
  if (dst.select == Select::whole && mask == ALL_LANES) return void(__builtin_memcpy(target, values, LANES * sizeof(u32)));
  const u32 shift = dst.shift, spare = dst.select == Select::whole ? 0 : 32 - dst.width;
  const u32 field = ~0u >> spare << shift;
  const u32 taken = dst.select == Select::signed_field ? ~0u : field;
  const u32 kept = dst.select == Select::field ? ~field : 0;
  FOR_LANES(lane) {
    const u32 value = (u32(i32(values[lane] << spare) >> spare) << shift & taken) | (target[lane] & kept);
    const u32 active = -(mask >> lane & 1);
    target[lane] = (value & active) | (target[lane] & ~active);
  }
}

void run_vector(Wave& wave, const Instruction& instruction) {
  Result result;
  compute(wave, instruction, result);
  commit(wave, instruction, result);
}

// Both halves of a dual-issue pair read before either writes.
void run_dual(Wave& wave, const Instruction& instruction) {
  const Instruction& second = (&instruction)[1];
  Result result;
  compute(wave, instruction, result);
  second.run(wave, second);
  commit(wave, instruction, result);
  ++wave.pc;
}
