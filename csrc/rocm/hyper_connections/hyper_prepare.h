// The launch before a hyper-connection's two GEMMs. A workgroup combines one token's streams, and encodes them normed.
// Or each of its waves finds the scale of a column of 16-bit weights. Grid: (tokens, and then columns if they need it).
#pragma once

#include "core/encodings.h"
#include "hyper_connections/injection.h"

// DOWN_COLUMNS counts those of `down` that need a scale.
template <class Input, class Injection, class DownScaler, class UpScaler, int DOWN_COLUMNS>
struct HyperPrepare {
    static constexpr int WAVES = 8, THREADS = WAVES * WAVE, RESIDENT = 0, SHARERS = THREADS / STREAMS;

    Input x;
    u8* normed;             // [tokens, STREAMS, HIDDEN], in fp16
    float* normed_scales;   // [tokens]
    float* low_row_scales;  // [tokens]. They are zeroed here, for the first GEMM to raise.
    float* next_injection;  // [tokens, STREAMS]. Without an injector, the first GEMM writes it.
    Injection injector;     // Or Absent, as are the next two.
    DownScaler down;
    UpScaler up;
    u32 tokens;

    DEVICE void encode(u32 token) const {
        LDS u32 peak_of_wave[WAVES];
        const u32 wave = wave_id(), stream = wave / (WAVES / STREAMS);
        const auto own = x.template normalise<SHARERS, THREADS>(token, stream);

        u32 peak = 0;
        UNROLL for (const auto& values : own.values) peak = ActFp16::peak_of(values, peak);
        peak = largest_of_wave(peak);
        if (lane_id() == 0) peak_of_wave[wave] = peak;
        barrier();
        UNROLL for (const u32 other : peak_of_wave) peak = larger(peak, other);
        const float x_scale = ActFp16::scale_for(peak);

        u8* to = normed + u64(token * STREAMS + stream) * (Input::HIDDEN * 2);
        UNROLL for (int round = 0; round < own.ROUNDS; ++round)
            if (own.live(round)) store_encoded<ActFp16, false>(to + own.k(round) * 2, own.values[round], x_scale);
        if (thread_id() == 0) {
            normed_scales[token] = x_scale;
            low_row_scales[token] = 0;
        }

        if constexpr (!SAME<Injection, Absent>) {
            const auto octet_of = [&](int round) { return injector.request(stream, own.k(round)); };
            const float sum = Injection::template multiply<THREADS>(own, octet_of);
            if (thread_id() < STREAMS) next_injection[token * STREAMS + thread_id()] = sum;
        }
    }

    DEVICE void run() const {
        if (group_x() < tokens) return encode(group_x());
        const u32 column = (group_x() - tokens) * WAVES + wave_id();
        if constexpr (!SAME<DownScaler, Absent>)
            if (column < DOWN_COLUMNS) return down.scale(column);
        if constexpr (!SAME<UpScaler, Absent>) up.scale(column - DOWN_COLUMNS);
    }
};
