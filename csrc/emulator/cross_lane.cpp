// Instructions that move values between lanes. DPP, a modifier of other instructions, is in vector.cpp.
#include "vector.h"

namespace {

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const u32 lane = wave.exec() ? __builtin_ctz(wave.exec()) : 0;
  wave.set_scalar(instruction.dst[0], wave.v[instruction.src[0].index][lane]);
}

// These two ignore EXEC.
void read_one_lane(Wave& wave, const Instruction& instruction) {
  wave.set_scalar(instruction.dst[0], wave.v[instruction.src[0].index][wave.scalar(instruction.src[1]) % LANES]);
}
void write_one_lane(Wave& wave, const Instruction& instruction) {
  wave.v[instruction.dst[0].index][wave.scalar(instruction.src[1]) % LANES] = u32(wave.scalar(instruction.src[0]));
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  const Operand &a = instruction.dst[0], &b = instruction.src[0];
  u32 old_a[LANES], old_b[LANES];
  FOR_LANES(lane) old_a[lane] = wave.v[a.index][lane] >> a.shift, old_b[lane] = wave.v[b.index][lane] >> b.shift;
  write_vgpr(wave, a, 0, old_b, wave.exec());
  write_vgpr(wave, b, 0, old_a, wave.exec());
}

// Each active lane takes `data` from lane `from(lane)`. An inactive source gives 0, or with `skip`, no write.
template <class From>
void gather(Wave& wave, const Operand& dst, const Operand& data, u32 readable, bool skip, From from) {
  u32 values[LANES], present = 0;
  FOR_LANES(lane) {
    const u32 source = from(lane) % LANES, found = readable >> source & 1;
    values[lane] = wave.v[data.index][source] & -found;
    present |= found << lane;
  }
  write_vgpr(wave, dst, 0, values, wave.exec() & (skip ? present : ALL_LANES));
}

// v_permlane16 and v_permlanex16. offset[0] is FI (fetch inactive lanes) and offset[1] is BOUND_CTRL.
template <u32 OTHER_ROW>
void permute_rows(Wave& wave, const Instruction& instruction) {
  const u64 selectors = u32(wave.scalar(instruction.src[1])) | wave.scalar(instruction.src[2]) << 32;
  gather(wave, instruction.dst[0], instruction.src[0], instruction.offset[0] ? ALL_LANES : wave.exec(),
         !instruction.offset[1], [=](u32 lane) { return ((lane & 16) ^ OTHER_ROW) | u32(selectors >> 4 * (lane & 15) & 15); });
}

void swizzle(Wave& wave, const Instruction& instruction) {
  gather(wave, instruction.dst[0], instruction.src[0], wave.exec(), false,
         [&](u32 lane) { return instruction.source_lane[lane]; });
}

void backward_permute(Wave& wave, const Instruction& instruction) {
  const u32* addresses = wave.v[instruction.src[0].index];
  gather(wave, instruction.dst[0], instruction.src[1], wave.exec(), false,
         [&](u32 lane) { return (addresses[lane] + instruction.offset[0]) / 4; });
}

void forward_permute(Wave& wave, const Instruction& instruction) {
  u32 values[LANES] = {};
  FOR_ACTIVE(lane, wave.exec()) {
    const u32 address = wave.v[instruction.src[0].index][lane] + instruction.offset[0];
    values[address / 4 % LANES] = wave.v[instruction.src[1].index][lane];
  }
  write_vgpr(wave, instruction.dst[0], 0, values, wave.exec());
}

void count_lower_lanes(u32* __restrict result, const u32* const* sources) {
  const u32 *mask = sources[0], *base = sources[1];
  FOR_LANES(lane) result[lane] = __builtin_popcount(mask[lane] & ((1u << lane) - 1)) + base[lane];
}

}  // namespace

void define_cross_lane_operations() {
  define("v_readfirstlane_b32", read_first_lane, "b:b");
  define("v_readlane_b32", read_one_lane, "b:bb");
  define("v_writelane_b32", write_one_lane, "b:bb");
  define("v_swap_b32", swap_registers, "b:b");
  define("v_swap_b16", swap_registers, "w:w");
  define("v_permlane16_b32", permute_rows<0>, "b:bbb");
  define("v_permlanex16_b32", permute_rows<16>, "b:bbb");
  define("ds_swizzle_b32", swizzle, "b:b");
  define("ds_bpermute_b32", backward_permute, "b:bb");
  define("ds_permute_b32", forward_permute, "b:bb");
  define("v_mbcnt_lo_u32_b32", run_vector, "b:bb", count_lower_lanes);
  vector("v_mbcnt_hi_u32_b32", [](u32, u32 base) { return base; });  // A wave32 has no lanes past 31.
}
