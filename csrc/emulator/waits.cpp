// Checked mode: no register is used while a load into it may still be in flight.
// Loads take effect at once here; each gets a ticket in its queue, and waits say which tickets have surely returned.
#include "machine.h"

namespace {

bool outstanding(const Wave& wave, const Pending& pending) {
  return pending.ticket > wave.returned[u32(pending.queue)];
}

// Calls `visit(pending, register)` for every register or half register of an operand until one returns false.
template <class Visit>
inline bool all_registers(Wave& wave, const Operand& operand, Visit visit) {
  if (operand.place == Place::sgpr) {
    for (u32 i = operand.index; i < operand.index + operand.count; ++i)
      if (!visit(wave.pending_sgprs[i], i)) return false;
  } else if (operand.place == Place::vgpr) {
    const bool part = operand.select == Select::field || operand.select == Select::widened_half;
    const u32 first = part ? operand.shift / 16 : 0, last = part ? first : 1;
    for (u32 i = operand.index; i < operand.index + operand.count; ++i)
      for (u32 half = first; half <= last; ++half)
        if (!visit(wave.pending_vgprs[i][half], i)) return false;
  }
  return true;
}

void mark_loaded(Wave& wave, Place place, u32 index, bool loaded) {
  const u32 bit = index + (place == Place::sgpr ? RegisterSet::FIRST_SGPR : 0);
  u64& word = wave.loaded.words[bit / 64];
  word = (word & ~(u64(1) << bit % 64)) | u64(loaded) << bit % 64;
}

// A load may overwrite the destination of an earlier one in `ordered`, since it lands later.
bool check_operand(Wave& wave, const Operand& operand, const char* use, Queue ordered) {
  const bool vector = operand.place == Place::vgpr;
  return all_registers(wave, operand, [&](const Pending& pending, u32 index) {
    if (!outstanding(wave, pending)) {
      const Pending* halves = wave.pending_vgprs[index];
      mark_loaded(wave, operand.place, index, vector && (outstanding(wave, halves[0]) || outstanding(wave, halves[1])));
      return true;
    }
    if (pending.queue == ordered) return true;
    wave.tally->fault_cause = pending.instruction;
    return fault(wave, "missing wait: %c%u is %s while a load into it is outstanding", vector ? 'v' : 's', index, use);
  });
}

__attribute__((noinline)) bool check_operands(Wave& wave, const Instruction& instruction) {
  const Queue ordered = instruction.queue == Queue::scalar_memory ? Queue::none : instruction.queue;
  for (const Operand& source : instruction.src)
    if (!check_operand(wave, source, "read", Queue::none)) return false;
  for (const Operand& dst : instruction.dst)
    if (!check_operand(wave, dst, "written", ordered)) return false;
  return true;
}

}  // namespace

bool check_and_issue(Wave& wave, const Instruction& instruction) {
  u64 suspects = 0;
  for (u32 i = 0; i < RegisterSet::WORDS; ++i) suspects |= instruction.registers.words[i] & wave.loaded.words[i];
  if (suspects && !check_operands(wave, instruction)) return false;
  if (instruction.dual) return check_and_issue(wave, (&instruction)[1]);
  if (instruction.queue == Queue::none) return true;

  const Pending issued = {++wave.issued[u32(instruction.queue)], wave.pc - 1, instruction.queue};
  return all_registers(wave, instruction.dst[0], [&](Pending& pending, u32 index) {
    pending = issued;
    mark_loaded(wave, instruction.dst[0].place, index, true);
    return true;
  });
}

bool check_lds_writes_done(Wave& wave) {
  if (!outstanding(wave, wave.last_lds_write)) return true;
  wave.tally->fault_cause = wave.last_lds_write.instruction;
  return fault(wave, "missing wait: an LDS write is outstanding at a barrier");
}
