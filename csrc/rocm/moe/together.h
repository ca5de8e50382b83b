// How the few tokens of a verifying step share the reading of an expert.
//
// A wave loads a segment of the weights once, and multiplies it by one row after another, each by the same code. So a
// row's bits do not depend on the others, and an expert that only one token chose costs what it would alone.
#pragma once

#include "core/gemv.h"
#include "hardware/early_loads.h"
#include "moe/routing.h"

// Up to 64 pairs, or tokens, one for each bit.
struct RowSet {
    u64 bits;

    static DEVICE RowSet below(u32 count) { return {(u64(1) << count) - 1}; }  // Of fewer than 64.
    DEVICE bool has(u32 row) const { return bits >> row & 1; }
    DEVICE u32 count() const { return count_bits(u32(bits)) + count_bits(u32(bits >> 32)); }
    DEVICE u32 first() const { return u32(bits) ? lowest_bit(u32(bits)) : WAVE + lowest_bit(u32(bits >> 32)); }
    DEVICE RowSet rest() const { return {bits & (bits - 1)}; }

    // All but the first `count`, which is at most MOST.
    template <int MOST>
    DEVICE RowSet after(u32 count) const {
        RowSet left = *this;
        UNROLL for (u32 i = 0; i < MOST; ++i) left.bits = i < count ? left.rest().bits : left.bits;
        return left;
    }
};

// The local expert of each of a step's pairs, of which there are at most PAIRS, in the lanes of every wave.
template <int PAIRS>
struct PairExperts {
    static constexpr int WORDS = ceil_div(PAIRS, WAVE);
    static_assert(WORDS <= 2);
    u32 experts[WORDS];

    // `find(pairs, experts)` looks some pairs up.
    template <class Find>
    DEVICE PairExperts(u32 count, Find find) {
        u32 pairs[WORDS];
        UNROLL for (int i = 0; i < WORDS; ++i) pairs[i] = smaller(i * WAVE + lane_id(), count - 1);
        find(pairs, experts);
        UNROLL for (int i = 0; i < WORDS; ++i) experts[i] = i * WAVE + lane_id() < count ? experts[i] : NO_EXPERT;
    }

    DEVICE u32 of(u32 pair) const {
        const u32 low = read_lane(experts[0], pair % WAVE), high = read_lane(experts[WORDS - 1], pair % WAVE);
        return pair < WAVE ? low : high;
    }
    template <class Test>
    DEVICE RowSet where(Test test) const {
        return {wave_vote(test(experts[0])) | (WORDS > 1 ? u64(wave_vote(test(experts[WORDS - 1]))) << 32 : 0)};
    }
    DEVICE RowSet with(u32 expert) const { return where([&](u32 own) { return own == expert; }); }
    DEVICE RowSet local() const { return where([](u32 own) { return own != NO_EXPERT; }); }
};

template <class Product> struct EncodingOf;
template <class Matrix, class Encoding, GemvTile TILE>
struct EncodingOf<Gemv<Matrix, Encoding, TILE>> { using Type = Encoding; };

// `Product` is a Gemv of one row, whose waves share K.
template <class Product>
struct Together {
    using Matrix = typename Product::Matrix;
    using Fragment = typename Product::Fragment;
    using Staged = typename Product::Staged;
    using Sums = typename Product::Sums;
    static constexpr int K_WAVES = Product::K_WAVES, SEGMENT = Product::SEGMENT, SEGMENTS = Product::SEGMENTS;
    static constexpr int LANE_COLUMNS = Product::LANE_COLUMNS, MOST = ceil_div(SEGMENTS, K_WAVES);
    static_assert(Product::ROWS == 1 && Product::TEAM == 1 && K_WAVES <= SEGMENTS);

    template <int ROWS>
    struct Lds {
        Staged staged[K_WAVES];
        SumShare<ROWS, Product::COLUMNS> shares[K_WAVES];
    };

    // Keeps the weights packed from one row to the next: unpacked, they would not fit the registers.
    static DEVICE void keep_packed(Fragment& fragment) {
        if constexpr (InRuns<Matrix>) {
            fragment.keep_packed();
        } else {
            UNROLL for (int i = 0; i < Staged::OCTETS / Fragment::K_LANES; ++i)
                UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                    UNROLL for (int word = 0; word < Matrix::Format::BITS / 4; ++word)
                        renew(const_cast<u32*>(fragment.octet(i, c))[word]);
        }
    }

