// The Layout of quantised weights, as weights/layout.py packs and draws it: strips of 16 columns, each a run of
// 128-byte lines. Eight lanes read a line, and each gets two neighbouring columns.
//
// A Layout offers `Fragment` to the GEMV and `Columns` to the GEMM. weight = value(code) * scale * its column's factor.
#pragma once

#include "weights/format.h"

struct TiledShape {
    u32 columns, depth, group;
    bool has_bias;
    u32 scales_at, factors_at, biases_at, zeros_at, bytes;  // Of one matrix.
};

template <class Format_, TiledShape SHAPE>
struct Tiled {
    using Format = Format_;
    static constexpr int COLUMNS = SHAPE.columns, DEPTH = SHAPE.depth, GROUP = SHAPE.group;
    static constexpr bool ROW_MAJOR = false, SCALED = true, HAS_BIAS = SHAPE.has_bias;
    static constexpr int STRIP = 16, STRIPS = COLUMNS / STRIP, GROUPS = ceil_div(DEPTH, GROUP);

    const u8* base;

    DEVICE Tiled(const u8* weights, u32 expert = 0) : base(weights + u64(expert) * SHAPE.bytes) {}

    // A line of k, of two columns.
    struct Codes {
        static constexpr int LOADS = Format::BITS / 4;
        Vec<u32, 4> loads[LOADS];
        DEVICE const u32* octet(int column, int half) const {
            return LOADS == 1 ? &loads[0][2 * column + half] : &loads[half % LOADS][2 * column];
        }
    };

    // `further_k` should be known when compiling.
    DEVICE Codes codes(u32 strip, u32 pair, u32 k, int further_k) const {
        constexpr u32 K_BYTES = STRIP * Format::BITS / 8;
        Codes codes;
        UNROLL for (int i = 0; i < Codes::LOADS; ++i)
            codes.loads[i] = load<u32, 4>(
                address(base, (strip * DEPTH + k) * K_BYTES + pair * 16, further_k * int(K_BYTES) + i * 128));
        return codes;
    }

    DEVICE StoredGroup group(u32 strip, u32 pair, u32 index, int further = 0) const {
        constexpr int PAIRS = Format::SHARED_SCALES ? 1 : 8, SCALE = Format::SCALE_BYTES, ZERO = Format::ZERO_BYTES;
        const u32 at = (strip * GROUPS + index) * PAIRS + pair % PAIRS;
        const u8* scales = base + lane_offset(SHAPE.scales_at + at * SCALE) + further * PAIRS * SCALE;
        const u8* zeros = base + lane_offset(SHAPE.zeros_at + at * ZERO) + further * PAIRS * ZERO;
        StoredGroup group = {};
        if constexpr (SCALE == 2) group.scales[0] = *reinterpret_cast<const u16*>(scales);
        else UNROLL for (int i = 0; i < SCALE / 4; ++i) group.scales[i] = reinterpret_cast<const u32*>(scales)[i];
        if constexpr (ZERO) group.zeros = ZERO == 1 ? *zeros : *reinterpret_cast<const u16*>(zeros);
        return group;
    }

    DEVICE Vec<float, 2> factors(u32 column) const {
        return load<float, 2>(base + lane_offset(SHAPE.factors_at + column * 4));
    }
    DEVICE float bias(u32 column) const { return load_item<Fp32>(base + SHAPE.biases_at, column); }

    // A lane's part of SEGMENT k of COLUMN_SETS strips. A wave is 8 pairs of columns x 4 lanes along k, which take
    // turns at runs of k. A run has one scale, and divides LONGEST_RUN.
    template <int COLUMN_SETS, int SEGMENT, int LONGEST_RUN>
    struct Fragment {
        static constexpr int K_LANES = 4, LANE_COLUMNS = 2 * COLUMN_SETS;
        static constexpr int RUN = gcd(gcd(GROUP, DEPTH), gcd(SEGMENT / K_LANES, LONGEST_RUN)), SPAN = RUN;
        static constexpr int STRIDE = K_LANES * RUN, RUNS = SEGMENT / STRIDE;
        static_assert(RUN % LINE == 0);

