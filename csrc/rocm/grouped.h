// The grouped kernel: a tile of rows that share an expert, times some columns of that expert's matrix.
//
// A weight is unpacked once, in registers, and multiplies every band of rows that the tile has. The next chunk of
// rows and weights is in flight meanwhile. What becomes of the sums is the epilogue's business.
#pragma once

#include "codes.h"
#include "staging.h"

// Steps that are unpacked together. In int8 they are a block, which is summed in integers and then scaled.
constexpr int BATCH = INT8 ? BLOCK / STEP : 1;
constexpr int GROUP_STEPS = larger(1, gcd(GROUP, CHUNK) / STEP);  // Steps that surely share their scales.
static_assert(!INT8 || (BLOCK % STEP == 0 && CHUNK % BLOCK == 0 && GROUP % BLOCK == 0));

// Calls work(band) for each band that has rows, and leaves at the first that has none.
template <int BAND = 0, class Work>
DEVICE void for_live_bands(u32 rows, Work work) {
    if constexpr (BAND < BANDS) {
        if (BAND > 0 && rows <= BAND * Tile::BAND) return;
        work(BAND);
        for_live_bands<BAND + 1>(rows, work);
    }
}

template <class Columns>
struct WeightChunk {
    const Columns& columns;
    typename Columns::Codes codes[STEPS];
    typename Columns::Group groups[STEPS / GROUP_STEPS];

    DEVICE void request(u32 chunk_k, int step) {
        const u32 k = chunk_k + step * STEP;
        codes[step] = columns.codes(chunk_k, step * STEP);
        if ((step + 1) % GROUP_STEPS) return;  // The old scales are still in use.
        groups[step / GROUP_STEPS] = columns.group((GROUP % STEP ? k + Tile::k_lane() * LINE : k) / GROUP);
    }

    DEVICE void unpack(int step, Line<LINE_WORDS> (&lines)[4], float (&scales)[4]) const {
        const auto& group = groups[step / GROUP_STEPS];
        UNROLL for (int c = 0; c < 4; ++c) {
            const u32 zero = HAS_ZEROS ? columns.zero(group, c) : 8;
            scales[c] = columns.scale(group, c);
            UNROLL for (int half = 0; half < 2; ++half) {
                u32* words = lines[c].word + half * LINE_WORDS / 2;
                if (INT8) dequantize_int8(codes[step].word(c, half), zero, words);
                else dequantize_fp16(codes[step].word(c, half), zero, columns.scale_pair(group, c), words);
            }
        }
    }
};

// A lane reads the int8 steps of this many rows at once, and keeps those of the next band in `row_steps`.
constexpr int STEP_ROWS = larger(Tile::LANE_ROWS, 4);

DEVICE void multiply_band(const Line<LINE_WORDS> (&weights)[BATCH][4], const float (&scales)[4],
                          const StagedChunk& chunk, int band, int step, float (&row_steps)[STEP_ROWS],
                          Tile::Sums<float> (&sums)[4]) {
    const u8* x = chunk.values + band * Tile::BAND * ROW_BYTES + step * STEP * VALUE_BYTES;
#if INT8
    const int held = band * Tile::LANE_ROWS % STEP_ROWS;
    const float* steps = row_steps + held;
    const float* staged = chunk.steps[step / BATCH] + band * Tile::BAND;
    if (held == 0) UNROLL for (int i = 0; i < STEP_ROWS; ++i)
        row_steps[i] = MATRIX ? staged[Tile::row(i)] : load<float, 4>(staged)[i];
    Tile::Sums<int> totals[4];
    UNROLL for (int c = 0; c < 4; ++c)
        UNROLL for (int i = 0; i < Tile::LANE_ROWS; ++i) totals[c][i] = INTEGER_BASE_BITS;
    UNROLL for (int b = 0; b < BATCH; ++b) Tile::multiply(weights[b], x + b * STEP, ROW_BYTES, totals, b == 0);
    if (STEP_ROWS > Tile::LANE_ROWS) settle(row_steps);
    UNROLL for (int i = 0; i < Tile::LANE_ROWS; ++i)
        UNROLL for (int c = 0; c < 4; ++c) {
            const float total = multiply_add(bits_as<float>(int(totals[c][i])), steps[i], -INTEGER_BASE * steps[i]);
            sums[c][i] = multiply_add(total, scales[c], sums[c][i]);
        }
#else
    Tile::multiply(weights[0], x, ROW_BYTES, sums, false);
#endif
    settle(sums);
}

template <bool GATHER, class Columns>
DEVICE void multiply_tile(Stager<GATHER> stager, const Columns& columns, u32 rows, StagedChunk (&staged)[2],
                          Sums& sums) {
    WeightChunk<Columns> weights{columns};
    stager.request(0);
    UNROLL for (int step = 0; step < STEPS; ++step) weights.request(0, step);

    NO_UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
        const bool more = chunk + 1 < CHUNKS;
        const u32 next_k = (chunk + more) * CHUNK;
        // One barrier is enough: a wave that passes it knows that all have finished with the other buffer.
        stager.deposit(staged[chunk % 2]);
        stager.request(next_k);
        keep_order();
        barrier();
        u32 offset = chunk % 2 * sizeof(StagedChunk);
        settle(offset);  // In a vector register once, not once a band.
        const auto& current = *reinterpret_cast<const StagedChunk*>(reinterpret_cast<const u8*>(staged) + offset);
        UNROLL for (int step = 0; step < STEPS; step += BATCH) {
            Line<LINE_WORDS> lines[BATCH][4];
            float scales[4], row_steps[STEP_ROWS];
            UNROLL for (int b = 0; b < BATCH; ++b) weights.unpack(step + b, lines[b], scales);
            UNROLL for (int b = 0; b < BATCH; ++b) UNROLL for (int c = 0; c < 4; ++c) settle(lines[b][c]);
            if (INT8) settle(scales);
            if (more) UNROLL for (int b = 0; b < BATCH; ++b) weights.request(next_k, step + b);
            keep_order();
            for_live_bands(rows, [&](int band) {
                multiply_band(lines, scales, current, band, step, row_steps, sums[band]);
            });
        }
    }
}

