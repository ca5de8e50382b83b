// The GEMV: a few rows times some columns of a matrix, which is streamed once. Experts and dense layers share it.
//
// A wave issues all of a segment's loads, helps to stage that segment of the rows while they fly, and multiplies.
// Weights are unpacked exactly, and scales are applied to fp32 sums. A row's bits do not depend on the other rows.
// Two policies do the rest: a GemvInput gives the rows, and a GemvEpilogue takes the sums.
#pragma once

#include "core/gemv_epilogue.h"
#include "core/gemv_staging.h"

struct GemvTile {
    int rows;         // At most. Those that a call lacks cost nothing.
    int column_sets;  // The Layout's sets of columns, in a wave.
    int segment;      // k that a wave loads at once.
    int batch;        // Octets that a lane unpacks before it goes through the rows.
    int team;         // Waves that share a segment's rows, each with its own columns.
    int k_waves;      // Waves that share their columns, and take turns at segments. This or `team` is 1.
};

template <class Matrix_, ActEncoding Encoding, GemvTile TILE>
struct Gemv {
    using Matrix = Matrix_;
    static constexpr int MINIMUM_SPAN = minimum_span<Matrix>();
    using Staged = StagedRows<Encoding, TILE.rows, TILE.segment, MINIMUM_SPAN>;
    using Fragment =
        typename Matrix::template Fragment<TILE.column_sets, TILE.segment, Encoding::BLOCK ? Encoding::BLOCK : 128>;
    static constexpr int ROWS = TILE.rows, SEGMENT = TILE.segment, SEGMENTS = ceil_div(Matrix::DEPTH, SEGMENT);
    static constexpr int TEAM = TILE.team, K_WAVES = TILE.k_waves, WAVES = TEAM * K_WAVES, THREADS = WAVES * WAVE;
    static constexpr int LANE_COLUMNS = Fragment::LANE_COLUMNS, WAVE_COLUMNS = LANE_COLUMNS * WAVE / Fragment::K_LANES;
    static constexpr int COLUMNS = TEAM * WAVE_COLUMNS;  // Of a workgroup.
    static_assert((TEAM == 1 || K_WAVES == 1) && (TEAM <= ROWS || TEAM == 1));

    // Left alone, NVIDIA's assembler starts on every run's terms at once: 162 registers for Q4_K's 80 words of weights.
    // This holds it to 128, where the weights leave enough of those.
    static constexpr int FRAGMENT_WORDS = sizeof(Fragment) / 4;
    static constexpr int RESIDENT = InRuns<Matrix> && FRAGMENT_WORDS > 64 && FRAGMENT_WORDS <= 96 ? 512 / THREADS : 0;

    struct Sums { float of[ROWS][LANE_COLUMNS]; };
    using Share = SumShare<ROWS, COLUMNS>;
    struct Lds {
        Staged staged[K_WAVES];
        Share shares[K_WAVES];
    };

    using Weights = u32[LANE_COLUMNS][Staged::WORDS];  // An octet of each column.
    static constexpr int SPAN = Fragment::SPAN / OCTET, BATCH = gcd(TILE.batch, SPAN);

    // The place in a staged row of this lane's octet i.
    static CONSTEXPR u32 octet_at(int i) {
        constexpr int RUN = Fragment::RUN / OCTET;
        return i / RUN * RUN * Fragment::K_LANES + i % RUN;
    }
    static DEVICE u32 lane_octet() { return Fragment::k_lane() * (Fragment::RUN / OCTET); }