        Codes lines[RUNS][COLUMN_SETS][RUN / LINE];
        StoredGroup groups[RUNS][COLUMN_SETS];

        static DEVICE u32 k_lane() { return lane_id() / 8; }
        static DEVICE u32 column(int c) { return c / 2 * STRIP + lane_id() % 8 * 2 + c % 2; }
        static DEVICE float sum_along_k(float sum) { return sum_of_lanes<8, 16>(sum); }

        DEVICE Fragment(Tiled matrix, u32 first_column, u32 first_k) {
            constexpr bool WHOLE = DEPTH % SEGMENT == 0, ALIGNED = WHOLE && STRIDE % GROUP == 0;
            const u32 pair = lane_id() % 8, lane_k = first_k + k_lane() * RUN;
            UNROLL for (int run = 0; run < RUNS; ++run) {
                const u32 k = WHOLE ? lane_k + run * STRIDE : smaller<u32>(lane_k + run * STRIDE, DEPTH - RUN);
                const u32 index = GROUPS == 1 ? 0 : (ALIGNED ? lane_k : k) / GROUP;
                UNROLL for (int s = 0; s < COLUMN_SETS; ++s) {
                    const u32 strip = smaller<u32>(first_column / STRIP + s, STRIPS - 1);
                    groups[run][s] = matrix.group(strip, pair, index, ALIGNED && GROUPS > 1 ? run * STRIDE / GROUP : 0);
                    UNROLL for (int j = 0; j < RUN / LINE; ++j)
                        lines[run][s][j] =
                            matrix.codes(strip, pair, WHOLE ? lane_k : k, WHOLE * run * STRIDE + j * LINE);
                }
            }
        }

        // Octets count along this lane's own k.
        DEVICE const u32* octet(int i, int c) const {
            return lines[i * OCTET / RUN][c / 2][i % (RUN / OCTET) / 2].octet(c % 2, i % 2);
        }
        DEVICE Terms terms(int octet, int c) const { return Format::terms(groups[octet * OCTET / RUN][c / 2], c % 2); }
        static DEVICE float factor(Tiled matrix, u32 first_column, int c) {
            return matrix.factors(smaller<u32>(first_column / STRIP + c / 2, STRIPS - 1) * STRIP + column(0))[c % 2];
        }
    };

    // A lane's four columns, which are one pair from each of two strips. `Lanes` is the tile product.
    template <class Lanes>
    struct Columns {
        struct Line {
            Codes pairs[2];
            DEVICE const u32* octet(int c, int half) const { return pairs[c / 2].octet(c % 2, half); }
        };
        struct Group { StoredGroup pairs[2]; };

        Tiled matrix;
        u32 strips[2], pair;

        // The first column of a lane's pair j, counted from the wave's.
        static DEVICE u32 column(int j) { return 2 * (j * Lanes::COLUMN_LANES + Lanes::column_lane()); }

        DEVICE Columns(Tiled matrix, u32 wave_column) : matrix(matrix), pair(Lanes::column_lane() % 8) {
            UNROLL for (int j = 0; j < 2; ++j) {
                strips[j] = wave_column / STRIP + column(j) / STRIP;
                if (COLUMNS % GEMM_COLUMNS) strips[j] = smaller<u32>(strips[j], STRIPS - 1);
            }
        }

        DEVICE Line line(u32 k, int further_k) const {
            k += Lanes::k_lane() * LINE;
            return {matrix.codes(strips[0], pair, k, further_k), matrix.codes(strips[1], pair, k, further_k)};
        }
        DEVICE Group group(u32 index) const {
            return {matrix.group(strips[0], pair, index), matrix.group(strips[1], pair, index)};
        }
        DEVICE Terms terms(const Group& group, int c) const { return Format::terms(group.pairs[c / 2], c % 2); }
        DEVICE Vec<float, 2> factors(int j) const { return matrix.factors(strips[j] * STRIP + 2 * pair); }
    };
};
