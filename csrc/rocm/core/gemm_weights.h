// A chunk of the GEMM's weights on its way through a lane's registers: requested, and unpacked a k_step at a time.
#pragma once

#include "core/gemm_tile.h"

// The k_steps that surely share their scales.
template <class Matrix, class Tile>
constexpr int GROUP_K_STEPS_OF = larger(1, gcd(Matrix::GROUP, Tile::CHUNK) / Tile::K_STEP);

template <class Matrix, class Tile>
struct WeightChunk {
    using Product = typename Tile::Product;
    using Encoding = typename Tile::Encoding;
    using Columns = typename Matrix::template Columns<Product>;
    using Weights = Line<4 * Encoding::BYTES>[4];
    static constexpr int GROUP = Matrix::GROUP, K_STEP = Tile::K_STEP, K_STEPS = Tile::K_STEPS;
    static constexpr int GROUP_K_STEPS = GROUP_K_STEPS_OF<Matrix, Tile>;

    const Columns& columns;
    typename Columns::Line lines[K_STEPS];
    typename Columns::Group groups[K_STEPS / GROUP_K_STEPS], in_use;

    DEVICE void request_group(u32 chunk_k, int k_step) {
        const u32 k = chunk_k + k_step * K_STEP;
        groups[k_step / GROUP_K_STEPS] =
            columns.group((GROUP % K_STEP ? k + Product::k_lane() * LINE : k) / GROUP);
    }

    // Loads return in order, so scales that are requested after their lines make the first wait for them all.
    // But only a peeled tile has the registers to request them while the old ones are still in use.
    DEVICE void request(u32 chunk_k, int k_step) {
        if (Tile::PEELED && k_step % GROUP_K_STEPS == 0) request_group(chunk_k, k_step);
        lines[k_step] = columns.line(chunk_k, k_step * K_STEP);
        if (!Tile::PEELED && (k_step + 1) % GROUP_K_STEPS == 0) request_group(chunk_k, k_step);
    }

    DEVICE void begin_group(int k_step) { in_use = groups[k_step / GROUP_K_STEPS]; }
    // Those of the group that has begun, in which k of the chunk lies.
    DEVICE Terms terms(int, int c) const { return columns.terms(in_use, c); }

    DEVICE void unpack(int k_step, Weights& weights) const {
        UNROLL for (int c = 0; c < 4; ++c) {
            UNROLL for (int half = 0; half < 2; ++half)
                Encoding::template unpack<typename Matrix::Format>(
                    lines[k_step].octet(c, half), terms(k_step * K_STEP, c).zero,
                    weights[c].word + half * 2 * Encoding::BYTES);
            if constexpr (!Tile::INT8 && !Tile::SCALE_SUMS && !Matrix::ROW_MAJOR)
                UNROLL for (u32& pair : weights[c].word)
                    pair = multiply_fp16(pair, terms(k_step * K_STEP, c).scale_pair);
            settle(weights[c]);
        }
    }

    DEVICE void copy(int k_step, Weights& weights) const {
        UNROLL for (int c = 0; c < 4; ++c) {
            UNROLL for (int i = 0; i < 8; ++i) weights[c].word[i] = lines[k_step].octet(c, i / 4)[i % 4];
            settle(weights[c]);
        }
    }
};

// The same for GGUF's types. A lane loads whole runs, even where it multiplies only one of their two lines.
template <InRuns Matrix, class Tile>
struct WeightChunk<Matrix, Tile> {
    using Product = typename Tile::Product;
    using Columns = typename Matrix::template Columns<Product>;
    static constexpr int K_STEP = Tile::K_STEP, RUN_K_STEPS = RUN_K / K_STEP;
    static_assert(Tile::SCALE_SUMS && RUN_K % K_STEP == 0 && Tile::CHUNK % RUN_K == 0);

    const Columns& columns;
    typename Columns::Run runs[Tile::CHUNK / RUN_K];

    // A run's registers are free after its last k_step.
    DEVICE void request(u32 chunk_k, int k_step) {
        const int run = k_step / RUN_K_STEPS;
        if ((k_step + 1) % RUN_K_STEPS == 0) runs[run] = columns.run(chunk_k, run * RUN_K);
    }

    DEVICE void begin_group(int) {}
    DEVICE BlockTerms terms(int k, int c) const { return runs[k / RUN_K].terms(c, k % RUN_K / LINE); }

    DEVICE void unpack(int k_step, Line<8> (&weights)[4]) const {
        UNROLL for (int c = 0; c < 4; ++c) {
            UNROLL for (int octet = 0; octet < K_STEP / OCTET; ++octet) {
                u32 pairs[4];
                runs[k_step / RUN_K_STEPS].unpack(c, k_step * K_STEP % RUN_K / OCTET + octet, pairs);
                UNROLL for (int i = 0; i < 4; ++i) {
                    u32& word = weights[c].word[octet % 2 * 4 + i];
                    word = octet < 2 || Product::k_lane() ? pairs[i] : word;
                }
            }
            if (!Matrix::HAS_CODEBOOKS) settle(weights[c]);
        }
        if (Matrix::HAS_CODEBOOKS) settle(weights);  // Not before all look-ups are on their way.
    }
};
