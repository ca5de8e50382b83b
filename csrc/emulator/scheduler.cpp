// Runs workgroups. Each CPU thread of a launch has a Worker, and takes workgroups from the launch's shared counter.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr u32 SEEDED_RESIDENTS = 32;  // Workgroups that a seeded launch interleaves.
constexpr u32 SEEDED_TURN = 512;      // The most instructions that one of their waves runs at a time.
constexpr u64 SLICE = 1 << 22;        // Instructions between returns to Python, where an interrupt can be seen.

struct Worker {
  Launch* launch;
  Tally* tally;
  u64 workgroups;
  u32 residents, waves_each;
  Workgroup* groups;
  Wave* waves;
  u64 random_state;
  u64 first_workgroup, workgroup_stride;
  u32 cursor;
};

u64 random_number(Worker& worker) {  // SplitMix64
  u64 x = worker.random_state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

u64 common_divisor(u64 a, u64 b) { return b ? common_divisor(b, a % b) : a; }
u32 lds_words(const Launch& launch) { return (launch.lds_bytes + 3) / 4; }

void poison(void* memory, u64 words) {
  for (u64 i = 0; i < words; ++i) ((u32*)memory)[i] = POISON;
}

// Carves a worker's arrays from `memory` and returns the bytes that they take. Null memory only measures.
u64 lay_out(Worker& worker, u8* memory) {
  const Launch& launch = *worker.launch;
  u64 used = 0;
  auto take = [&]<class T>(T*& array, u64 count) {
    array = memory ? (T*)(memory + used) : nullptr;
    used += (count * sizeof(T) + 63) / 64 * 64;
  };
  take(worker.groups, worker.residents);
  take(worker.waves, worker.residents * worker.waves_each);
  for (u32 g = 0; g < worker.residents; ++g) {
    Workgroup group = {};
    take(group.lds, 4 * lds_words(launch));
    take(group.word_history, launch.checked * lds_words(launch));
    take(group.byte_history, launch.checked * lds_words(launch) * 4);
    take(group.touched_regions, launch.region_count);
    if (memory) worker.groups[g] = group;
    for (u32 i = 0; i < worker.waves_each; ++i) {
      Wave wave = {.index = i, .launch = &launch, .tally = worker.tally, .group = memory ? &worker.groups[g] : nullptr};
      take(wave.v, launch.vgprs);
      take(wave.pending_vgprs, launch.checked * launch.vgprs);
      take(wave.scratch, LANES * launch.scratch_bytes);
      if (memory) worker.waves[g * worker.waves_each + i] = wave;
    }
  }
  return used;
}

void set_workgroup_ids(Wave& wave) {
  const Launch& launch = *wave.launch;
  const u32* id = wave.group->id;
  if (launch.generation < 12) {
    for (u32 axis = 0; axis < 3; ++axis)
      if (launch.id_sgpr[axis] >= 0) wave.s[launch.id_sgpr[axis]] = id[axis];
    return;
  }
  wave.s[TTMP + 9] = id[0];
  wave.s[TTMP + 8] = wave.index << 25;
  if (launch.id_sgpr[2] >= 0) wave.s[TTMP + 7] = id[1] | id[2] << 16;
  else if (launch.id_sgpr[1] >= 0) wave.s[TTMP + 7] = id[1];
}

void start_wave(Wave& wave) {
  const Launch& launch = *wave.launch;
  const u32 first = wave.index * LANES, active = lesser(launch.threads - first, LANES);
  memcpy(wave.s, launch.initial_sgprs, sizeof wave.s);
  wave.s[EXEC] = ALL_LANES >> (LANES - active);
  set_workgroup_ids(wave);
  poison(wave.v, launch.vgprs * LANES);
  poison(wave.scratch, LANES * launch.scratch_bytes / 4);
  for (u32 i = 0; i < launch.id_vgprs; ++i) FOR_LANES(lane) wave.v[i][lane] = i == 0 ? first + lane : 0;
  wave.pc = wave.barriers_signalled = wave.barriers_awaited = 0;
  wave.state = State::running;
  wave.held_before_cas = false;
  memcpy(wave.returned, wave.issued, sizeof wave.issued);  // Every earlier ticket is now stale.
}

bool start_workgroup(Worker& worker, u32 slot) {
  Launch& launch = *worker.launch;
  const u64 turn = __atomic_fetch_add(&launch.next_workgroup, 1, __ATOMIC_RELAXED);
  if (turn >= worker.workgroups) return false;
  const u64 number = (worker.first_workgroup + turn * worker.workgroup_stride) % worker.workgroups;
  Workgroup& group = worker.groups[slot];
  group.id[0] = number % launch.grid[0];
  group.id[1] = number / launch.grid[0] % launch.grid[1];
  group.id[2] = number / launch.grid[0] / launch.grid[1];
  group.live_waves = worker.waves_each;
  group.arrived_waves = group.barriers_passed = 0;
  poison(group.lds, lds_words(launch));
  memset(group.word_history, 0, launch.checked * lds_words(launch) * sizeof(LdsHistory));
  memset(group.touched_regions, 0, launch.region_count);
  for (u32 i = 0; i < worker.waves_each; ++i) start_wave(worker.waves[slot * worker.waves_each + i]);
  return true;
}

// Runs up to `limit` instructions, and returns how many. A CAREFUL wave is checked or seeded, or both.
template <bool CAREFUL>
u64 run_wave(Wave& wave, u64 limit) {
  const Launch& launch = *wave.launch;
  const Instruction* code = launch.code;
  u64* executions = wave.tally->executions;
  u64 done = 0;
  for (; done < limit && wave.state == State::running; ++done) {
    const Instruction& instruction = code[wave.pc];
    if (CAREFUL && launch.seeded && instruction.atomic == Atomic::compare_swap) {
      // Stop once before each compare-and-swap, so that other waves can get in ahead of it.
      wave.held_before_cas = !wave.held_before_cas;
      if (wave.held_before_cas) return wave.state = State::before_cas, done;
    }
    ++executions[wave.pc++];
    if (CAREFUL && launch.checked && !check_and_issue(wave, instruction)) break;
    instruction.run(wave, instruction);
  }
  return done;
}

// Returns the first wave from `start` on that can run, or null.
Wave* find_ready(Worker& worker, u32 start) {
  const u32 count = worker.residents * worker.waves_each;
  for (u32 i = 0; i < count; ++i) {
    Wave& wave = worker.waves[(start + i) % count];
    if (wave.state == State::at_barrier && wave.group->barriers_passed >= wave.barriers_awaited) wave.state = State::running;
    if (wave.state == State::running) return &wave;
  }
  return nullptr;
}

bool release_held(Worker& worker) {
  bool any = false;
  for (Wave* wave = worker.waves; wave < worker.waves + worker.residents * worker.waves_each; ++wave)
    if (wave->state == State::before_cas) wave->state = State::running, any = true;
  return any;
}

}  // namespace

