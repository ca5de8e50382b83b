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

// A load may overwrite the destination of an earlier one in `ordered`, since it lands later.
inline bool check_operand(Wave& wave, const Operand& operand, const char* use, Queue ordered) {
  return all_registers(wave, operand, [&](const Pending& pending, u32 index) {
    if (!outstanding(wave, pending) || pending.queue == ordered) return true;
    wave.tally->fault_cause = pending.instruction;
    return fault(wave, "missing wait: %c%u is %s while a load into it is outstanding",
                 operand.place == Place::vgpr ? 'v' : 's', index, use);
  });
}

}  // namespace

bool check_and_issue(Wave& wave, const Instruction& instruction) {
  const Queue queue = instruction.queue, ordered = queue == Queue::scalar_memory ? Queue::none : queue;
  for (const Operand& source : instruction.src)
    if (!check_operand(wave, source, "read", Queue::none)) return false;
  for (const Operand& dst : instruction.dst)
    if (!check_operand(wave, dst, "written", ordered)) return false;
  if (instruction.dual) return check_and_issue(wave, (&instruction)[1]);
  if (queue == Queue::none) return true;

  const Pending issued = {++wave.issued[u32(queue)], wave.pc - 1, queue};
  return all_registers(wave, instruction.dst[0], [&](Pending& pending, u32) { return pending = issued, true; });
}

bool check_lds_writes_done(Wave& wave) {
  if (!outstanding(wave, wave.last_lds_write)) return true;
  wave.tally->fault_cause = wave.last_lds_write.instruction;
  return fault(wave, "missing wait: an LDS write is outstanding at a barrier");
}
