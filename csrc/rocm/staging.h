// Carries a chunk of a tile's encoded rows from memory, through registers, into LDS.
//
// int8 rows have a step every BLOCK values, which goes to LDS with them. fp16 rows are multiplied under one step a
// row. If they were encoded in blocks, before the row's peak was known, they are brought to that step on the way.
#pragma once

#include "routing.h"
#include "tiling.h"

struct EncodedRows {
    const u8* values;        // [rows, DEPTH]
    const float* steps;      // [rows, DEPTH / BLOCK]
    const float* row_steps;  // [rows], fp16 only
};

constexpr int ROW_BYTES = CHUNK * VALUE_BYTES + Tile::ROW_PADDING;
constexpr int CHUNK_BLOCKS = ceil_div(CHUNK, BLOCK);

struct alignas(16) StagedChunk {
    u8 values[ROWS * ROW_BYTES];
    float steps[INT8 ? CHUNK_BLOCKS : 1][INT8 ? ROWS : 4];
};

// GATHER: the rows are the layer's input, found through SortedRow::source. Otherwise they are in sorted order.
template <bool GATHER>
struct Stager {
    static constexpr int ROW_PIECES = CHUNK * VALUE_BYTES / 16;
    static constexpr int PIECES = ceil_div(ROWS * ROW_PIECES, THREADS);
    static constexpr bool RESCALE = !INT8 && !GATHER;
    static_assert(THREADS % ROW_PIECES == 0 && (!INT8 || ROWS * CHUNK_BLOCKS <= THREADS));

    EncodedRows input;
    u32 value_at[PIECES], step_at[PIECES];
    float inverse_row_step[PIECES];
    Vec<u32, 4> values[PIECES];
    float steps[PIECES];

    static DEVICE u32 row_of(int piece) {
        u32 row = thread_id() / ROW_PIECES;
        // Eight lanes store at once. Two padded rows of 64 bytes share no bank if they are four rows apart.
        if (ROW_BYTES == 80) row = row / 8 * 8 + row % 2 * 4 + row / 2 % 4;
        return piece * (THREADS / ROW_PIECES) + row;
    }
    static DEVICE u32 byte_of_piece() { return thread_id() % ROW_PIECES * 16; }

    // Rows past the tile's end repeat its last, so that a part-filled band multiplies real numbers.
    static DEVICE u32 source(const SortedRow* sorted, RowTile tile, u32 row) {
        const u32 index = tile.first + smaller(row, tile.rows - 1);
        return GATHER ? sorted[index].source : index;
    }

    DEVICE Stager(EncodedRows input, const SortedRow* sorted, RowTile tile) : input(input) {
        UNROLL for (int i = 0; i < PIECES; ++i) {
            const u32 row = source(sorted, tile, row_of(i));
            value_at[i] = row * (DEPTH * VALUE_BYTES) + byte_of_piece();
            if (RESCALE) {
                step_at[i] = (row * (DEPTH / BLOCK) + byte_of_piece() / (2 * BLOCK)) * 4;
                inverse_row_step[i] = invert_power_of_two(input.row_steps[row]);
            }
        }
        if (INT8) {
            const u32 row = source(sorted, tile, thread_id() % ROWS);
            step_at[0] = (row * (DEPTH / BLOCK) + thread_id() / ROWS % CHUNK_BLOCKS) * 4;
        }
    }

    DEVICE void request(u32 k) {
        const u8* all_steps = reinterpret_cast<const u8*>(input.steps);
        UNROLL for (int i = 0; i < PIECES; ++i) {
            values[i] = load<u32, 4>(input.values + (value_at[i] + k * VALUE_BYTES));
            if (RESCALE || (INT8 && i == 0))
                steps[i] = *reinterpret_cast<const float*>(all_steps + (step_at[i] + k / BLOCK * 4));
        }
    }

    DEVICE void deposit(StagedChunk& chunk) {
        UNROLL for (int i = 0; i < PIECES; ++i) {
            if (RESCALE) {
                const float ratio = steps[i] * inverse_row_step[i];
                const u32 ratios = to_fp16_exact(ratio, ratio);
                UNROLL for (int j = 0; j < 4; ++j) values[i][j] = multiply_fp16(values[i][j], ratios);
            }
            if ((i + 1) * THREADS <= ROWS * ROW_PIECES || row_of(i) < ROWS)
                store(chunk.values + row_of(i) * ROW_BYTES + byte_of_piece(), values[i]);
        }
        if (INT8 && thread_id() < ROWS * CHUNK_BLOCKS) (&chunk.steps[0][0])[thread_id()] = steps[0];
    }
};
