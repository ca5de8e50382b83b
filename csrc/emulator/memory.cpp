// Global, buffer, scratch and scalar memory. Addresses are the host's own.
// The sources are the VGPR address, the SGPR base or buffer descriptor, the data, and the SGPR offset.
#include "regions.h"
#include "table.h"
#include "transfer.h"

namespace {

// A descriptor's ADD_TID_ENABLE bit, which marks gfx10's private segment buffer.
constexpr u32 SWIZZLED_BY_LANE = 1u << 23;

struct Located {
  alignas(64) u64 addresses[LANES];
  u32 lanes;  // The active lanes, less those that a buffer's range check drops.
  bool in_scratch;
};

const u32* lane_offsets(const Wave& wave, const Operand& address) {
  static constexpr u32 NONE[LANES] = {};
  return address.place == Place::vgpr ? wave.v[address.index] : NONE;
}

bool locate_scratch(Wave& wave, const Instruction& instruction, u32 uniform_offset, Located& at) {
  const u32 size = wave.launch->scratch_bytes;
  at.in_scratch = true;
  FOR_ACTIVE(lane, at.lanes) {
    const u32 offset = lane_offsets(wave, instruction.src[0])[lane] + uniform_offset + instruction.offset[0];
    if (u64(offset) + instruction.bytes > size) return fault(wave, "scratch access at byte %u, but a lane has %u", offset, size);
    at.addresses[lane] = u64(wave.scratch + lane * size + offset);
  }
  return true;
}

// Raw buffers only: out of range, a load gives zeros and a store is dropped.
bool locate_buffer(Wave& wave, const Instruction& instruction, Located& at) {
  const u32* descriptor = &wave.s[instruction.src[1].index];
  const u32 uniform_offset = u32(wave.scalar(instruction.src[3]));
  if (descriptor[3] & SWIZZLED_BY_LANE) return locate_scratch(wave, instruction, uniform_offset / LANES, at);
  if (descriptor[3] >> 28 != 3) return fault(wave, "only raw buffers (OOB_SELECT 3) are emulated");
  const u64 base = descriptor[0] | u64(descriptor[1] & 0xffff) << 32;
  FOR_ACTIVE(lane, at.lanes) {
    const u64 offset = u64(lane_offsets(wave, instruction.src[0])[lane] + instruction.offset[0]) + uniform_offset;
    at.addresses[lane] = base + offset;
    if (offset >= descriptor[2]) at.lanes &= ~(1u << lane);
    else if (offset + instruction.bytes > descriptor[2]) return fault(wave, "an access straddles the end of its buffer");
  }
  return true;
}

bool locate(Wave& wave, const Instruction& instruction, Direction direction, Located& at) {
  at.lanes = wave.exec();
  at.in_scratch = false;
  if (instruction.space == Space::scratch) return locate_scratch(wave, instruction, u32(wave.scalar(instruction.src[1])), at);
  if (instruction.space == Space::buffer) {
    if (!locate_buffer(wave, instruction, at)) return false;
  } else {
    const u64 base = wave.scalar(instruction.src[1]) + i64(instruction.offset[0]);
    const u32* low = wave.v[instruction.src[0].index];
    if (instruction.src[0].count == 1) FOR_LANES(lane) at.addresses[lane] = base + low[lane];
    else FOR_LANES(lane) at.addresses[lane] = base + (low[lane] | u64(low[LANES + lane]) << 32);
  }
  return at.in_scratch || admit_vector(wave, at.addresses, at.lanes, instruction.bytes, direction);
}

void load(Wave& wave, const Instruction& instruction) {
  static constexpr u8 ZEROS[WIDEST_ACCESS] = {};
  Located at;
  if (!locate(wave, instruction, LOAD, at)) return;
  FOR_ACTIVE(lane, wave.exec() & ~at.lanes) at.addresses[lane] = u64(ZEROS);
  load_lanes(wave, instruction, 0, [&](u32 lane) { return (const u8*)at.addresses[lane]; });
}

void store(Wave& wave, const Instruction& instruction) {
  Located at;
  if (!locate(wave, instruction, STORE, at)) return;
  FOR_ACTIVE(lane, at.lanes) store_lane(wave, instruction.src[2], lane, instruction.bytes, (u8*)at.addresses[lane]);
}

// Really atomic, since workgroups may be on several CPU threads.
template <class T>
void update(Wave& wave, const Instruction& instruction) {
  Located at;
  if (!locate(wave, instruction, LOAD, at)) return;
  const bool cas = instruction.atomic == Atomic::compare_swap;
  const u32 data = instruction.src[2].index;
  u32 wrote = at.lanes;
  FOR_ACTIVE(lane, at.lanes) {
    if (at.addresses[lane] % sizeof(T)) return void(fault(wave, "misaligned atomic"));
    T* place = (T*)at.addresses[lane];
    const T value = lane_value<T>(wave, data, lane), expected = cas ? lane_value<T>(wave, data + sizeof(T) / 4, lane) : 0;
    T old = __atomic_load_n(place, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(place, &old, updated(instruction.atomic, old, value, expected), true,
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
    }
    if (cas && old != expected) wrote &= ~(1u << lane);
    set_lane_value(wave, instruction.dst[0], lane, old);
  }
  FOR_ACTIVE(lane, wave.exec() & ~at.lanes) set_lane_value(wave, instruction.dst[0], lane, T(0));
  if (cas) {
    wave.tally->cas_attempts += __builtin_popcount(at.lanes);
    wave.tally->cas_failures += __builtin_popcount(at.lanes & ~wrote);
  }
  if (wave.launch->count_memory && !at.in_scratch) admit_vector(wave, at.addresses, wrote, sizeof(T), STORE);
}

// The sources are the base and an SGPR offset. The hardware ignores address bits below the access's alignment.
void scalar_load(Wave& wave, const Instruction& instruction) {
  const u32 bytes = instruction.bytes;
  const u64 sum = wave.scalar(instruction.src[0]) + u32(wave.scalar(instruction.src[1])) + i64(instruction.offset[0]);
  const u8* from = (const u8*)(sum & -u64(lesser(bytes, 4u)));
  if (!admit_scalar(wave, u64(from), bytes)) return;
  u32* to = &wave.s[instruction.dst[0].index];
  if (bytes == 1) *to = instruction.sign_extend ? i8(*from) : *from;
  else if (bytes == 2) *to = instruction.sign_extend ? read_unaligned<i16>(from) : read_unaligned<u16>(from);
  else __builtin_memcpy(to, from, bytes);
}

}  // namespace

void define_memory_operations() {
  define("load", load);
  define("store", store);
  define("atomic32", update<u32>);
  define("atomic64", update<u64>);
  define("scalar_load", scalar_load);
}
