// Holds global accesses to the launch's regions, and counts each region's traffic.
#pragma once
#include "machine.h"

enum Direction : u32 { LOAD, STORE };

// Faults unless each of `lanes` has its `bytes` inside a region.
bool admit_vector(Wave& wave, const u64* addresses, u32 lanes, u32 bytes, Direction direction);
bool admit_scalar(Wave& wave, u64 address, u32 bytes);
