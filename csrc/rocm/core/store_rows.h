// The GEMM's plainest epilogue: each result has its row of the output to itself, and is rounded once.
#pragma once

#include "core/gemm_tile.h"
#include "core/output.h"

// It fills OUTPUTS columns from FIRST_OUTPUT, in rows of WIDTH. Where runs of four are not aligned, as in a vocabulary
// of 49,155, each result is stored by itself.
template <Element Type, int WIDTH, int FIRST_OUTPUT = 0, int OUTPUTS = WIDTH>
struct StoreRows {
    static constexpr int RUN = 4, COLUMNS = ceil_div(OUTPUTS, RUN) * RUN;
    static constexpr bool ALIGNED = (WIDTH | FIRST_OUTPUT | OUTPUTS) % RUN == 0;
    u8* y;

    template <class Reader, class Slab>
    DEVICE void finish(const Reader& reader, Slab& slab, const RowTerms* row_terms, u32 rows) const {
        UNROLL for (int pass = 0; pass < Reader::PASSES; ++pass) {
            Vec<float, RUN> results;
            const u64 target = reader.read(slab, row_terms, pass, results.item);
            if (!reader.live(pass, rows)) continue;
            u8* to = y + (target * WIDTH + FIRST_OUTPUT + reader.column) * Type::BYTES;
            if constexpr (ALIGNED) {
                store_as<Type>(to, results);
            } else {
                UNROLL for (int c = 0; c < RUN; ++c)
                    if (reader.column + c < OUTPUTS)
                        store_as<Type>(to + c * Type::BYTES, Vec<float, 1>{results[c]});
            }
        }
    }

    template <class Tile, class Rows>
    DEVICE void end(u32, const Rows&) const {}
};
