// block_input[t, :] and next_injection[t, :], from what hyper_down_decode.h has left, on the GEMV. See streams.h.
// All of a workgroup's loads fly together. Grid: (Product::ROWS tokens, the columns and then one for the injection).
#pragma once

#include "core/gemv.h"
#include "hardware/early_loads.h"
#include "hyper_connections/streams.h"

// A GemvInput: silu(low / 4), where `low` is the sum of the streams' parts, each divided by its stream's rms.
template <int RANK, int PART_COLUMNS>
struct JoinedParts {
    using Type = Fp32;
    struct Octet {
        Line<OCTET> parts[STREAMS];
        Vec<float, STREAMS> inverse_rms;
    };
    static constexpr int WIDTH = RANK;

    const u8* parts;
    const float* inverse_rms;
    u32 tokens;

    DEVICE JoinedParts from_row(u32 token) const {
        return {parts + token * PART_COLUMNS * 4, inverse_rms + token * STREAMS, tokens};
    }
    DEVICE Octet request(u32 row, u32 k, int further_k) const {
        Octet octet;
        UNROLL for (int s = 0; s < STREAMS; ++s)
            octet.parts[s] =
                load_line<OCTET>(address(parts, ((s * tokens + row) * PART_COLUMNS + k) * 4, further_k * 4));
        settle(row);  // Else a thread's second octet copies these from its first, and so waits for that.
        octet.inverse_rms = load<float, STREAMS>(inverse_rms + row * STREAMS);
        return octet;
    }
    static DEVICE float join(const Octet& octet, int i) {
        float sum = 0;
        UNROLL for (int s = 0; s < STREAMS; ++s)
            sum = multiply_add(Fp32::item(octet.parts[s].word, i), octet.inverse_rms[s], sum);
        return sum;
    }
    static DEVICE void widen(Octet octet, float (&values)[OCTET]) {
        settle(octet.parts);  // Else they are joined where they are requested, and the weights' loads wait for that.
        UNROLL for (int i = 0; i < OCTET; ++i) values[i] = activate_low(join(octet, i));
    }
};

// A GemvEpilogue for a thread that finishes one value only, and already holds its normed streams.
template <Element Dtype, int HIDDEN>
struct StoreMixedValue {
    static constexpr int OUTPUTS = STREAMS * HIDDEN, RUN = STREAMS;
    float normed[STREAMS];
    u8* y;

    DEVICE void finish(u32 token, u32 column, Vec<float, RUN> gates) const {
        store_as<Dtype>(y + (token * HIDDEN + column / STREAMS) * 2, Vec<float, 1>{mix_streams(gates.item, normed)});
    }
};

template <class Product, class Low, Element Dtype>
struct HyperUpDecode {
    static constexpr int THREADS = Product::THREADS, RESIDENT = 0, HIDDEN = Product::Matrix::COLUMNS / STREAMS;
    static constexpr int BLOCKS = Product::Matrix::COLUMNS / Product::COLUMNS, ROW_THREADS = Product::COLUMNS / STREAMS;
    static_assert(Product::K_WAVES == 1 && Product::ROWS * ROW_THREADS <= THREADS && HIDDEN % ROW_THREADS == 0);

    Low low;
    const u8* weights;
    const float* normed;
    u8* block_input;        // [tokens, HIDDEN]
    float* next_injection;  // [tokens, STREAMS]

    DEVICE void store_injection(u32 token) const {
        const auto octet = low.from_row(token).request(0, Low::WIDTH, 0);
        Vec<float, STREAMS> sums;
        UNROLL for (int s = 0; s < STREAMS; ++s) sums[s] = Low::join(octet, s);
        store(next_injection + token * STREAMS, sums);
    }

    DEVICE void run() const {
        LDS typename Product::Lds lds;
        const u32 first_token = group_x() * Product::ROWS;
        const OutputTile tile{
            .first_row = first_token,
            .rows = Product::ROWS > 1 ? smaller<u32>(low.tokens - first_token, Product::ROWS) : 1,
            .first_column = group_y() * Product::COLUMNS,
        };
        if (group_y() == BLOCKS) {
            if (thread_id() < tile.rows) store_injection(first_token + thread_id());
            return;
        }

        // Request the streams at the value that `finish_tile` will deal to this thread.
        const u32 token = first_token + smaller(thread_id() / ROW_THREADS, tile.rows - 1);
        const u32 value = group_y() * ROW_THREADS + thread_id() % ROW_THREADS;
        const float* own = normed + u64(token) * (STREAMS * HIDDEN) + value;
        StoreMixedValue<Dtype, HIDDEN> out{.normed = {}, .y = block_input};
        UNROLL for (int s = 0; s < STREAMS; ++s) out.normed[s] = own[s * HIDDEN];

        load_codebooks<THREADS, typename Product::Matrix>();
        const u32 wave_column = Product::TEAM > 1 ? wave_id() * Product::WAVE_COLUMNS : 0;
        const auto sums = Product::multiply(typename Product::Matrix(weights), tile.first_column + wave_column,
                                            low.from_row(first_token), tile.rows, lds.staged[0], 0);
        UNROLL for (const float each : out.normed) need_vector(each);
        Product::publish(sums, tile.rows, wave_column, lds.shares[0]);
        barrier();
        finish_shares<THREADS>(lds.shares, tile, out);
    }
};