    // One wave's work, for rows that are not none. `take(row, place, sums, fresh)` gets this lane's part of each
    // segment of each row, with the row's place in the set. `fresh` says that it is the wave's first segment.
    template <class InputOf, class Take>
    static DEVICE void multiply(Matrix matrix, u32 first_column, RowSet rows, InputOf input_of, Staged& staged,
                                u32 k_wave, Take take) {
        using Encoding = typename EncodingOf<Product>::Type;
        using Carrier = RowCarrier<decltype(input_of(0)), Encoding, 1, SEGMENT, SEGMENTS, WAVE>;
        float factors[LANE_COLUMNS];
        UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) factors[c] = Fragment::factor(matrix, first_column, c);

        u32 turn = k_wave;
        NO_UNROLL do {
            // Request the first row's segment and all of the weights, and stage that row while they fly.
            const u32 first_k = Product::template segment_at<MOST>(turn, 0, SEGMENTS, first_column) * SEGMENT;
            const auto stage = [&](u32 row, const Carrier& carrier) {
                u32 peaks[1] = {};
                carrier.deposit(input_of(row), staged, peaks);
                wave_barrier();  // Not at the loop's top, where lanes that stage nothing could run ahead to it.
            };
            RowSet left = rows;
            const Carrier carrier(input_of(left.first()), 1, first_k);
            Fragment fragment(matrix, first_column, first_k);
            keep_order();
            stage(left.first(), carrier);

            NO_UNROLL for (u32 place = 0;; ++place) {
                // Multiply the staged row, and give its sums their true size.
                Sums sums = {};
                float units[LANE_COLUMNS];
                if constexpr (Matrix::SCALED) Product::multiply_row(fragment, staged, sums);
                else Product::template multiply_rows<true>(fragment, staged, 1, sums, units);
                const float x_scale = Encoding::ROW_SCALED ? staged.x_scales[0][0] : 1;
                UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)
                    sums.of[0][c] = Product::template true_size<decltype(input_of(0))>(
                        sums.of[0][c], factors[c] * (1.0f / Encoding::GAIN), x_scale);
                take(left.first(), place, sums, turn == k_wave || MOST == 1);
                wave_barrier();

                // Stage the next.
                left = left.rest();
                if (!left.bits) break;
                keep_packed(fragment);
                stage(left.first(), Carrier(input_of(left.first()), 1, first_k));
            }
        } while (MOST > 1 && (turn += K_WAVES) < SEGMENTS);
    }

    // Joins a wave's lanes along k, and adds the sums to its share of a row.
    static DEVICE void add(const Sums& sums, bool fresh, float (&share)[Product::COLUMNS]) {
        float totals[LANE_COLUMNS];
        UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) totals[c] = Fragment::sum_along_k(sums.of[0][c]);
        if (Fragment::k_lane() == 0)
            UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) {
                float& total = share[Fragment::column(c)];
                total = fresh ? totals[c] : total + totals[c];
            }
    }

    // A whole workgroup's work on at most ROWS rows. The epilogue knows each by its place in the set.
    template <int ROWS, class InputOf, GemvEpilogue Epilogue>
    static DEVICE void run(Matrix matrix, u32 first_column, RowSet rows, InputOf input_of, const Epilogue& epilogue,
                           void* memory) {
        load_codebooks<Product::THREADS, Matrix>();
        auto& lds = *static_cast<Lds<ROWS>*>(memory);
        const u32 wave = K_WAVES > 1 ? wave_id() : 0;
        multiply(matrix, first_column, rows, input_of, lds.staged[wave], wave,
                 [&](u32, u32 place, const Sums& sums, bool fresh) { add(sums, fresh, lds.shares[wave].of[place]); });
        barrier();
        const OutputTile tile{.first_row = 0, .rows = rows.count(), .first_column = first_column};
        finish_shares<Product::THREADS>(lds.shares, tile, epilogue);
    }
};
