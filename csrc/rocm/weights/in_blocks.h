// The Layout of GGUF's types, as weights/block_layout.py packs and draws it. Even and odd columns may differ in type.
//
// A wave's lanes divide the work as in tiled.h, but each takes whole runs of 32 k. So this Layout unpacks, where that
// one gives codes, and its terms are BlockTerms. A column has no factor.
#pragma once

#include "hardware/early_loads.h"
#include "weights/block_formats.h"

struct BlocksShape {
    u32 columns, depth, block;  // `block` k share a scale that lies apart from the runs.
    bool has_bias;
    u32 biases_at, bytes;  // Of one matrix.
};

template <class Even, class Odd, BlocksShape SHAPE>
struct InBlocks {
    static constexpr int COLUMNS = SHAPE.columns, DEPTH = SHAPE.depth, BLOCK = SHAPE.block;
    static constexpr bool ROW_MAJOR = false, SCALED = true, HAS_BIAS = SHAPE.has_bias;
    static constexpr int STRIP = 16, STRIPS = COLUMNS / STRIP, ROW_RUNS = DEPTH / RUN_K, BLOCKS = DEPTH / BLOCK;
    // The k that share a scale, and a minimum, in every column.
    static constexpr int GROUP = gcd(BLOCK, gcd(Even::SCALE_SPAN, Odd::SCALE_SPAN));
    static constexpr int MINIMUM_SPAN = gcd(Even::MINIMUM_SPAN, Odd::MINIMUM_SPAN);
    static constexpr bool HAS_CODEBOOKS =
        !SAME<typename Even::Codebook, NoCodebook> || !SAME<typename Odd::Codebook, NoCodebook>;

    // A pair of runs is whole words, and up to two more bytes. Each width of load has its own plane.
    static constexpr int EVEN_WORDS = Even::RUN_BYTES / 4, ODD_WORDS = Odd::RUN_BYTES / 4;
    static constexpr int TAILS = Even::RUN_BYTES % 4 + Odd::RUN_BYTES % 4, NARROW = TAILS > 2 ? 0 : TAILS;
    static constexpr int WORDS = EVEN_WORDS + ODD_WORDS + (TAILS > 2), WIDE_LOADS = WORDS / 4;
    static constexpr int SCALE_BYTES = larger(Even::BLOCK_BYTES, Odd::BLOCK_BYTES);
    static constexpr u32 PAIR_RUNS = COLUMNS / 2 * ROW_RUNS, SCALES_AT = PAIR_RUNS * (4 * WORDS + NARROW);
    static_assert(DEPTH % BLOCK == 0 && SCALES_AT + u32(COLUMNS) * BLOCKS * SCALE_BYTES == SHAPE.biases_at);

    const u8* base;

    DEVICE InBlocks(const u8* weights, u32 expert = 0) : base(weights + u64(expert) * SHAPE.bytes) {}

    template <int THREADS>
    static DEVICE void copy_codebooks() {
        copy_codebook<THREADS, typename Even::Codebook>();
        if constexpr (!SAME<typename Even::Codebook, typename Odd::Codebook>)
            copy_codebook<THREADS, typename Odd::Codebook>();
    }

    static CONSTEXPR bool has_minimum(int c) { return c % 2 ? Odd::MINIMUM_SPAN : Even::MINIMUM_SPAN; }

    struct Scales { u32 word[2]; };

    // A run of two neighbouring columns.
    struct Pair {
        u32 word[WORDS + 1];

        DEVICE StoredRun run(const Scales& scales, int odd) const {
            StoredRun run = {};
            const int words = odd ? ODD_WORDS : EVEN_WORDS;
            UNROLL for (int i = 0; i < larger(EVEN_WORDS, ODD_WORDS); ++i)
                if (i < words) run.word[i] = word[odd * EVEN_WORDS + i];
            if (TAILS) run.word[words] = word[EVEN_WORDS + ODD_WORDS] >> odd * (Even::RUN_BYTES % 4) * 8;
            run.block = SCALE_BYTES == 4 ? scales.word[odd] : scales.word[0] >> 16 * odd;
            return run;
        }
        DEVICE void unpack(const Scales& scales, int odd, int octet, u32* pairs) const {
            if (odd) Odd::unpack(run(scales, 1), octet, pairs);
            else Even::unpack(run(scales, 0), octet, pairs);
        }
        DEVICE BlockTerms terms(const Scales& scales, int odd, int line) const {
            return odd ? Odd::terms(run(scales, 1), line) : Even::terms(run(scales, 0), line);
        }
    };

