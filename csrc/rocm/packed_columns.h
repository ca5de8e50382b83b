// The grouped kernel's reader of packed weights. A lane's four columns are one pair from each of two strips.
#pragma once

#include "packed.h"
#include "tiling.h"

struct PackedColumns {
    struct Codes {
        Vec<u32, 4> pairs[2];
        DEVICE u32 word(int column, int half) const { return pairs[column / 2][column % 2 * 2 + half]; }
    };
    struct Group {
        u32 scales[2], zeros[2];
    };

    PackedMatrix matrix;
    u32 strips[2], pair;

    // The first column of a lane's pair j, counted from the wave's.
    static DEVICE u32 column(int j) { return 2 * (j * Tile::COLUMN_LANES + Tile::column_lane()); }

    DEVICE PackedColumns(PackedMatrix matrix, u32 wave_column) : matrix(matrix), pair(Tile::column_lane() % 8) {
        UNROLL for (int j = 0; j < 2; ++j) {
            strips[j] = wave_column / STRIP + column(j) / STRIP;
            if (COLUMNS % WORKGROUP_COLUMNS) strips[j] = smaller<u32>(strips[j], STRIPS - 1);
        }
    }

    DEVICE Codes codes(u32 k) const {
        Codes codes;
        UNROLL for (int j = 0; j < 2; ++j)
            codes.pairs[j] = matrix.codes(matrix.codes_at(0, k / LINE, 0), matrix.codes_at(strips[j], Tile::k_lane(), pair));
        return codes;
    }

    DEVICE Group group(u32 wave_group, u32 lane_group) const {
        Group group;
        UNROLL for (int j = 0; j < 2; ++j) {
            const u32 wave_at = matrix.group_at(0, wave_group, 0), lane_at = matrix.group_at(strips[j], lane_group, pair);
            group.scales[j] = matrix.scales(wave_at, lane_at);
            group.zeros[j] = matrix.zeros(wave_at, lane_at);
        }
        return group;
    }

    DEVICE u32 zero(const Group& group, int c) const { return group.zeros[c / 2] >> c % 2 * 4 & 15; }
    DEVICE float scale(const Group& group, int c) const { return from_fp16(group.scales[c / 2], c % 2); }
    DEVICE u32 scale_pair(const Group& group, int c) const { return repeat_fp16(group.scales[c / 2], c % 2); }
    DEVICE Vec<float, 2> factors(int j) const { return matrix.factors(strips[j] * STRIP + 2 * pair); }
};
