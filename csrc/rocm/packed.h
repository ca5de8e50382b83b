// One expert's matrix as layout.py packs it: COLUMNS outputs of DEPTH inputs, in strips of 16 columns.
// A 128-byte line holds 16 k of a strip, and each of its 8 lanes two neighbouring columns.
#pragma once

#include "common.h"

constexpr int STRIP = 16;
constexpr int STRIPS = COLUMNS / STRIP;
constexpr int GROUPS = ceil_div(DEPTH, GROUP);

struct PackedMatrix {
    const u8* base;

    DEVICE PackedMatrix(const u8* weights, u32 expert) : base(weights + u64(expert) * EXPERT_BYTES) {}

    // An address is a part that the whole wave shares plus one for the lane, as the load instruction takes them.
    static CONSTEXPR u32 codes_at(u32 strip, u32 line, u32 pair) { return (strip * (DEPTH / LINE) + line) * 128 + pair * 16; }
    static CONSTEXPR u32 group_at(u32 strip, u32 group, u32 pair) { return (strip * GROUPS + group) * 8 + pair; }

    // Words 0 and 1 are the first column's k 0-7 and k 8-15, words 2 and 3 the second column's.
    DEVICE Vec<u32, 4> codes(u32 wave_at, u32 lane_at) const { return load<u32, 4>(base + wave_at + lane_at); }
    // An fp16 pair, to be multiplied by the columns' factors.
    DEVICE u32 scales(u32 wave_at, u32 lane_at) const {
        return *reinterpret_cast<const u32*>(base + (SCALES_AT + wave_at * 4) + lane_at * 4);
    }
    // Two nibbles.
    DEVICE u32 zeros(u32 wave_at, u32 lane_at) const { return HAS_ZEROS ? (base + (ZEROS_AT + wave_at))[lane_at] : 0x88; }

    DEVICE Vec<float, 2> factors(u32 column) const { return load<float, 2>(base + FACTORS_AT + column * 4); }
    DEVICE const float* biases() const { return reinterpret_cast<const float*>(base + BIASES_AT); }
};
