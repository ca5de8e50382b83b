// Carries a segment of the GEMV's rows from memory, through registers, into LDS, and encodes it on the way.
#pragma once

#include "core/encodings.h"

// Where the GEMV's rows come from. `request` starts the loads for eight k of one row, and `widen` later makes the
// values of what they brought. So an input can apply a norm, a gate or an activation as it is staged: its Octet
// carries whatever that takes, such as a second tensor's values or the row's factor. Past WIDTH an Octet is all
// zeros, which must widen to zeros.
//
// Type is one that holds the values exactly, and so Fp32 where they are computed. With Fp16, an Octet is a Line of
// the values themselves, which is staged without widening.
template <class T>
concept GemvInput = Element<typename T::Type> &&
    requires(const T input, const typename T::Octet octet, u32 row, u32 k, int further_k, float (&values)[OCTET]) {
        requires T::WIDTH % OCTET == 0;
        { input.request(row, k, further_k) } -> Same<typename T::Octet>;
        input.widen(octet, values);
    };

// Rows of WIDTH values as they are in memory, `stride` values apart.
template <Element Type_, int WIDTH_>
struct PlainRows {
    using Type = Type_;
    using Octet = Line<2 * Type::BYTES>;
    static constexpr int WIDTH = WIDTH_;

    const u8* first;
    u32 stride;

    DEVICE PlainRows from_row(u32 row) const { return {first + u64(row) * stride * Type::BYTES, stride}; }

    // `further_k` should be known when compiling: the instruction then takes it as it is.
    DEVICE Octet request(u32 row, u32 k, int further_k) const {
        return load_line<2 * Type::BYTES>(address(first, (row * stride + k) * Type::BYTES, further_k * Type::BYTES));
    }
    static DEVICE void widen(const Octet& octet, float (&values)[OCTET]) {
        UNROLL for (int i = 0; i < OCTET; ++i) values[i] = Type::item(octet.word, i);
    }
};

template <ActEncoding Encoding, int ROWS, int SEGMENT, int SUM_SPAN = 0>
struct StagedRows : InputSums<ROWS, SEGMENT, SUM_SPAN> {
    static constexpr int OCTETS = SEGMENT / OCTET, WORDS = 2 * Encoding::BYTES, PIECE = smaller(WORDS, 4);
    static constexpr int BLOCK = Encoding::BLOCK ? Encoding::BLOCK : SEGMENT;
    static constexpr int BANK_OCTETS = 32 / PIECE, GAP = 4 / PIECE;

    Vec<u32, PIECE> pieces[ROWS][WORDS / PIECE][OCTETS + ceil_div(OCTETS, BANK_OCTETS) * GAP];
    float x_scales[ROWS][SEGMENT / BLOCK];

    // A gap of 16 bytes after each 128 puts the lanes along k, which read a power of two apart, on different banks.
    // slot(a + b) = slot(a) + slot(b), where a and b have no bit in common.
    static CONSTEXPR u32 slot(u32 octet) { return octet + octet / BANK_OCTETS * GAP; }

    DEVICE Line<WORDS> read(u32 row, u32 slot) const {
        Line<WORDS> octet;
        UNROLL for (int i = 0; i < WORDS; ++i)
            octet.word[i] = load<u32, PIECE>(&pieces[row][i / PIECE][slot])[i % PIECE];
        return octet;
    }
    DEVICE void write(u32 row, u32 slot, const Line<WORDS>& octet) {
        UNROLL for (int i = 0; i < WORDS / PIECE; ++i) {
            Vec<u32, PIECE> piece;
            UNROLL for (int j = 0; j < PIECE; ++j) piece[j] = octet.word[i * PIECE + j];
            store(&pieces[row][i][slot], piece);
        }
    }
};

// The octets that one of THREADS threads carries. Past the Input's WIDTH they are zero, and past its
// last row they repeat that.
template <GemvInput Input, ActEncoding Encoding, int ROWS, int SEGMENT, int SEGMENTS, int THREADS>
struct RowCarrier {
    using Staged = StagedRows<Encoding, ROWS, SEGMENT>;
    static constexpr int ROW_LANES = larger(8, smaller(WAVE, THREADS / ROWS)), PASS_ROWS = THREADS / ROW_LANES;
    static constexpr int PASSES = ceil_div(ROWS, PASS_ROWS), ROUNDS = ceil_div(Staged::OCTETS, ROW_LANES);

    typename Input::Octet octets[PASSES][ROUNDS];

