// The GEMM: a tile of rows times some columns of a matrix. Experts and dense layers share it.
//
// A weight is unpacked once, in registers, and multiplies every band of rows that the tile has. The next chunk of
// rows and weights is in flight meanwhile. Two policies do the rest: GemmRows and a GemmEpilogue.
#pragma once

#include "core/gemm_weights.h"

// A tile's `count` rows. IN_BLOCKS: their source was encoded in blocks. GAIN_AFTER_BIAS: a row's gain is for its
// result, not for its input.
template <class T>
concept GemmRows = requires(const T rows, u32 i) {
    { bool(T::IN_BLOCKS) };
    { bool(T::GAIN_AFTER_BIAS) };
    { u32(rows.count) };
    { rows.at(i) } -> Same<Row>;
};

// `finish` gets each slab of results, through a SlabReader of RUN columns, and `end` follows the last.
template <class T, class Tile, class Rows>
concept GemmEpilogue = requires(const T epilogue, const SlabReader<Tile, Tile::COLUMNS, false, T::RUN>& reader,
                                Slab<Tile>& slab, const RowTerms* row_terms, const Rows& rows, u32 first_column) {
    epilogue.finish(reader, slab, row_terms, rows.count);
    epilogue.template end<Tile>(first_column, rows);
};

template <class Matrix, class Tile>
struct Gemm {
    using Product = typename Tile::Product;
    using Encoding = typename Tile::Encoding;
    using Columns = typename Matrix::template Columns<Product>;  // Which four a lane has is the Layout's to say.
    static constexpr int MINIMUM_SPAN = minimum_span<Matrix>();
    using Chunk = StagedChunk<Tile, MINIMUM_SPAN>;
    using WeightChunk = ::WeightChunk<Matrix, Tile>;
    using BandSums = typename Product::template Sums<float>[4];
    using Weights = Line<4 * Encoding::BYTES>[4];
    static constexpr bool INT8 = Tile::INT8;
    static constexpr int GROUP = Matrix::GROUP, CHUNK = Tile::CHUNK, K_STEP = Tile::K_STEP, K_STEPS = Tile::K_STEPS;
    static constexpr int LANE_ROWS = Product::LANE_ROWS, CHUNKS = Matrix::DEPTH / CHUNK;
    // The k_steps that are unpacked together. In int8 they are a block, which is summed in integers and then scaled.
    static constexpr int BATCH = INT8 ? Tile::BLOCK / K_STEP : 1;
    static constexpr int GROUP_K_STEPS = GROUP_K_STEPS_OF<Matrix, Tile>;
    // A lane reads the int8 x_scales of this many rows at once, and keeps those of the next band.
    static constexpr int SCALE_ROWS = larger(LANE_ROWS, 4);
    static_assert(Matrix::DEPTH % CHUNK == 0 && (!Tile::SCALE_SUMS || GROUP % K_STEP == 0));
    static_assert(!INT8 || (Tile::BLOCK % K_STEP == 0 && CHUNK % Tile::BLOCK == 0 && GROUP % Tile::BLOCK == 0));

    union Lds {
        Chunk staged[2];
        Slab<Tile> slab;
    };
    // All of a workgroup's LDS but for codebooks.
    struct Memory {
        Lds lds;
        RowTerms row_terms[Tile::ROWS];
    };

    // With SCALE_SUMS, a column's sums are in `units` of the scale of the group that it has reached.
    struct Sums {
        BandSums bands[Tile::BANDS] = {};
        float units[4] = {1, 1, 1, 1};
    };

    // Takes the sums into the units of a group that begins.
    static DEVICE void change_units(const WeightChunk& weights, int k_step, bool first, u32 rows, Sums& sums) {
        float ratios[4];
        UNROLL for (int c = 0; c < 4; ++c) ratios[c] = change_unit(sums.units[c], weights.terms(k_step * K_STEP, c));
        if (!first) while_rows_last<Tile::BANDS, Tile::BAND>(rows, [&](int band) {
            UNROLL for (int c = 0; c < 4; ++c)
                UNROLL for (int i = 0; i < LANE_ROWS; ++i) sums.bands[band][c][i] *= ratios[c];
            settle(sums.bands[band]);
        });
    }

