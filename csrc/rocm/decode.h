// One row times WIDE strips of one expert's matrix, streamed once. WAVES waves share K, a SEGMENT at a time.
//
// A wave is 8 column pairs x 4 spans of k. It issues all of a segment's loads, encodes the segment of the row into
// its own LDS while they fly, and feeds the codes to the dots as they are. Once a span, in fp32, it takes the codes'
// base and zero point out and applies the scale. Spans are short because the base costs the sum 7 bits.
#pragma once

#include "codes.h"
#include "encode.h"
#include "packed.h"

constexpr int SPAN = gcd(GROUP, 32);
constexpr int SPAN_LINES = SPAN / LINE;
constexpr int SEGMENT_LINES = SEGMENT / LINE;
constexpr int LANE_SPANS = SEGMENT / SPAN / 4;
constexpr int ROUNDS = ceil_div(SEGMENT_LINES, WAVE);  // A lane encodes one line a round.
constexpr int SEGMENTS = ceil_div(DEPTH, SEGMENT);
constexpr int TERMS = HAS_ZEROS ? 4 : 2;

struct EncodedSegment {
    Vec<u32, 4> pieces[LINE_WORDS / 4][SEGMENT_LINES];
    // A span's sum over (code - zero) * x is dots * terms[0] + terms[1] + zero * terms[2].
    Vec<float, TERMS> terms[SEGMENT / SPAN];
};

template <class Input>
struct RowSegment {
    Line<LINE * Input::BYTES / 4> lines[ROUNDS];

    DEVICE RowSegment(const u8* row, u32 first_line) {
        UNROLL for (int round = 0; round < ROUNDS; ++round) {
            const u32 line = smaller<u32>(round * WAVE + lane_id(), SEGMENT_LINES - 1);
            lines[round] = {};
            if (WIDTH == SEGMENTS * SEGMENT || first_line + line < WIDTH / LINE)
                lines[round] = load_line<LINE * Input::BYTES / 4>(row + (first_line + line) * (LINE * Input::BYTES));
        }
    }

    DEVICE void encode_into(EncodedSegment& segment) const {
        UNROLL for (int round = 0; round < ROUNDS; ++round) {
            float values[LINE];
            UNROLL for (int i = 0; i < LINE; ++i) values[i] = Input::item(lines[round].word, i);
            const float step = step_for(largest_of_lanes<SPAN_LINES>(peak_of(values)));
            u32 words[LINE_WORDS];
            encode<Input::BYTES == 2>(values, step, words);
            const auto terms = span_terms(words, step);

            const u32 line = round * WAVE + lane_id();
            if (line >= SEGMENT_LINES) continue;
            UNROLL for (int i = 0; i < LINE_WORDS; i += 4)
                store(&segment.pieces[i / 4][line], Vec<u32, 4>{words[i], words[i + 1], words[i + 2], words[i + 3]});
            if (line % SPAN_LINES == 0) store(&segment.terms[line / SPAN_LINES], terms);
        }
    }

    static DEVICE float span_total(float sum) { return SPAN_LINES == 2 ? sum + lane_xor<1>(sum) : sum; }

    // The base is summed by the same dots as the codes, so that if they truncate, the two biases cancel.
    static DEVICE Vec<float, TERMS> span_terms(const u32 (&words)[LINE_WORDS], float step) {
        float base = 0, sum = 0;
        if constexpr (INT8) {
            int total = 0;
            UNROLL for (int i = 0; i < LINE_WORDS; ++i) total = dot4(0x01010101, words[i], total);
            sum = total;
            base = HAS_ZEROS ? 0 : 8 * sum;
        } else {
            UNROLL for (int i = 0; i < LINE_WORDS; ++i) {
                base = dot2(code_base(i) + (HAS_ZEROS ? 0 : 8) * code_unit(i), words[i], base);
                sum = dot2(0x3c003c00, words[i], sum);
            }
        }
        Vec<float, TERMS> terms = {step, span_total(base) * -step};
        if constexpr (HAS_ZEROS) terms[2] = span_total(sum) * -step;
        return terms;
    }
};

struct WeightSegment {
    Vec<u32, 4> codes[LANE_SPANS][WIDE][SPAN_LINES];
    u32 scales[LANE_SPANS][WIDE], zeros[LANE_SPANS][WIDE];

