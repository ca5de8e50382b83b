// y[t, :] = matrix[ids[t], :], rounded once, or zeros where the id is not below ROWS. A lane takes a run of 32 inputs.
// Grid: (token, runs).
#pragma once

#include "core/output.h"
#include "weights/format.h"

template <class Matrix, Element Output, int ROWS, int INPUTS>
struct Embed {
    static constexpr int THREADS = 2 * WAVE, RESIDENT = 0;

    const u32* ids;
    const u8* weights;
    u8* y;
    u32 id_words;  // 1 for int32, and 2 for int64.

    // A row of 16-bit weights can end within a run.
    static DEVICE bool in_row(u32 k) { return INPUTS % RUN_K == 0 || k < INPUTS; }

    DEVICE void read(u32 row, u32 k, float (&values)[RUN_K]) const {
        if constexpr (Matrix::ROW_MAJOR) {
            UNROLL for (int first = 0; first < RUN_K; first += OCTET) {
                if (!in_row(k + first)) continue;
                const auto octet = load<u32, 4>(weights + (u64(row) * INPUTS + k + first) * 2);
                UNROLL for (int i = 0; i < OCTET; ++i) values[first + i] = Matrix::Format::Value::item(octet.item, i);
            }
        } else {
            Matrix(weights).values(row, k, values);
        }
    }

    DEVICE void run() const {
        const u32 token = group_x(), k = (group_y() * THREADS + thread_id()) * RUN_K;
        const u32 row = ids[token * id_words], high = id_words > 1 ? ids[token * id_words + 1] : 0;
        load_codebooks<THREADS, Matrix>();
        if (k >= INPUTS) return;

        float values[RUN_K] = {};
        if (row < ROWS && !high) read(row, k, values);
        UNROLL for (int i = 0; i < RUN_K; i += 4)
            if (in_row(k + i))
                store_as<Output>(y + (u64(token) * INPUTS + k + i) * Output::BYTES,
                                 Vec<float, 4>{values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
};
