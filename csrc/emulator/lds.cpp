// LDS loads, stores and atomics. The sources are the address, then the data.
#include "table.h"
#include "transfer.h"

namespace {

constexpr u32 BANKS = 32;

// The lanes that the LDS serves together. Reads are as measured on RDNA3 and RDNA4 by AMD's SHARK project
// (docs/empirical-lds), and writes as Composable Kernel's documentation gives them. RDNA2 is taken to be like RDNA3.
struct Phases {
  u32 count, lanes[4];
};
Phases phases(u32 bytes, LdsAccess access, u32 generation) {
  if (bytes <= 4) return {1, {ALL_LANES}};
  if (bytes == 8) return {2, {0x0000ffff, 0xffff0000}};
  if (access == LdsAccess::read && generation < 12) return {4, {0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000}};
  return {4, {0x000000ff, 0x0000ff00, 0x00ff0000, 0xff000000}};
}

// The cycles beyond the first that one phase takes: the most distinct words wanted of any bank, less one.
u32 phase_conflicts(const u32* addresses, u32 lanes, u32 words) {
  u32 wanted[BANKS][LANES];
  u8 depth[BANKS] = {};
  u32 worst = 1;
  FOR_ACTIVE(lane, lanes) {
    for (u32 word = addresses[lane] / 4, end = word + words; word < end; ++word) {
      const u32 bank = word % BANKS;
      u32 i = 0;
      while (i < depth[bank] && wanted[bank][i] != word) ++i;
      if (i < depth[bank]) continue;
      wanted[bank][depth[bank]++] = word;
      worst = greater(worst, i + 1);
    }
  }
  return worst - 1;
}

u32 conflicts(Wave& wave, const u32* addresses, u32 highest, u32 bytes, LdsAccess access) {
  BankPattern& last = wave.last_pattern;
  const u32 exec = wave.exec(), is_read = access == LdsAccess::read;
  u32 differences = (last.exec ^ exec) | (last.bytes ^ bytes) | (last.is_read ^ is_read), any_bits = 0;
  FOR_LANES(lane) {
    const u32 offset = (highest / 4 - addresses[lane] / 4) & -(exec >> lane & 1);
    differences |= last.offsets[lane] ^ offset;
    last.offsets[lane] = offset;
    any_bits |= addresses[lane];
  }
  if (!differences) return last.conflicts;

  last.exec = exec, last.bytes = bytes, last.is_read = is_read, last.conflicts = 0;
  // Aligned accesses collide on all of their words or on none, so their first words stand for the rest.
  const u32 words = bytes <= 4 || (bytes != 12 && any_bits % bytes == 0) ? 1 : bytes / 4;
  const Phases served = phases(bytes, access, wave.launch->generation);
  for (u32 i = 0; i < served.count; ++i) last.conflicts += phase_conflicts(addresses, served.lanes[i] & exec, words);
  return last.conflicts;
}

// Works out the addresses of one access, checks its bounds and counts its conflicts.
bool locate(Wave& wave, const Instruction& instruction, LdsAccess access, u32 offset, u32* __restrict addresses) {
  const Launch& launch = *wave.launch;
  const u32 exec = wave.exec(), bytes = instruction.bytes;
  const u32* base = wave.v[instruction.src[0].index];
  u32 highest = 0;
  FOR_LANES(lane) {
    addresses[lane] = (base[lane] + offset) & -(exec >> lane & 1);
    highest = greater(highest, addresses[lane]);
  }
  if (!exec) return true;
  if (u64(highest) + bytes > launch.lds_bytes)
    return fault(wave, "LDS access of %u bytes at byte %u, but the kernel has %u", bytes, highest, launch.lds_bytes);
  if (launch.count_memory) wave.tally->bank_conflicts[wave.pc - 1] += conflicts(wave, addresses, highest, bytes, access);
  return true;
}

// PARTS is 2 for the instructions with two addresses.
template <u32 PARTS>
void load(Wave& wave, const Instruction& instruction) {
  u32 addresses[PARTS][LANES];
  for (u32 part = 0; part < PARTS; ++part)
    if (!locate(wave, instruction, LdsAccess::read, instruction.offset[part], addresses[part])) return;
  const u8* lds = wave.group->lds;
  for (u32 part = 0; part < PARTS; ++part) {
    const u32* at = addresses[part];
    u32 previous = ~0u;
    FOR_ACTIVE(lane, wave.launch->checked ? wave.exec() : 0) {
      if (at[lane] != previous && !check_lds_access(wave, LdsAccess::read, at[lane], instruction.bytes, nullptr)) return;
      previous = at[lane];
    }
    load_lanes(wave, instruction, part * instruction.bytes / 4, [=](u32 lane) { return lds + at[lane]; });
  }
}

template <u32 PARTS>
void store(Wave& wave, const Instruction& instruction) {
  for (u32 part = 0; part < PARTS; ++part) {
    u32 addresses[LANES];
    if (!locate(wave, instruction, LdsAccess::write, instruction.offset[part], addresses)) return;
    const Operand& data = instruction.src[1 + part];
    FOR_ACTIVE(lane, wave.exec()) {
      if (wave.launch->checked) {
        u8 written[WIDEST_ACCESS];
        store_lane(wave, data, lane, instruction.bytes, written);
        if (!check_lds_access(wave, LdsAccess::write, addresses[lane], instruction.bytes, written)) return;
      }
      store_lane(wave, data, lane, instruction.bytes, wave.group->lds + addresses[lane]);
    }
  }
}

// The hardware does not say in which order lanes take their turns, so a seeded launch varies it.
template <class T>
void update(Wave& wave, const Instruction& instruction) {
  u32 addresses[LANES];
  if (!locate(wave, instruction, LdsAccess::atomic, instruction.offset[0], addresses)) return;
  const u32 shuffle = wave.launch->seeded ? (wave.launch->seed + wave.pc) % LANES : 0;
  for (u32 turn = 0; turn < LANES; ++turn) {
    const u32 lane = turn ^ shuffle;
    if (!(wave.exec() >> lane & 1)) continue;
    if (addresses[lane] % sizeof(T)) return void(fault(wave, "misaligned LDS atomic at byte %u", addresses[lane]));
    if (wave.launch->checked && !check_lds_access(wave, LdsAccess::atomic, addresses[lane], sizeof(T), nullptr)) return;
    T* place = (T*)(wave.group->lds + addresses[lane]);
    const T old = *place;
    *place = updated(instruction.atomic, old, lane_value<T>(wave, instruction.src[1].index, lane),
                     lane_value<T>(wave, instruction.src[2].index, lane));
    set_lane_value(wave, instruction.dst[0], lane, old);
  }
}

}  // namespace

void define_lds_operations() {
  define("lds_load", load<1>);
  define("lds_load2", load<2>);
  define("lds_store", store<1>);
  define("lds_store2", store<2>);
  define("lds_atomic32", update<u32>);
  define("lds_atomic64", update<u64>);
}