    // Loads BYTES for each pair of columns, from the plane at `plane_at`. `further` should be known when compiling.
    template <int BYTES>
    DEVICE void read(u32 plane_at, u32 index, int further, u32 pair, u32* words) const {
        const u32 offset = (index * 8 + pair) * BYTES;
        const u8* from = address(base, plane_at ? lane_offset(plane_at + offset) : offset, further * 8 * BYTES);
        if constexpr (BYTES == 1) *words = *from;
        else if constexpr (BYTES == 2) *words = *reinterpret_cast<const u16*>(from);
        else if constexpr (BYTES == 4) *words = *reinterpret_cast<const u32*>(from);
        else {
            const auto loaded = load<u32, BYTES / 4>(from);
            UNROLL for (int i = 0; i < BYTES / 4; ++i) words[i] = loaded[i];
        }
    }

    // What a run's terms need comes first, since loads return in order.
    DEVICE Pair pair_at(u32 strip, u32 pair, u32 run, int further) const {
        const u32 index = strip * ROW_RUNS + run;
        const auto plane_at = [](int word) { return PAIR_RUNS * 4 * word; };
        Pair both = {};
        if constexpr (NARROW > 0) read<NARROW>(plane_at(WORDS), index, further, pair, both.word + WORDS);
        if constexpr (WORDS % 2) read<4>(plane_at(WORDS - 1), index, further, pair, both.word + WORDS - 1);
        if constexpr (WORDS % 4 >= 2)
            read<8>(plane_at(4 * WIDE_LOADS), index, further, pair, both.word + 4 * WIDE_LOADS);
        UNROLL for (int i = 0; i < WIDE_LOADS; ++i)
            read<16>(0, index * WIDE_LOADS, further * WIDE_LOADS + i, pair, both.word + 4 * i);
        return both;
    }
    DEVICE Scales scales_at(u32 strip, u32 pair, u32 block, int further) const {
        Scales scales = {};
        if constexpr (SCALE_BYTES > 0)
            read<2 * SCALE_BYTES>(SCALES_AT, strip * BLOCKS + block, further, pair, scales.word);
        return scales;
    }

    DEVICE float bias(u32 column) const { return load_item<Fp32>(base + SHAPE.biases_at, column); }

    // The weights of one column, from a k that begins a run.
    DEVICE void values(u32 column, u32 k, float (&weights)[RUN_K]) const {
        const u32 strip = column / STRIP, pair = column % STRIP / 2;
        const Scales scales = scales_at(strip, pair, k / BLOCK, 0);
        const Pair both = pair_at(strip, pair, k / RUN_K, 0);
        UNROLL for (int odd = 0; odd < 2; ++odd)
            if (odd == 0 || column % 2)
                UNROLL for (int octet = 0; octet < RUN_K / OCTET; ++octet) {
                    u32 pairs[4];
                    both.unpack(scales, odd, octet, pairs);
                    const BlockTerms terms = both.terms(scales, odd, octet / 2);
                    UNROLL for (int i = 0; i < OCTET; ++i)
                        weights[octet * OCTET + i] = multiply_add(Fp16::item(pairs, i), terms.scale, terms.minimum);
                }
    }

    // A lane's part of SEGMENT k of COLUMN_SETS strips. A wave is 8 pairs of columns x 4 lanes along k.
    template <int COLUMN_SETS, int SEGMENT, int>
    struct Fragment {
        static constexpr int K_LANES = 4, LANE_COLUMNS = 2 * COLUMN_SETS, RUN = RUN_K, STRIDE = K_LANES * RUN;
        static constexpr int RUNS = SEGMENT / STRIDE, OCTETS = RUN / OCTET;
        // So many of a lane's runs lie in one block, whose scales it loads once.
        static constexpr int SHARING = larger(1, gcd(BLOCK, SEGMENT) / STRIDE);
        static constexpr int SPAN = GROUP == BLOCK ? SHARING * RUN : smaller(GROUP, RUN);
        static_assert(SEGMENT % STRIDE == 0);

