// What the grouped kernel does with a partial, one expert's weighted result for one token.
#pragma once

#include "grouped.h"
#include "output.h"

enum Epilogue {
    TO_SLOT,     // fp32 scratch: store it in the pair's own slot, for sum_slots.
    ADD_BY_CAS,  // CAS-64: round it and add it into the output.
    TO_OUTPUT,   // Round it and store it: it has the row to itself.
};

struct PartialEpilogue : SlabReader<4> {
    const float* all_biases;
    u8* out;  // Rows of `out_columns`, of which this workgroup's start at `out_column`.
    u32 first_column, out_column, out_columns;

    DEVICE void begin() { load_biases(all_biases, first_column); }

    DEVICE void finish(Slab& slab, const RowTerms* row_terms, u32, u32 rows) const {
        constexpr int BYTES = EPILOGUE == TO_SLOT ? Fp32::BYTES : Dtype::BYTES;
        u64* at[PASSES];
        Vec<u32, 2> rounded[PASSES];
        bool live[PASSES];
        UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            Vec<float, 4> partial;
            const u32 target = read(slab, row_terms, pass, partial.item);
            u8* in_first_row = out + (out_column + column()) * BYTES;
            at[pass] = reinterpret_cast<u64*>(in_first_row + u64(target) * (out_columns * BYTES));
            rounded[pass] = round_four(partial);
            live[pass] = row(pass) < rows && in_matrix(first_column);
            if (EPILOGUE == TO_SLOT && live[pass]) store(at[pass], partial);
            if (EPILOGUE == TO_OUTPUT && live[pass]) store(at[pass], rounded[pass]);
        }
        if (EPILOGUE == ADD_BY_CAS) add_atomically(at, rounded, live);
    }
};
