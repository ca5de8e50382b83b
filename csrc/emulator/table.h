// The operations that the core can execute. Python reads this table, and decodes operands as each entry says.
#pragma once
#include "machine.h"

// A signature is "DESTINATIONS:SOURCES", one letter for each operand:
//   b  32-bit integer     w  16-bit integer     W  two 16-bit integers    q, Q  64-bit integer, unsigned and signed
//   f  fp32               h  fp16               H  two fp16               x     fp32 or fp16, as op_sel_hi says
//   m  lane mask          c  SCC, which the assembly does not name
// It is empty for the operations that Python decodes by rules of their own.
struct Operation {
  char name[48];
  char signature[8];
  Handler run;
  LaneFunction lanes;
};

// An operation's name, in up to four pieces.
struct Name {
  const char* pieces[4];
  Name(const char* a, const char* b = "", const char* c = "", const char* d = "") : pieces{a, b, c, d} {}
};

void define(Name name, Handler run, const char* signature = "", LaneFunction lanes = nullptr);

void define_scalar_operations();
void define_control_operations();
void define_integer_operations();
void define_float_operations();
void define_comparisons();
void define_dot_operations();
void define_cross_lane_operations();
void define_lds_operations();
void define_memory_operations();
