// The single-GEMM ops: the partial of each sorted row r is weight_r * (matrix_e a[source_r]), read in GPTQ's layout.
// Arguments and grid are as in down_grouped.hip.
#include "epilogues.h"
#include "gptq_columns.h"

KERNEL(THREADS, Tile::RESIDENT)
gemm_grouped(const RowTile* __restrict__ tiles, const SortedRow* __restrict__ sorted, const u8* __restrict__ x_values,
             const float* __restrict__ x_steps, const u8* __restrict__ weights, const u8* __restrict__ scales,
             const u8* __restrict__ zeros, u8* __restrict__ out, u32 zero_offset, u32 first_column, u32 out_columns) {
    const RowTile tile = tiles[group_y()];
    if (tile.rows == 0) return;
    const u32 out_column = group_x() * WORKGROUP_COLUMNS, column = first_column + out_column;
    const GptqColumns columns(weights, scales, zeros, zero_offset, tile.expert, column + wave_id() * WAVE_COLUMNS);
    grouped<true>(tile, sorted, {x_values, x_steps, x_steps}, columns, true,
                  PartialEpilogue{{}, nullptr, out, column, out_column, out_columns});
}