    DEVICE WeightSegment(PackedMatrix matrix, u32 strip, u32 first_k) {
        constexpr int STRIDE = 4 * SPAN;  // Between a lane's spans.
        constexpr bool WHOLE = DEPTH % SEGMENT == 0;
        constexpr bool ALIGNED = WHOLE && (STRIDE % GROUP == 0 || (SEGMENTS == 1 && GROUP % STRIDE == 0));
        const u32 pair = lane_id() % 8, lane_k = first_k + lane_id() / 8 * SPAN;
        UNROLL for (int i = 0; i < LANE_SPANS; ++i) {
            const u32 k = smaller<u32>(lane_k + i * STRIDE, DEPTH - SPAN);  // Past the end, the row is zero.
            const u32 group = (ALIGNED ? lane_k : k) / GROUP;
            const int further = ALIGNED ? i * STRIDE / GROUP : 0;
            UNROLL for (int s = 0; s < WIDE; ++s) {
                scales[i][s] = matrix.scales(strip + s, pair, group, further);
                zeros[i][s] = matrix.zeros(strip + s, pair, group, further);
                UNROLL for (int j = 0; j < SPAN_LINES; ++j)
                    codes[i][s][j] = matrix.codes(strip + s, pair, WHOLE ? lane_k : k, WHOLE * i * STRIDE + j * LINE);
            }
        }
    }

    DEVICE float span_dots(int i, int s, int column, const Line<LINE_WORDS> (&x)[SPAN_LINES]) const {
        float sum = 0;
        int total = 0;
        UNROLL for (int w = 0; w < 2 * SPAN_LINES; ++w) {
            const u32 word = codes[i][s][w / 2][2 * column + w % 2];
            const u32* values = x[w / 2].word + w % 2 * (LINE_WORDS / 2);
            UNROLL for (int j = 0; j < LINE_WORDS / 2; ++j) {
                if (INT8) total = dot4(code_bytes(word, j), values[j], total);
                else sum = dot2(based_codes(word, j), values[j], sum);
            }
        }
        return INT8 ? total : sum;
    }

    DEVICE void multiply(const EncodedSegment& segment, Vec<float, 2> (&sums)[WIDE]) const {
        UNROLL for (int i = 0; i < LANE_SPANS; ++i) {
            const u32 span = i * 4 + lane_id() / 8;
            Line<LINE_WORDS> x[SPAN_LINES];
            UNROLL for (int j = 0; j < SPAN_LINES; ++j)
                x[j] = load_line<LINE_WORDS>(&segment.pieces[0][span * SPAN_LINES + j], sizeof(segment.pieces[0]));
            const auto terms = load<float, TERMS>(&segment.terms[span]);
            UNROLL for (int s = 0; s < WIDE; ++s)
                UNROLL for (int column = 0; column < 2; ++column) {
                    float sum = multiply_add(span_dots(i, s, column, x), terms[0], terms[1]);
                    if constexpr (HAS_ZEROS) sum = multiply_add(zeros[i][s] >> 4 * column & 15, terms[2], sum);
                    sums[s][column] = multiply_add(sum, from_fp16(scales[i][s], column), sums[s][column]);
                }
        }
    }
};

// A wave's share of the result, by column.
struct alignas(16) Share { float column[WIDE * STRIP]; };

// share = outer * (inner * (wave `part` of the row times the strips) + the bias, if part is 0)
template <class Input>
DEVICE void multiply_share(PackedMatrix matrix, u32 strip, const u8* row, u32 part, float inner, float outer,
                           EncodedSegment& segment, Share& share) {
    const u32 column = lane_id() % 8 * 2;
    Vec<float, 2> sums[WIDE] = {}, factors[WIDE], biases[WIDE] = {};
    UNROLL for (int s = 0; s < WIDE; ++s) {
        factors[s] = matrix.factors((strip + s) * STRIP + column);
        if (HAS_BIAS && part == 0) biases[s] = load<float, 2>(matrix.biases() + (strip + s) * STRIP + column);
    }
    u32 index = part;
    NO_UNROLL do {
        const RowSegment<Input> values(row, index * SEGMENT_LINES);
        const WeightSegment weights(matrix, strip, index * SEGMENT);
        keep_order();
        values.encode_into(segment);
        wave_barrier();
        weights.multiply(segment, sums);
        wave_barrier();
    } while (SEGMENTS > WAVES && (index += WAVES) < SEGMENTS);

    UNROLL for (int s = 0; s < WIDE; ++s) {
        UNROLL for (int c = 0; c < 2; ++c) {
            float sum = sums[s][c];
            sum += lane_xor<8>(sum);
            sum += lane_xor<16>(sum);
            sum = sum * factors[s][c] * inner;
            sums[s][c] = (HAS_BIAS ? sum + biases[s][c] : sum) * outer;
        }
        if (lane_id() < 8) store(&share.column[s * STRIP + column], sums[s]);
    }
}

// N columns of the shares' sum, taken in their order.
template <int N, int COUNT>
DEVICE Vec<float, N> sum_shares(const Share (&shares)[COUNT], u32 column) {
    auto total = load<float, N>(&shares[0].column[column]);
    UNROLL for (int i = 1; i < COUNT; ++i) {
        const auto next = load<float, N>(&shares[i].column[column]);
        UNROLL for (int c = 0; c < N; ++c) total[c] += next[c];
    }
    return total;
}
