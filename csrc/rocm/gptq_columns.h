// The grouped kernel's reader of the single-GEMM ops' layout: int32 codes [K/8, N], fp16 scales [K/GROUP, N] and
// 4-bit zero points [K/GROUP, N]. Its words are like ours. A lane's four columns are neighbours.
#pragma once

#include "tiling.h"

struct GptqColumns {
    struct Codes {
        Vec<u32, 4> halves[2];
        DEVICE u32 word(int column, int half) const { return halves[half][column]; }
    };
    struct Group {
        Vec<u32, 2> scales;
        u32 zeros;
    };
    static constexpr int GROUPS = ceil_div(WIDTH, GROUP);

    const u8 *all_codes, *all_scales, *all_zeros;
    u32 first, zero_offset;
    float lifts[4];  // Each takes its column's largest scale to [2^10, 2^11), as packing does ahead of time.

    static DEVICE u32 column(int j) { return 4 * Tile::column_lane() + 2 * j; }

    DEVICE GptqColumns(const u8* codes, const u8* scales, const u8* zeros, u32 zero_offset, u64 expert, u32 wave_column)
        : all_codes(codes + expert * (u64(WIDTH) * COLUMNS / 2)),
          all_scales(scales + expert * (GROUPS * COLUMNS * 2)),
          all_zeros(zeros + expert * (GROUPS * COLUMNS / 2)),
          first(smaller<u32>(wave_column + column(0), COLUMNS - 4)),
          zero_offset(zero_offset) {
        float peaks[4] = {0x1p-24f, 0x1p-24f, 0x1p-24f, 0x1p-24f};
        if (!INT8) {  // int8 applies scales in fp32.
            _Pragma("unroll 8") for (u32 g = 0; g < GROUPS; ++g) {
                const auto pairs = load<u32, 2>(all_scales + (g * COLUMNS + first) * 2);
                UNROLL for (int c = 0; c < 4; ++c)
                    peaks[c] = larger_number(peaks[c], magnitude(Fp16::item(pairs.item, c)));
            }
        }
        UNROLL for (int c = 0; c < 4; ++c)
            lifts[c] = INT8 ? 1 : invert_power_of_two(bits_as<float>(bits_as<u32>(peaks[c]) & 0x7f800000)) * 1024;
    }

    // Past WIDTH the rows are zero, so any weights will do.
    DEVICE Codes codes(u32 k, int further_k) const {
        k += further_k + Tile::k_lane() * LINE;
        if (WIDTH != DEPTH) k = smaller<u32>(k, WIDTH - LINE);
        Codes codes;
        UNROLL for (int half = 0; half < 2; ++half)
            codes.halves[half] = load<u32, 4>(all_codes + ((k / 8 + half) * COLUMNS + first) * 4);
        return codes;
    }

    DEVICE Group group(u32 index) const {
        if (WIDTH != DEPTH) index = smaller<u32>(index, GROUPS - 1);
        return {load<u32, 2>(all_scales + (index * COLUMNS + first) * 2),
                *reinterpret_cast<const u16*>(all_zeros + (index * (COLUMNS / 2) + first / 2))};
    }

    DEVICE u32 zero(const Group& group, int c) const { return (group.zeros >> 4 * c & 15) + zero_offset; }
    DEVICE float scale(const Group& group, int c) const { return Fp16::item(group.scales.item, c) * lifts[c]; }
    DEVICE u32 scale_pair(const Group& group, int c) const { return to_fp16_exact(scale(group, c), scale(group, c)); }
    DEVICE Vec<float, 2> factors(int j) const {
        return {invert_power_of_two(lifts[2 * j]), invert_power_of_two(lifts[2 * j + 1])};
    }
};
