// parts[s, t, :] = down[:, stream s] (combined[t, s] * (1 + norm_weight[s])), on the GEMV. See streams.h.
//
// A stream's rms is one factor of its part, so it can wait for the next launch, and no workgroup needs another's work.
// Beside those that multiply, one workgroup for each token and stream finds the rms and stores the stream.
// Grid: (Product::ROWS tokens, each of those tokens and then the columns, stream).
#pragma once

#include "core/gemv.h"
#include "hyper_connections/injection.h"

template <class Product, class Input, class Injection, int OUTPUTS>
struct HyperDownDecode {
    static constexpr int THREADS = Product::THREADS, RESIDENT = 0;
    using Normed = NormedStream<Input::HIDDEN, THREADS>;
    static_assert(Input::HIDDEN % Product::SEGMENT == 0);

    Input x;
    const u8* weights;
    Injection injector;  // Absent if the injection's rows are among the weights.
    float* parts;        // [STREAMS, tokens, OUTPUTS]
    float* normed;       // [tokens, STREAMS, HIDDEN]
    float* inverse_rms;  // [tokens, STREAMS]
    u32 tokens;

    DEVICE Normed store_normed(u32 token, u32 stream) const {
        const Normed own = x.template normalise<THREADS, THREADS>(token, stream);
        float* to = normed + u64(token * STREAMS + stream) * Input::HIDDEN;
        UNROLL for (int round = 0; round < own.ROUNDS; ++round) {
            if (!own.live(round)) continue;
            UNROLL for (int i = 0; i < OCTET; i += 4) {
                const float* values = own.values[round] + i;
                store(to + own.k(round) + i, Vec<float, 4>{values[0], values[1], values[2], values[3]});
            }
        }
        if (thread_id() == 0) inverse_rms[token * STREAMS + stream] = own.inverse_rms;
        return own;
    }

    // Its part follows those of the weights' columns, and like them is not yet divided by the rms.
    DEVICE void store_normed_and_injection(u32 token, u32 stream) const {
        typename Injection::Octet octets[Normed::ROUNDS];
        UNROLL for (int round = 0; round < Normed::ROUNDS; ++round)
            octets[round] = injector.request(stream, Normed::k(round));
        const Normed own = store_normed(token, stream);
        const float sum = Injection::template multiply<THREADS>(own, [&](int round) { return octets[round]; });
        float* part = parts + (stream * tokens + token) * OUTPUTS + Product::Matrix::COLUMNS;
        if (thread_id() < STREAMS) part[thread_id()] = sum * reciprocal(own.inverse_rms);
    }

    DEVICE void run() const {
        LDS typename Product::Lds lds;
        const u32 first_token = group_x() * Product::ROWS, stream = group_z();
        if (group_y() < Product::ROWS) {
            const u32 token = first_token + group_y();
            if (token >= tokens) return;
            if constexpr (SAME<Injection, Absent>) store_normed(token, stream);
            else store_normed_and_injection(token, stream);
            return;
        }
        const OutputTile tile{
            .first_row = first_token,
            .rows = Product::ROWS > 1 ? smaller<u32>(tokens - first_token, Product::ROWS) : 1,
            .first_column = (group_y() - Product::ROWS) * Product::COLUMNS,
        };
        const typename Product::Matrix matrix(weights);
        const StoreSums<Fp32, OUTPUTS, 4> own_part{reinterpret_cast<u8*>(parts + stream * tokens * OUTPUTS)};
        Product::template run<STREAMS>(matrix, tile, x.from(first_token, stream), own_part, lds, stream);
    }
};
