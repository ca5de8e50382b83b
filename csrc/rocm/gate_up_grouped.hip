// h[r, :] = act(gate_e x[t]) * (up_e x[t]) for each sorted row r, which pairs token t with expert e.
// h is written as the down kernel takes it: encoded, with a step every H_BLOCK values. Grid: (columns, tile).
#include "activation.h"
#include "grouped.h"
#include "packed_columns.h"

constexpr int H_COLUMNS = GATED ? COLUMNS / 2 : COLUMNS;

struct ActivationEpilogue : SlabReader<GATED ? 16 : 8> {
    const float* all_biases;
    u8* values;
    float* steps;
    u32* row_steps;  // Zero at first. Positive floats order as their bits do.
    u32 first_column;

    DEVICE void begin() { load_biases(all_biases, first_column); }

    DEVICE void finish(Slab& slab, const RowTerms* row_terms, u32 first_row, u32 rows) const {
        const u32 h_column = (first_column + column()) / (GATED ? 2 : 1);
        NO_UNROLL for (int pass = 0; pass < PASSES; ++pass) {
            float results[GATED ? 16 : 8], h[8];
            read(slab, row_terms, pass, results);
            UNROLL for (int i = 0; i < 8; ++i) {
                if constexpr (GATED) h[i] = activate(results[2 * i], results[2 * i + 1]);
                else h[i] = activate(results[i]);
            }
            const float step = step_for(largest_of_lanes<H_BLOCK / 8>(peak_of(h)));
            if (row(pass) >= rows || !in_matrix(first_column)) continue;

            const u32 h_row = first_row + row(pass), at = h_row * H_COLUMNS + h_column;
            store_encoded<false>(values + at * VALUE_BYTES, h, step);
            if (h_column % H_BLOCK == 0) {
                steps[at / H_BLOCK] = step;
                if (!INT8) atomic_max(row_steps + h_row, bits_as<u32>(step));
            }
        }
    }
};

KERNEL(THREADS, Tile::RESIDENT)
gate_up_grouped(const RowTile* __restrict__ tiles, const SortedRow* __restrict__ sorted,
                const u8* __restrict__ x_values, const float* __restrict__ x_steps, const u8* __restrict__ weights,
                u8* __restrict__ h_values, float* __restrict__ h_steps, u32* __restrict__ h_row_steps, u32 weighted) {
    const RowTile tile = tiles[group_y()];
    if (tile.rows == 0) return;
    const u32 first_column = group_x() * WORKGROUP_COLUMNS;
    const PackedMatrix matrix(weights, tile.expert);
    const PackedColumns columns(matrix, first_column + wave_id() * WAVE_COLUMNS);
    grouped<true>(tile, sorted, {x_values, x_steps, x_steps}, columns, weighted,
                  ActivationEpilogue{{}, matrix.biases(), h_values, h_steps, h_row_steps, first_column});
}
