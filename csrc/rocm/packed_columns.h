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

    DEVICE Codes codes(u32 k, int further_k) const {
        Codes codes;
        UNROLL for (int j = 0; j < 2; ++j)
            codes.pairs[j] = matrix.codes(strips[j], pair, k + Tile::k_lane() * LINE, further_k);
        return codes;
    }

    DEVICE Group group(u32 index) const {
        Group group;
        UNROLL for (int j = 0; j < 2; ++j) {
            group.scales[j] = matrix.scales(strips[j], pair, index, 0);
            group.zeros[j] = matrix.zeros(strips[j], pair, index, 0);
        }
        return group;
    }

    DEVICE u32 zero(const Group& group, int c) const { return group.zeros[c / 2] >> c % 2 * 4 & 15; }
    DEVICE float scale(const Group& group, int c) const { return from_fp16(group.scales[c / 2], c % 2); }
    DEVICE u32 scale_pair(const Group& group, int c) const { return repeat_fp16(group.scales[c / 2], c % 2); }
    DEVICE Vec<float, 2> factors(int j) const { return matrix.factors(strips[j] * STRIP + 2 * pair); }
};