    // Adds what unpacking leaves out of the weights from k of the chunk: their minimum times the sum of their inputs.
    static DEVICE void add_minimums(const WeightChunk& weights, const Chunk& chunk, int k, u32 rows, Sums& sums) {
        const float* staged = chunk.x_sums[k / MINIMUM_SPAN];
        float x_sums[Tile::BANDS][LANE_ROWS], minimums[4];
        UNROLL for (int band = 0; band < Tile::BANDS; ++band)
            UNROLL for (int i = 0; i < LANE_ROWS; ++i) {
                const u32 row = band * Tile::BAND + Product::row(i);
                if constexpr (Product::COLUMN_LANES < WAVE) x_sums[band][i] = staged[row];
                else x_sums[band][i] = load<float, 4>(staged + row / 4 * 4)[row % 4];
            }
        UNROLL for (int c = 0; c < 4; ++c) minimums[c] = weights.terms(k, c).minimum * weights.terms(k, c).inverse;
        settle(minimums);
        settle(x_sums);
        while_rows_last<Tile::BANDS, Tile::BAND>(rows, [&](int band) {
            auto& of = sums.bands[band];
            UNROLL for (int c = 0; c < 4; ++c)
                UNROLL for (int i = 0; i < LANE_ROWS; ++i)
                    if (Matrix::has_minimum(c)) of[c][i] = multiply_add(minimums[c], x_sums[band][i], of[c][i]);
            settle(of);
        });
    }

    static DEVICE const u8* band_at(const Chunk& chunk, int band, int k_step) {
        return chunk.values + band * Tile::BAND * Tile::ROW_BYTES + k_step * K_STEP * Encoding::BYTES;
    }

    static DEVICE void multiply_band(const Weights (&weights)[BATCH], const float (&scales)[4], const Chunk& chunk,
                                     int band, int k_step, float (&row_scales)[SCALE_ROWS], BandSums& sums) {
        const u8* x = band_at(chunk, band, k_step);
        if constexpr (INT8) {
            const int held = band * LANE_ROWS % SCALE_ROWS;
            const float* x_scales = row_scales + held;
            const float* staged = chunk.x_scales[k_step / BATCH] + band * Tile::BAND;
            if (held == 0) UNROLL for (int i = 0; i < SCALE_ROWS; ++i)
                row_scales[i] = Product::COLUMN_LANES < WAVE ? staged[Product::row(i)] : load<float, 4>(staged)[i % 4];
            typename Product::template Sums<int> totals[4];
            UNROLL for (int c = 0; c < 4; ++c)
                UNROLL for (int i = 0; i < LANE_ROWS; ++i) totals[c][i] = INTEGER_BASE_BITS;
            UNROLL for (int b = 0; b < BATCH; ++b)
                Product::multiply(weights[b], x + b * K_STEP, Tile::ROW_BYTES, totals, b == 0);
            if (SCALE_ROWS > LANE_ROWS) settle(row_scales);
            UNROLL for (int i = 0; i < LANE_ROWS; ++i)
                UNROLL for (int c = 0; c < 4; ++c) {
                    const float total =
                        multiply_add(bits_as<float>(int(totals[c][i])), x_scales[i], -INTEGER_BASE * x_scales[i]);
                    sums[c][i] = multiply_add(total, scales[c], sums[c][i]);
                }
        } else {
            Product::multiply(weights[0], x, Tile::ROW_BYTES, sums, false);
        }
        settle(sums);
    }

    // Multiplies weights as they are stored. It is seldom needed, so it takes a word at a time, in little code.
    static DEVICE void multiply_in_fp32(Weights& stored, const Columns& columns, const Chunk& chunk, int k_step,
                                        u32 rows, Sums& sums) {
        NO_UNROLL for (u32 word = 0; word < 8; ++word) {
            float weights[4][2];
            UNROLL for (int c = 0; c < 4; ++c) {
                UNROLL for (int half = 0; half < 2; ++half)
                    weights[c][half] = columns.widened(stored[c].word[0], half, c);
                UNROLL for (int i = 0; i < 7; ++i) stored[c].word[i] = stored[c].word[i + 1];
            }
            while_rows_last<Tile::BANDS, Tile::BAND>(rows, [&](int band) {
                Product::multiply_word(weights, band_at(chunk, band, k_step), Tile::ROW_BYTES, word, sums.bands[band]);
                settle(sums.bands[band]);
            });
        }
    }

