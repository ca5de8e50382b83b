// The injection's rows, where `down` cannot hold them: a GGUF file gives each of the two its own type. There are only
// four, so the workgroups that normalise the streams multiply by them, and no launch is added. See streams.h.
#pragma once

#include "hyper_connections/streams.h"

template <Element Type, int HIDDEN>
struct Injector {
    static constexpr int WORDS = OCTET * Type::BYTES / 4;
    struct Octet { Line<WORDS> rows[STREAMS]; };

    const u8* weights;  // [STREAMS, STREAMS * HIDDEN]

    // k is counted within the stream.
    DEVICE Octet request(u32 stream, u32 k) const {
        Octet octet;
        UNROLL for (int row = 0; row < STREAMS; ++row)
            octet.rows[row] = load_line<WORDS>(
                address(weights + row * STREAMS * HIDDEN * Type::BYTES, (stream * HIDDEN + k) * Type::BYTES, 0));
        return octet;
    }

    // Multiplies by all that a workgroup holds of a token's normed streams. Thread i gets the sum of row i % STREAMS.
    template <int THREADS, class Normed, class OctetOfRound>
    static DEVICE float multiply(const Normed& normed, OctetOfRound octet_of) {
        LDS float sums_of_wave[THREADS / WAVE][STREAMS];
        float sums[STREAMS] = {};
        UNROLL for (int round = 0; round < Normed::ROUNDS; ++round) {
            const Octet octet = octet_of(round);
            if (!Normed::live(round)) continue;
            UNROLL for (int row = 0; row < STREAMS; ++row)
                UNROLL for (int i = 0; i < OCTET; ++i)
                    sums[row] = multiply_add(Type::item(octet.rows[row].word, i), normed.values[round][i], sums[row]);
        }

        UNROLL for (float& sum : sums) sum = sum_of_lanes<1, WAVE / 2>(sum);
        const u32 wave = wave_id();
        if (lane_id() == 0) UNROLL for (int row = 0; row < STREAMS; ++row) sums_of_wave[wave][row] = sums[row];
        barrier();
        float total = 0;
        UNROLL for (const auto& of_wave : sums_of_wave) total += of_wave[thread_id() % STREAMS];
        return total;
    }
};