bool fault(Wave& wave, const char* format, ...) {
  Tally& tally = *wave.tally;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(tally.fault, sizeof tally.fault, format, arguments);
  va_end(arguments);
  tally.faulted = true;
  tally.fault_instruction = wave.pc - 1;
  tally.fault_wave = wave.index;
  memcpy(tally.fault_workgroup, wave.group->id, sizeof tally.fault_workgroup);
  wave.state = State::faulted;
  return false;
}

// The sizes of the structures that Python mirrors, for it to check.
EXPORT const u32 emulator_sizes[] = {sizeof(Instruction), sizeof(Region), sizeof(Launch), sizeof(Traffic), sizeof(Tally)};

// Returns null if memory is short.
EXPORT Worker* emulator_create(Launch* launch, Tally* tally) {
  Worker worker = {.launch = launch, .tally = tally, .random_state = launch->seed, .workgroup_stride = 1};
  worker.workgroups = u64(launch->grid[0]) * launch->grid[1] * launch->grid[2];
  worker.residents = launch->seeded ? lesser<u64>(SEEDED_RESIDENTS, worker.workgroups) : 1;
  worker.waves_each = (launch->threads + LANES - 1) / LANES;
  if (launch->seeded) {  // A stride with no factor in common with the count visits every workgroup once.
    worker.first_workgroup = random_number(worker) % worker.workgroups;
    do worker.workgroup_stride = 1 + random_number(worker) % worker.workgroups;
    while (common_divisor(worker.workgroup_stride, worker.workgroups) != 1);
  }
  u8* memory = (u8*)calloc(sizeof(Worker) + 64 + lay_out(worker, nullptr), 1);
  if (!memory) return nullptr;
  lay_out(worker, (u8*)((u64(memory) + sizeof(Worker) + 63) / 64 * 64));
  for (u32 slot = 0; slot < worker.residents; ++slot) start_workgroup(worker, slot);
  return &(*(Worker*)memory = worker);
}

EXPORT void emulator_destroy(Worker* worker) { free(worker); }

// Runs one slice, and returns whether there is more to do.
EXPORT bool emulator_advance(Worker* self) {
  Worker& worker = *self;
  const Launch& launch = *worker.launch;
  for (u64 done = 0; done < SLICE;) {
    Wave* wave = find_ready(worker, launch.seeded ? u32(random_number(worker) >> 40) : worker.cursor);
    if (!wave && release_held(worker)) continue;
    if (!wave) {
      for (wave = worker.waves; wave < worker.waves + worker.residents * worker.waves_each; ++wave)
        if (wave->state != State::ended) return fault(*wave, "deadlock: this barrier never completes");
      return false;
    }
    const u64 limit = launch.seeded ? 1 + random_number(worker) % SEEDED_TURN : SLICE;
    done += launch.checked || launch.seeded ? run_wave<true>(*wave, limit) : run_wave<false>(*wave, limit);
    if (wave->state == State::faulted) return false;
    worker.cursor = wave - worker.waves + 1;
    if (!wave->group->live_waves) start_workgroup(worker, wave->group - worker.groups);
  }
  release_held(worker);  // In case the others are spinning until a held wave moves.
  return true;
}
