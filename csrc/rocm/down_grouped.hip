// The partial of each sorted row r: weight_r * (down_e h[r] + bias_e), for `out_columns` columns from `first_column`.
// `out` is the slots for that slice of columns, or with CAS the whole output. Grid: (columns, tile).
#include "epilogues.h"
#include "packed_columns.h"

KERNEL(THREADS, Tile::RESIDENT)
down_grouped(const RowTile* __restrict__ tiles, const SortedRow* __restrict__ sorted, const u8* __restrict__ h_values,
             const float* __restrict__ h_steps, const float* __restrict__ h_row_steps, const u8* __restrict__ weights,
             u8* __restrict__ out, u32 weighted, u32 first_column, u32 out_columns) {
    const RowTile tile = tiles[group_y()];
    if (tile.rows == 0) return;
    const u32 out_column = group_x() * WORKGROUP_COLUMNS, column = first_column + out_column;
    const PackedMatrix matrix(weights, tile.expert);
    const PackedColumns columns(matrix, column + wave_id() * WAVE_COLUMNS);
    grouped<false>(tile, sorted, {h_values, h_steps, h_row_steps}, columns, weighted,
                   PartialEpilogue{{}, matrix.biases(), out, column, out_column, out_columns});
}