// The sums leave through LDS, a slab of rows at a time. So an epilogue sees whole rows whatever the tile product,
// and its stores are wide.
constexpr int SLAB = larger(Tile::BAND, 4);
static_assert(ROWS % SLAB == 0);

struct alignas(16) Slab {
    float rows[SLAB][WORKGROUP_COLUMNS / 32 * 36];  // Padded against bank conflicts.
    DEVICE float* at(u32 row, u32 column) { return &rows[row][column + column / 32 * 4]; }
};

// result = sum * gain + bias * bias_gain
struct alignas(16) RowTerms {
    float gain, bias_gain;
    u32 target;
};

template <class Columns>
DEVICE void write_slab(const Sums& sums, const Vec<float, 2> (&factors)[2], u32 first_row, Slab& slab) {
    UNROLL for (int band = 0; band < BANDS; ++band) {
        if (first_row != band * Tile::BAND / SLAB * SLAB) continue;
        UNROLL for (int i = 0; i < Tile::LANE_ROWS; ++i)
            UNROLL for (int j = 0; j < 2; ++j)
                store(slab.at(band * Tile::BAND % SLAB + Tile::row(i), wave_id() * WAVE_COLUMNS + Columns::column(j)),
                      Vec<float, 2>{sums[band][2 * j][i] * factors[j][0], sums[band][2 * j + 1][i] * factors[j][1]});
    }
}

// With `weighted`, router weights scale the rows: before the bias if they are the layer's input, else after it.
template <bool GATHER, class Columns, class Epilogue>
DEVICE void grouped(RowTile tile, const SortedRow* sorted, EncodedRows input, const Columns& columns, bool weighted,
                    Epilogue epilogue) {
    LDS union {
        StagedChunk staged[2];
        Slab slab;
    } lds;
    LDS RowTerms row_terms[ROWS];
    static_assert(ROWS <= THREADS);
    const Stager<GATHER> stager(input, sorted, tile);
    if (thread_id() < ROWS) {
        const u32 index = tile.first + smaller(thread_id(), tile.rows - 1);
        const SortedRow row = sorted[index];
        const float weight = weighted ? row.weight : 1;
        const float step = INT8 ? 1.0f / INT8_GAIN : input.row_steps[GATHER ? row.source : index];
        store(&row_terms[thread_id()], Vec<float, 4>{step * weight, GATHER ? 1 : weight, bits_as<float>(row.target)});
    }

    Sums sums = {};
    multiply_tile(stager, columns, tile.rows, lds.staged, sums);

    const Vec<float, 2> factors[2] = {columns.factors(0), columns.factors(1)};
    epilogue.begin();
    NO_UNROLL for (u32 row = 0; row < tile.rows; row += SLAB) {
        barrier();
        write_slab<Columns>(sums, factors, row, lds.slab);
        barrier();
        epilogue.finish(lds.slab, row_terms + row, tile.first + row, tile.rows - row);
    }
}

// A thread's part of a slab: the same RUN columns of every PASS_ROWS-th row.
template <int RUN>
struct SlabReader {
    static constexpr int ROW_THREADS = WORKGROUP_COLUMNS / RUN;
    static constexpr int PASS_ROWS = THREADS / ROW_THREADS;
    static constexpr int PASSES = SLAB / PASS_ROWS;
    static_assert(SLAB % PASS_ROWS == 0);
    float biases[RUN];

    static DEVICE u32 column() { return thread_id() % ROW_THREADS * RUN; }
    static DEVICE u32 row(int pass) { return pass * PASS_ROWS + (PASS_ROWS > 1 ? thread_id() / ROW_THREADS : 0); }
    static DEVICE bool in_matrix(u32 first_column) {
        return COLUMNS % WORKGROUP_COLUMNS == 0 || first_column + column() < COLUMNS;
    }

    DEVICE void load_biases(const float* all, u32 first_column) {
        if (!HAS_BIAS) return;
        UNROLL for (int i = 0; i < RUN; ++i) biases[i] = all[smaller<u32>(first_column + column(), COLUMNS - RUN) + i];
    }

    // Returns the row's target.
    DEVICE u32 read(Slab& slab, const RowTerms* row_terms, int pass, float* results) const {
        const RowTerms terms = row_terms[row(pass)];
        UNROLL for (int i = 0; i < RUN; i += 4) {
            const auto sums = load<float, 4>(slab.at(row(pass), column()) + i);
            UNROLL for (int j = 0; j < 4; ++j)
                results[i + j] = HAS_BIAS ? multiply_add(sums[j], terms.gain, biases[i + j] * terms.bias_gain)
                                          : sums[j] * terms.gain;
        }
        return terms.target;
    }
};
