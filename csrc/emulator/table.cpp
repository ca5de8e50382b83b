#include "table.h"

#include <stdio.h>
#include <stdlib.h>

namespace {
constexpr u32 CAPACITY = 1024;
Operation operations[CAPACITY];
u32 defined;
}  // namespace

void define(Name name, Handler run, const char* signature, LaneFunction lanes) {
  if (defined == CAPACITY) abort();
  Operation& operation = operations[defined++];
  const char** pieces = name.pieces;
  snprintf(operation.name, sizeof operation.name, "%s%s%s%s", pieces[0], pieces[1], pieces[2], pieces[3]);
  snprintf(operation.signature, sizeof operation.signature, "%s", signature);
  operation.run = run;
  operation.lanes = lanes;
}

__attribute__((constructor)) static void define_all() {
  define_scalar_operations();
  define_control_operations();
  define_integer_operations();
  define_float_operations();
  define_comparisons();
  define_dot_operations();
  define_cross_lane_operations();
  define_lds_operations();
  define_memory_operations();
}

// Returns the table's entry, or null past its end.
extern "C" __attribute__((visibility("default"))) const Operation* emulator_operation(u32 index) {
  return index < defined ? &operations[index] : nullptr;
}