    // Columns of 16-bit weights often lie a power of two apart, so workgroups that all began on the same k would crowd
    // a few memory channels. Each 256 columns begin 256 bytes further on, whatever the tile, and wrap around.
    static DEVICE u32 k_of_chunk(u32 chunk, u32 first_column) {
        if (!Matrix::ROW_MAJOR) return chunk * CHUNK;
        const u32 k = chunk * CHUNK + first_column / 256 % larger(1, Matrix::DEPTH / 128) * 128;
        return k < Matrix::DEPTH ? k : k - Matrix::DEPTH;
    }

    // `more` says that another chunk follows, from `next_k`.
    template <bool IN_FP32, class Stager>
    static DEVICE void multiply_chunk(u32 chunk, bool more, u32 next_k, Stager& stager, WeightChunk& weights, u32 rows,
                                      Chunk (&staged)[2], Sums& sums) {
        // Stage this chunk's rows, and request the next one's. One barrier is enough: a wave that passes it knows
        // that all have finished with the other buffer.
        stager.deposit(staged[chunk % 2]);
        if (more || !Tile::PEELED) stager.request(next_k);
        keep_order();
        barrier();
        u32 offset = chunk % 2 * sizeof(Chunk);
        settle(offset);  // In a vector register once, not once a band.
        const auto& current = *reinterpret_cast<const Chunk*>(reinterpret_cast<const u8*>(staged) + offset);
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step += BATCH) {
            // Where a group begins, take the sums into its units.
            const u32 k = chunk * CHUNK + k_step * K_STEP;
            if (k_step % GROUP_K_STEPS == 0) weights.begin_group(k_step);
            if (Tile::SCALE_SUMS && k_step % GROUP_K_STEPS == 0 && k % GROUP == 0)
                change_units(weights, k_step, k == 0, rows, sums);

            // Where a span of minimums begins, add them. No unpacked weights take up registers now.
            if constexpr (MINIMUM_SPAN > 0)
                UNROLL for (int at = k_step * K_STEP; at < (k_step + 1) * K_STEP; at += LINE)
                    if (at % MINIMUM_SPAN == 0) add_minimums(weights, current, at, rows, sums);

            // Unpack the weights, and request the next chunk's into the registers that they leave.
            Weights unpacked[BATCH];
            float scales[4], row_scales[SCALE_ROWS];
            if constexpr (IN_FP32) weights.copy(k_step, unpacked[0]);
            else UNROLL for (int b = 0; b < BATCH; ++b) weights.unpack(k_step + b, unpacked[b]);
            if constexpr (INT8) {
                UNROLL for (int c = 0; c < 4; ++c) scales[c] = weights.terms(k_step * K_STEP, c).scale;
                settle(scales);
            }
            // The last chunk's runs are requested again: if the request could be skipped, the old ones would be kept.
            if (more || (InRuns<Matrix> && !Tile::PEELED))
                UNROLL for (int b = 0; b < BATCH; ++b) weights.request(next_k, k_step + b);
            keep_order();

            // Multiply every band that has rows.
            if constexpr (IN_FP32) {
                multiply_in_fp32(unpacked[0], weights.columns, current, k_step, rows, sums);
            } else {
                while_rows_last<Tile::BANDS, Tile::BAND>(rows, [&](int band) {
                    multiply_band(unpacked, scales, current, band, k_step, row_scales, sums.bands[band]);
                });
            }
        }
    }

    static DEVICE void write_slab(const Sums& sums, const float (&factors)[4], u32 first_row, Slab<Tile>& slab) {
        UNROLL for (int band = 0; band < Tile::BANDS; ++band) {
            if (first_row != band * Tile::BAND / Tile::SLAB * Tile::SLAB) continue;
            const auto& of = sums.bands[band];
            const auto write = [&](int i, int c, float first, float second) {
                store(slab.at(band * Tile::BAND % Tile::SLAB + Product::row(i),
                              wave_id() * Tile::WAVE_COLUMNS + Columns::column(c / 2)),
                      Vec<float, 2>{first * factors[c], second * factors[c + 1]});
            };
            if constexpr (requires { Product::join(of[0]); }) {
                UNROLL for (int c = 0; c < 4; c += 2) write(0, c, Product::join(of[c]), Product::join(of[c + 1]));
            } else {
                UNROLL for (int i = 0; i < LANE_ROWS; ++i)
                    UNROLL for (int c = 0; c < 4; c += 2) write(i, c, of[c][i], of[c + 1][i]);
            }
        }
    }

    template <bool IN_FP32, int OUTPUTS, bool HAS_BIAS, class Rows, class Bias, class Epilogue>
    static DEVICE void run_tile(const Columns& columns, u32 first_column, EncodedRows input, const Rows& rows,
                                Bias bias_of, const Epilogue& epilogue, Lds& lds, RowTerms* row_terms) {
        load_codebooks<Tile::THREADS, Matrix>();
        Stager<Tile, Matrix::DEPTH, Rows::IN_BLOCKS> stager(input, rows);
        const Row own = rows.at(smaller(thread_id(), rows.count - 1));
        const float x_scale = INT8 ? 1.0f / Encoding::GAIN : input.row_scales[own.source];

        // Request the first chunk, and only then wait for the rows' terms.
        WeightChunk weights{columns};
        stager.request(k_of_chunk(0, first_column));
        keep_order();
        UNROLL for (int k_step = 0; k_step < K_STEPS; ++k_step) {
            weights.request(k_of_chunk(0, first_column), k_step);
            keep_order();  // The loop's waits must also suit this order.
        }
        float terms[3] = {x_scale * own.gain, Rows::GAIN_AFTER_BIAS ? own.gain : 1, bits_as<float>(own.target)};
        settle(terms);
        if (thread_id() < Tile::ROWS) store(&row_terms[thread_id()], Vec<float, 4>{terms[0], terms[1], terms[2]});

        // Where a load may be skipped, the compiler must assume that it was, and so waits for all the earlier ones.
        Sums sums;
        NO_UNROLL for (u32 chunk = 0; chunk < CHUNKS - Tile::PEELED; ++chunk) {
            const bool more = Tile::PEELED || chunk + 1 < CHUNKS;
            const u32 next_k = k_of_chunk(chunk + more, first_column);
            multiply_chunk<IN_FP32>(chunk, more, next_k, stager, weights, rows.count, lds.staged, sums);
        }
        float factors[4];
        UNROLL for (int c = 0; c < 4; ++c) factors[c] = columns.factors(c / 2)[c % 2];
        if constexpr (Tile::PEELED)
            multiply_chunk<IN_FP32>(CHUNKS - 1, false, 0, stager, weights, rows.count, lds.staged, sums);

        UNROLL for (int c = 0; c < 4; ++c) factors[c] *= sums.units[c];
        const SlabReader<Tile, OUTPUTS, HAS_BIAS, Epilogue::RUN> reader(first_column, bias_of);
        NO_UNROLL for (u32 row = 0; row < rows.count; row += Tile::SLAB) {
            barrier();
            write_slab(sums, factors, row, lds.slab);
            barrier();
            epilogue.finish(reader, lds.slab, row_terms + row, rows.count - row);
        }
        epilogue.template end<Tile>(first_column, rows);
    }

    // `bias_of(column)` is asked only if HAS_BIAS, and only for the first OUTPUTS columns, which are those kept.
    template <int OUTPUTS, bool HAS_BIAS, GemmRows Rows, class Bias, GemmEpilogue<Tile, Rows> Epilogue>
    static DEVICE void run(Matrix matrix, u32 first_column, EncodedRows input, const Rows& rows, Bias bias_of,
                           const Epilogue& epilogue) {
        LDS Lds lds;
        LDS RowTerms row_terms[Tile::ROWS];
        run<OUTPUTS, HAS_BIAS>(matrix, first_column, input, rows, bias_of, epilogue, lds, row_terms);
    }

    // The same in the parts of a caller's Memory, which other GEMMs of its kernel may overlap.
    template <int OUTPUTS, bool HAS_BIAS, GemmRows Rows, class Bias, GemmEpilogue<Tile, Rows> Epilogue>
    static DEVICE void run(Matrix matrix, u32 first_column, EncodedRows input, const Rows& rows, Bias bias_of,
                           const Epilogue& epilogue, Lds& lds, RowTerms* row_terms) {
        const Columns columns(matrix, first_column + wave_id() * Tile::WAVE_COLUMNS);
        // Some 16-bit weights do not fit fp16: see weights/row_major_gemm.h.
        if constexpr (requires { matrix.needs_fp32(first_column); })
            if (matrix.needs_fp32(first_column))
                return run_tile<true, OUTPUTS, HAS_BIAS>(columns, first_column, input, rows, bias_of, epilogue, lds,
                                                         row_terms);
        run_tile<false, OUTPUTS, HAS_BIAS>(columns, first_column, input, rows, bias_of, epilogue, lds, row_terms);
    }
};
