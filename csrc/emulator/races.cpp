// Checked mode: LDS is written before it is read, and a barrier lies between accesses of different waves.
// An access is stamped with the barriers that its wave has signalled, and is ordered before any access whose wave has
// awaited more than that. So the verdict does not depend on the order in which waves happen to run.
#include "machine.h"

namespace {

bool race(Wave& wave, u32 address, const char* does, u32 others, const char* did, u32 instruction) {
  wave.tally->fault_cause = instruction;
  return fault(wave, "LDS race at byte %u: this wave %s what wave %u %s, with no barrier between", address, does,
               __builtin_ctz(others), did);
}

// Several waves may write one value to one place, and any of them may read it back: no order changes the outcome.
inline bool check(Wave& wave, LdsHistory& history, LdsAccess access, u32 address, bool unchanged) {
  const u32 self = 1u << wave.index;
  if (access != LdsAccess::write && !history.written) return fault(wave, "read of unwritten LDS at byte %u", address);
  if (wave.barriers_awaited > history.written_at) history.writers = history.atomic_writers = 0;
  if (wave.barriers_awaited > history.read_at) history.readers = 0;

  const bool harmless = access == LdsAccess::write ? unchanged : access == LdsAccess::read && history.writers & self;
  const u32 writers = ((harmless ? 0 : history.writers) | (access == LdsAccess::atomic ? 0 : history.atomic_writers)) & ~self;
  if (access == LdsAccess::read) {
    if (writers) return race(wave, address, "reads", writers, "wrote", history.write_instruction);
    history.readers |= self;
    history.read_at = greater(history.read_at, wave.barriers_signalled);
    history.read_instruction = wave.pc - 1;
    return true;
  }
  if (writers) return race(wave, address, "writes", writers, "wrote", history.write_instruction);
  if (history.readers & ~self) return race(wave, address, "writes", history.readers & ~self, "read", history.read_instruction);
  (access == LdsAccess::atomic ? history.atomic_writers : history.writers) |= self;
  history.written = true;
  history.written_at = greater(history.written_at, wave.barriers_signalled);
  history.write_instruction = wave.pc - 1;
  return true;
}

}  // namespace

// Checks one lane's access, before it takes effect. `written` is the data of a plain write.
bool check_lds_access(Wave& wave, LdsAccess access, u32 address, u32 bytes, const u8* written) {
  Workgroup& group = *wave.group;
  if (access != LdsAccess::read) wave.last_lds_write = {wave.issued[u32(Queue::lds)], wave.pc - 1, Queue::lds};
  for (u32 at = address, end = address + bytes; at < end;) {
    LdsHistory& word = group.word_history[at / 4];
    if (!word.split && at % 4 == 0 && end - at >= 4) {
      const bool unchanged = written && !__builtin_memcmp(written + (at - address), group.lds + at, 4);
      if (!check(wave, word, access, at, unchanged)) return false;
      at += 4;
      continue;
    }
    if (!word.split) {
      for (u32 i = 0; i < 4; ++i) group.byte_history[at / 4 * 4 + i] = word;
      word.split = true;
    }
    if (!check(wave, group.byte_history[at], access, at, written && written[at - address] == group.lds[at])) return false;
    ++at;
  }
  return true;
}