    static DEVICE void unpack(const Fragment& fragment, int i, Weights& weights) {
        UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) {
            if constexpr (InRuns<Matrix>) {
                u32 pairs[4];
                fragment.unpack(i, c, pairs);
                Encoding::template from_pairs<Fp16>(pairs, weights[c]);
            } else {
                Encoding::template unpack<typename Matrix::Format>(fragment.octet(i, c), fragment.terms(i, c).zero,
                                                                   weights[c]);
            }
        }
    }

    // What unpacking leaves out of the weights, where a span of minimums begins at octet i.
    struct Minimums {
        float of[LANE_COLUMNS];

        static CONSTEXPR bool begin_at(int i) { return MINIMUM_SPAN && i % larger(1, MINIMUM_SPAN / OCTET) == 0; }

        // IN_UNITS gives them in units of their scale.
        template <bool IN_UNITS>
        DEVICE void find(const Fragment& fragment, int i) {
            if constexpr (MINIMUM_SPAN > 0)
                if (begin_at(i)) {
                    UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                        of[c] = fragment.terms(i, c).minimum * (IN_UNITS ? fragment.terms(i, c).inverse : 1);
                    if (IN_UNITS) settle(of);
                }
        }
        DEVICE void add(const Staged& staged, int row, int i, float (&sums)[LANE_COLUMNS]) const {
            if constexpr (MINIMUM_SPAN > 0)
                if (begin_at(i)) {
                    constexpr int EACH = MINIMUM_SPAN / OCTET;
                    const float x_sum = staged.x_sums[lane_octet() / EACH + octet_at(i) / EACH][row];
                    UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                        if (Matrix::has_minimum(c)) sums[c] = multiply_add(of[c], x_sum, sums[c]);
                }
        }
    };

    template <class Sum>
    static DEVICE void dot(const Weights& weights, const Staged& staged, int row, int i, Sum (&sums)[LANE_COLUMNS]) {
        const auto x = staged.read(row, Staged::slot(lane_octet()) + Staged::slot(octet_at(i)));
        UNROLL for (int word = 0; word < Staged::WORDS; ++word)
            UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                sums[c] = Encoding::dot(weights[c][word], x.word[word], sums[c]);
    }

    // One wave's work on one segment of one row: each span of k under one scale is summed by itself.
    static DEVICE void multiply_row(const Fragment& fragment, const Staged& staged, Sums& sums) {
        UNROLL for (int first = 0; first < Staged::OCTETS / Fragment::K_LANES; first += SPAN) {
            typename Encoding::Sum dots[LANE_COLUMNS] = {};
            UNROLL for (int i = first; i < first + SPAN; ++i) {
                Weights weights;
                unpack(fragment, i, weights);
                dot(weights, staged, 0, i, dots);
                Minimums minimums;
                minimums.template find<false>(fragment, i);
                minimums.add(staged, 0, i, sums.of[0]);
            }
            const u32 block = (lane_octet() + octet_at(first)) * OCTET / Staged::BLOCK;
            const float x_scale = Encoding::BLOCK ? staged.x_scales[0][block] : 1;
            UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                sums.of[0][c] = multiply_add(dots[c] * x_scale, fragment.terms(first, c).scale, sums.of[0][c]);
            // Else the compiler starts on the terms and look-ups of all runs at once, and can run out of registers.
            if (InRuns<Matrix> && (first + SPAN) * OCTET % RUN_K == 0) {
                settle(sums.of[0]);
                keep_order();
            }
        }
    }

    // The same for several rows, which have no registers for a second set of sums. So theirs are in `units` of the
    // span's scale. FRESH says that they are still zero.
    template <bool FRESH>
    static DEVICE void multiply_rows(const Fragment& fragment, const Staged& staged, u32 rows, Sums& sums,
                                     float (&units)[LANE_COLUMNS]) {
        static_assert(!Encoding::BLOCK);
        UNROLL for (int first = 0; first < Staged::OCTETS / Fragment::K_LANES; first += BATCH) {
            const bool rescales = Matrix::SCALED && first % SPAN == 0;
            float ratios[LANE_COLUMNS];
            if (rescales)
                UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                    ratios[c] = change_unit(units[c], fragment.terms(first, c));
            Weights weights[BATCH];
            UNROLL for (int b = 0; b < BATCH; ++b) unpack(fragment, first + b, weights[b]);
            if (ROWS > 1) settle(weights);
            Minimums minimums[BATCH];
            UNROLL for (int b = 0; b < BATCH; ++b) minimums[b].template find<true>(fragment, first + b);
            while_rows_last<ROWS, 1>(rows, [&](int row) {
                if (rescales && (first || !FRESH))
                    UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) sums.of[row][c] *= ratios[c];
                UNROLL for (int b = 0; b < BATCH; ++b) dot(weights[b], staged, row, first + b, sums.of[row]);
                UNROLL for (int b = 0; b < BATCH; ++b) minimums[b].add(staged, row, first + b, sums.of[row]);
                if (ROWS > 1) settle(sums.of[row]);
            });
        }
    }

    // Sums of scaled rows are in units of the row's x_scale, which lane r holds for row r. It seldom grows.
    static DEVICE void follow_scales(const Staged& staged, bool first, float& held, Sums& sums) {
        const float x_scale = staged.x_scales[lane_id() % ROWS][0];
        if (!first && wave_vote(x_scale != held)) {
            const float ratio = held * invert_power_of_two(x_scale);
            UNROLL for (int row = 0; row < ROWS; ++row)
                UNROLL for (float& sum : sums.of[row]) sum *= of_row(ratio, row);
            settle(sums.of);
        }
        held = x_scale;
    }
    static DEVICE float of_row(float value, int row) { return ROWS > 1 ? float_of_lane(value, row) : value; }

    // In tiny units a sum is huge, so an x_scale above 1 must come last. One below 1 had better come first, or weights
    // near the top of fp32's range would overflow. Only MXFP4's scales reach there, and fp16 rows have no other kind.
    template <class Input>
    static DEVICE float true_size(float sum, float factor, float x_scale) {
        if constexpr (!Encoding::ROW_SCALED) return sum * factor;
        else if constexpr (!ReachesFp32Limit<Matrix>) return sum * factor * x_scale;
        else if constexpr (SAME<typename Input::Type, Fp16> && SAME<Encoding, ActFp16>) return sum * x_scale * factor;
        else return sum * (x_scale < 1 ? x_scale : 1) * factor * (x_scale < 1 ? 1 : x_scale);
    }

    // Rows of 16-bit weights often lie a power of two apart, so workgroups that all began on the same k would crowd
    // a few memory channels. Where a workgroup's waves do not cover whole rows, its columns say where it begins.
    template <int MOST>
    static DEVICE u32 segment_at(u32 turn, u32 first, u32 end, u32 first_column) {
        if (!Matrix::ROW_MAJOR || K_WAVES > 1 || MOST == 1) return turn;
        const u32 segment = turn + smaller<u32>(first_column / COLUMNS % MOST, end - first - 1);
        return segment < end ? segment : segment - (end - first);
    }

    // This lane's part of input x matrix, for the wave's columns from `first_column`, over every K_WAVES-th segment
    // from `first` to before `end`. There are at most MOST of them. A team's waves call this together, and
    // the whole workgroup must have called `load_codebooks`.
    template <int MOST = ceil_div(SEGMENTS, K_WAVES), GemvInput Input>
    static DEVICE Sums multiply(Matrix matrix, u32 first_column, const Input& input, u32 rows, Staged& staged,
                                u32 first, u32 end = SEGMENTS) {
        using Carrier = RowCarrier<Input, Encoding, ROWS, SEGMENT, SEGMENTS, TEAM * WAVE>;
        static_assert(Input::WIDTH <= Matrix::DEPTH);
        const auto meet = [] { TEAM > 1 ? barrier() : wave_barrier(); };
        float factors[LANE_COLUMNS], units[LANE_COLUMNS], x_scale = 1;
        UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) {
            factors[c] = Fragment::factor(matrix, first_column, c);
            units[c] = 1;
        }

        Sums sums = {};
        if (ROWS > 1) settle(sums.of);
        u32 peaks[Carrier::PASSES] = {}, turn = first;
        if (K_WAVES <= SEGMENTS || turn < end) NO_UNROLL do {
            // Request the segment's rows, and then all of its weights.
            const u32 first_k = segment_at<MOST>(turn, first, end, first_column) * SEGMENT;
            const Carrier carrier(input, rows, first_k);
            const Fragment fragment(matrix, first_column, first_k);
            keep_order();

            // Stage the rows in LDS, while the weights are in flight.
            carrier.deposit(input, staged, peaks);
            meet();

            // Multiply, and leave LDS free for the next segment.
            if constexpr (Encoding::ROW_SCALED) follow_scales(staged, turn == first, x_scale, sums);
            if constexpr (ROWS == 1 && Matrix::SCALED) multiply_row(fragment, staged, sums);
            else multiply_rows<MOST == 1>(fragment, staged, rows, sums, units);
            meet();
        } while (MOST > 1 && (turn += K_WAVES) < end);

        // Give the sums their true size.
        UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) factors[c] *= units[c] * (1.0f / Encoding::GAIN);
        while_rows_last<ROWS, 1>(rows, [&](int row) {
            UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                sums.of[row][c] =
                    true_size<Input>(sums.of[row][c], factors[c], Encoding::ROW_SCALED ? of_row(x_scale, row) : 1);
            if (ROWS > 1) settle(sums.of[row]);
        });
        return sums;
    }

    // Joins a wave's lanes along k, into its columns of `share`.
    static DEVICE void publish(const Sums& sums, u32 rows, u32 wave_column, Share& share) {
        while_rows_last<ROWS, 1>(rows, [&](int row) {
            float totals[LANE_COLUMNS];
            UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) totals[c] = Fragment::sum_along_k(sums.of[row][c]);
            if (Fragment::k_lane() == 0)
                UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                    share.of[row][wave_column + Fragment::column(c)] = totals[c];
        });
    }

    // A whole workgroup's work on one tile, and on part `part` of PARTS of K. The input's row 0 is the tile's first.
    template <int PARTS = 1, GemvInput Input, GemvEpilogue Epilogue>
    static DEVICE void run(Matrix matrix, OutputTile tile, const Input& input, const Epilogue& epilogue, Lds& lds,
                           u32 part = 0) {
        constexpr int EACH = ceil_div(SEGMENTS, PARTS);
        static_assert(PARTS == 1 || (SEGMENTS - (PARTS - 1) * EACH >= K_WAVES));
        load_codebooks<THREADS, Matrix>();
        const u32 k_wave = K_WAVES > 1 ? wave_id() : 0, wave_column = TEAM > 1 ? wave_id() * WAVE_COLUMNS : 0;
        const u32 first = part * EACH + k_wave, end = smaller<u32>((part + 1) * EACH, SEGMENTS);
        const Sums sums = multiply<ceil_div(EACH, K_WAVES)>(matrix, tile.first_column + wave_column, input, tile.rows,
                                                            lds.staged[k_wave], first, end);
        publish(sums, tile.rows, wave_column, lds.shares[k_wave]);
        barrier();
        finish_shares<THREADS>(lds.shares, tile, epilogue);
    }
};