    static DEVICE u32 row(int pass) { return pass * PASS_ROWS + thread_id() % THREADS / ROW_LANES; }
    static DEVICE u32 octet(int round) { return round * ROW_LANES + thread_id() % ROW_LANES; }
    static DEVICE bool in_segment(int round) {
        return (round + 1) * ROW_LANES <= Staged::OCTETS || octet(round) < Staged::OCTETS;
    }

    DEVICE RowCarrier(const Input& input, u32 rows, u32 first_k) {
        UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            UNROLL for (int round = 0; round < ROUNDS; ++round) {
                const u32 k = first_k + octet(0) * OCTET, further_k = round * ROW_LANES * OCTET;
                octets[pass][round] = {};
                if (in_segment(round) && (Input::WIDTH == SEGMENTS * SEGMENT || k + further_k < Input::WIDTH))
                    octets[pass][round] = input.request(ROWS > 1 ? smaller(row(pass), rows - 1) : 0, k, further_k);
            }
        }
    }

    // `peaks` carries each row's size from one segment to the next, so that its x_scale never shrinks.
    template <int SUM_SPAN>
    DEVICE void deposit(const Input& input, StagedRows<Encoding, ROWS, SEGMENT, SUM_SPAN>& staged,
                        u32 (&peaks)[PASSES]) const {
        UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            Line<Staged::WORDS> encoded[ROUNDS];
            float x_scales[ROUNDS];
            encode(input, octets[pass], peaks[pass], encoded, x_scales);
            const u32 at = ROWS > 1 ? row(pass) : 0;
            UNROLL for (int round = 0; round < ROUNDS; ++round) {
                staged.template keep_sum<Encoding>(at, octet(round), encoded[round].word, in_segment(round));
                if (!in_segment(round)) continue;
                staged.write(at, Staged::slot(octet(0)) + Staged::slot(round * ROW_LANES), encoded[round]);
                const bool has_scale = Encoding::BLOCK || (Encoding::ROW_SCALED && round == 0);
                const u32 block = Encoding::BLOCK ? octet(round) / (Staged::BLOCK / OCTET) : 0;
                if (has_scale && octet(round) % (Staged::BLOCK / OCTET) == 0)
                    staged.x_scales[at][block] = x_scales[round];
            }
        }
    }

    // A row's x_scale is rounded up to every fourth power of two, so that it seldom changes.
    static DEVICE void encode(const Input& input, const typename Input::Octet (&from)[ROUNDS], u32& peak,
                              Line<Staged::WORDS> (&to)[ROUNDS], float (&x_scales)[ROUNDS]) {
        if constexpr (SAME<Encoding, ActFp16> && SAME<typename Input::Type, Fp16>) {
            // fp16 need only be lifted out of the subnormals, and one dot a pair bounds its peak by its norm.
            float squares = 0;
            UNROLL for (int i = 0; i < 4 * ROUNDS; ++i)
                squares = dot2(from[i / 4].word[i % 4], from[i / 4].word[i % 4], squares);
            peak = larger(peak, largest_of_lanes<ROW_LANES>(bits_as<u32>(squares)));
            const u32 lift = larger(0, smaller(10, 74 - 4 * int(peak >> 26)));  // It leaves the norm under 2^15.
            UNROLL for (int i = 0; i < 4 * ROUNDS; ++i)
                to[i / 4].word[i % 4] = multiply_fp16(from[i / 4].word[i % 4], repeat_fp16((15 + lift) << 10, 0));
            x_scales[0] = bits_as<float>((127 - lift) << 23);
        } else {
            float values[ROUNDS][OCTET];
            UNROLL for (int round = 0; round < ROUNDS; ++round) input.widen(from[round], values[round]);
            if constexpr (SAME<Encoding, ActFp32>) {
                UNROLL for (int i = 0; i < OCTET * ROUNDS; ++i)
                    to[i / OCTET].word[i % OCTET] = bits_as<u32>(values[i / OCTET][i % OCTET]);
            } else {
                if constexpr (Encoding::ROW_SCALED) {
                    UNROLL for (int round = 0; round < ROUNDS; ++round) peak = Encoding::peak_of(values[round], peak);
                    x_scales[0] = Encoding::scale_for(largest_of_lanes<ROW_LANES>(peak) | 3u << 23);
                }
                UNROLL for (int round = 0; round < ROUNDS; ++round) {
                    if constexpr (Encoding::BLOCK)
                        x_scales[round] = Encoding::scale_for(
                            largest_of_lanes<Encoding::BLOCK / OCTET>(Encoding::peak_of(values[round])));
                    const float x_scale = x_scales[Encoding::BLOCK ? round : 0];
                    Encoding::template encode<Input::Type::BYTES == 2>(values[round], x_scale, to[round].word);
                }
            }
        }
    }
};
