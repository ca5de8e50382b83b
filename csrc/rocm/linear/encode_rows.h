// The launch before a dense layer's GEMM. A wave encodes a row, or finds the scale of a column of 16-bit weights, which
// lie AT bytes into the layer's. Grid: (rows, and then columns if there is a Scaler).
#pragma once

#include "core/gemm_staging.h"

template <class Encoder, class Scaler, u64 AT>
struct EncodeRows {
    static constexpr int WAVES = 8, THREADS = WAVES * WAVE, RESIDENT = 0;

    Encoder encoder;
    Scaler scaler;  // Or Absent.
    u32 rows, columns;

    DEVICE void run() const {
        const u32 job = group_x() * WAVES + wave_id();
        if (job < rows) return encoder.encode(job);
        if constexpr (!SAME<Scaler, Absent>)
            if (job - rows < columns) Scaler{scaler.weights + AT, scaler.found}.scale(job - rows);
    }
};