        Pair pairs[RUNS][COLUMN_SETS];
        Scales scales[RUNS / SHARING][COLUMN_SETS];

        static DEVICE u32 k_lane() { return lane_id() / 8; }
        static DEVICE u32 column(int c) { return c / 2 * STRIP + lane_id() % 8 * 2 + c % 2; }
        static DEVICE float sum_along_k(float sum) { return sum_of_lanes<8, 16>(sum); }

        // Past DEPTH the rows are zero, so the last run serves again.
        DEVICE Fragment(InBlocks matrix, u32 first_column, u32 first_k) {
            const u32 pair = lane_id() % 8, lane_k = first_k + k_lane() * RUN;
            UNROLL for (int run = 0; run < RUNS; ++run) {
                const bool inside = DEPTH % SEGMENT == 0 || (run + 1) * STRIDE <= DEPTH % SEGMENT;
                const bool aligned = inside && SHARING * STRIDE % BLOCK == 0;
                const u32 k = smaller<u32>(lane_k + run * STRIDE, DEPTH - RUN);
                UNROLL for (int s = 0; s < COLUMN_SETS; ++s) {
                    const u32 strip = smaller<u32>(first_column / STRIP + s, STRIPS - 1);
                    const u32 block = (aligned ? lane_k : k) / BLOCK;
                    if (run % SHARING == 0)
                        scales[run / SHARING][s] = matrix.scales_at(strip, pair, block, aligned * run * STRIDE / BLOCK);
                    pairs[run][s] = matrix.pair_at(strip, pair, (inside ? lane_k : k) / RUN, inside * run * K_LANES);
                }
            }
        }

        // Octets count along this lane's own k.
        DEVICE void unpack(int i, int c, u32* unpacked) const {
            pairs[i / OCTETS][c / 2].unpack(scales[i / OCTETS / SHARING][c / 2], c % 2, i % OCTETS, unpacked);
        }
        DEVICE BlockTerms terms(int i, int c) const {
            return pairs[i / OCTETS][c / 2].terms(scales[i / OCTETS / SHARING][c / 2], c % 2, i % OCTETS / 2);
        }
        static DEVICE float factor(InBlocks, u32, int) { return 1; }

        DEVICE void keep_packed() {
            UNROLL for (int run = 0; run < RUNS; ++run)
                UNROLL for (int s = 0; s < COLUMN_SETS; ++s)
                    UNROLL for (int i = 0; i < WORDS + (NARROW > 0); ++i) renew(pairs[run][s].word[i]);
        }
    };

    // A lane's four columns, which are one pair from each of two strips. `Lanes` is the tile product.
    template <class Lanes>
    struct Columns {
        struct Run {
            Scales scales[2];
            Pair pairs[2];
            DEVICE void unpack(int c, int octet, u32* unpacked) const {
                pairs[c / 2].unpack(scales[c / 2], c % 2, octet, unpacked);
            }
            DEVICE BlockTerms terms(int c, int line) const { return pairs[c / 2].terms(scales[c / 2], c % 2, line); }
        };

        InBlocks matrix;
        u32 strips[2], pair;

        // The first column of a lane's pair j, counted from the wave's.
        static DEVICE u32 column(int j) { return 2 * (j * Lanes::COLUMN_LANES + Lanes::column_lane()); }

        DEVICE Columns(InBlocks matrix, u32 wave_column) : matrix(matrix), pair(Lanes::column_lane() % 8) {
            UNROLL for (int j = 0; j < 2; ++j) {
                strips[j] = wave_column / STRIP + column(0) / STRIP + j * (2 * Lanes::COLUMN_LANES / STRIP);
                if (COLUMNS % GEMM_COLUMNS) strips[j] = smaller<u32>(strips[j], STRIPS - 1);
            }
        }

        DEVICE Run run(u32 k, int further_k) const {
            Run run;
            UNROLL for (int j = 0; j < 2; ++j) {
                run.scales[j] = matrix.scales_at(strips[j], pair, (k + further_k) / BLOCK, 0);
                run.pairs[j] = matrix.pair_at(strips[j], pair, k / RUN_K, further_k / RUN_K);
            }
            return run;
        }
        DEVICE Vec<float, 2> factors(int) const { return {1, 1}; }
    };
};
