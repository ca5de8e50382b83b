// Either matrix of a hyper-connection, on the GEMM. See streams.h. Grid: (tile of tokens, columns).
#pragma once

#include "core/gemm.h"
#include "hyper_connections/streams.h"

// After `down`: stores silu(low / 4) as `up` takes it, which is in blocks and padded with zeros, and the injection
// if its rows are among the weights.
template <int RANK, bool INJECTS>
struct StoreLow {
    static constexpr int RUN = OCTET, DEPTH = ceil_div(RANK, FP16_BLOCK) * FP16_BLOCK;
    static constexpr bool INPUT_IN_BLOCKS = false;
    u8* values;
    float* x_scales;
    u32* row_scales;  // Zero at first. Positive floats order as their bits do.
    float* next_injection;

    template <class Reader, class Slab>
    DEVICE void finish(const Reader& reader, Slab& slab, const RowTerms* row_terms, u32 rows) const {
        const u32 column = reader.column;
        NO_UNROLL for (int pass = 0; pass < Reader::PASSES; ++pass) {
            float sums[OCTET], low[OCTET];
            const u32 token = reader.read(slab, row_terms, pass, sums);
            UNROLL for (int i = 0; i < OCTET; ++i) low[i] = column < RANK ? activate_low(sums[i]) : 0;
            const float x_scale = ActFp16::scale_for(largest_of_lanes<FP16_BLOCK / OCTET>(ActFp16::peak_of(low)));
            if (Reader::row(pass) >= rows) continue;

            if (INJECTS && column == RANK)
                store(next_injection + token * STREAMS, Vec<float, STREAMS>{sums[0], sums[1], sums[2], sums[3]});
            if (column >= DEPTH) continue;
            const u32 at = token * DEPTH + column;
            store_encoded<ActFp16, false>(values + at * 2, low, x_scale);
            if (column % FP16_BLOCK == 0) {
                x_scales[at / FP16_BLOCK] = x_scale;
                atomic_max(row_scales + token, bits_as<u32>(x_scale));
            }
        }
    }

    template <class Tile, class Rows>
    DEVICE void end(u32, const Rows&) const {}
};

// After `up`: mixes the streams that `down` was given. A thread has the gates of four neighbouring values.
template <Element Dtype, int HIDDEN>
struct StoreMixedRows {
    static constexpr int VALUES = 4, RUN = VALUES * STREAMS;
    static constexpr bool INPUT_IN_BLOCKS = true;
    const u8* normed;
    const float* normed_scales;
    u8* block_input;

    template <class Reader, class Slab>
    DEVICE void finish(const Reader& reader, Slab& slab, const RowTerms* row_terms, u32 rows) const {
        const u32 first = reader.column / STREAMS;
        NO_UNROLL for (int pass = 0; pass < Reader::PASSES; ++pass) {
            float gates[RUN];
            const u32 token = reader.read(slab, row_terms, pass, gates);
            if (!reader.live(pass, rows)) continue;

            Vec<u32, VALUES / 2> encoded[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; ++s)
                encoded[s] = load<u32, VALUES / 2>(normed + ((token * STREAMS + s) * HIDDEN + first) * 2);
            const float x_scale = normed_scales[token];
            Vec<float, VALUES> mixed;
            UNROLL for (int i = 0; i < VALUES; ++i) {
                float values[STREAMS];
                UNROLL for (int s = 0; s < STREAMS; ++s) values[s] = Fp16::item(encoded[s].item, i);
                mixed[i] = mix_streams(gates + i * STREAMS, values) * x_scale;
            }
            store_as<Dtype>(block_input + (token * HIDDEN + first) * 2, mixed);
        }
    }

    template <class Tile, class Rows>
    DEVICE void end(u32, const Rows&) const {}
};

template <bool IN_BLOCKS_>
struct TokensInOrder {
    static constexpr bool IN_BLOCKS = IN_BLOCKS_, GAIN_AFTER_BIAS = false;
    u32 first, count;

    DEVICE Row at(u32 i) const { return {first + i, first + i, 1}; }
};

template <class Matrix, class Tile, class Epilogue>
struct HyperGrouped {
    static constexpr int THREADS = Tile::THREADS, RESIDENT = Tile::RESIDENT;

    EncodedRows x;
    const u8* weights;
    const float* weight_scales;  // Of 16-bit weights that need them, or null.
    Epilogue out;
    u32 tokens;

    DEVICE Matrix matrix() const {
        if constexpr (Matrix::ROW_MAJOR) return {weights, weight_scales};
        else return Matrix(weights);
    }

    DEVICE void run() const {
        const u32 first = group_x() * Tile::ROWS;
        const TokensInOrder<Epilogue::INPUT_IN_BLOCKS> tile{first, smaller<u32>(tokens - first, Tile::ROWS)};
        Gemm<Matrix, Tile>::template run<Matrix::COLUMNS, false>(
            matrix(), group_y() * Tile::COLUMNS, x, tile, [](u32) { return 0.0f; }, out);
    }
};
