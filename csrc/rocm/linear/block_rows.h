// y[i, :] = the values of row ids[i] - first of a table, or zeros if it has no such row.
//
// The table is too large to repack, so its rows are the blocks of 32 weights that a GGUF file has. It may lie in host
// memory. A wave copies one row to LDS, so that each byte crosses the bus once, and then a lane unpacks one weight of
// each block. Grid: (WAVES rows).
#pragma once

#include "core/output.h"

// A block holds a scale, any minimum, any fifth bits, and then its codes. weight = scale * level(code) + minimum.
struct BlockOf32 {
    int bits, zero;
    bool has_minimum;
    bool is_scale_a_power;        // One byte, the exponent of twice the scale. Else it is an fp16.
    u64 low_levels, high_levels;  // Eight signed bytes each. If there are none, level = code - zero.
};

template <BlockOf32 BLOCK, int BLOCKS, Element Dtype>
struct BlockRows {
    static constexpr int WAVES = 4, THREADS = WAVES * WAVE, RESIDENT = 0;
    static constexpr int MINIMUM_AT = BLOCK.is_scale_a_power ? 1 : 2;
    static constexpr int FIFTH_BITS_AT = MINIMUM_AT + 2 * BLOCK.has_minimum;
    static constexpr int CODES_AT = FIFTH_BITS_AT + (BLOCK.bits == 5 ? 4 : 0);
    static constexpr int BLOCK_BYTES = FIFTH_BITS_AT + 4 * BLOCK.bits, ROW_BYTES = BLOCKS * BLOCK_BYTES;
    static constexpr int LOADS = ceil_div(ROW_BYTES, WAVE);

    const u8* table;  // [rows, ROW_BYTES]
    const u64* ids;   // [count]
    u8* y;            // [count, BLOCKS * 32]
    u32 first, rows, count;

    static DEVICE float fp16_at(const u32* bytes) { return from_fp16(bytes[0] | bytes[1] << 8, 0); }

    static DEVICE float scale(const u32* block) {
        if constexpr (!BLOCK.is_scale_a_power) return fp16_at(block);
        else return bits_as<float>(block[0] < 2 ? 0x00200000u << block[0] : (block[0] - 1) << 23);
    }

    // The low halves of 16 bytes are the first 16 codes, and the high halves the rest.
    static DEVICE int level(const u32* block, u32 k) {
        if constexpr (BLOCK.bits == 8) return static_cast<signed char>(block[CODES_AT + k]);
        u32 code = block[CODES_AT + k % 16] >> k / 16 * 4 & 15;
        if constexpr (BLOCK.bits == 5) code |= (block[FIFTH_BITS_AT + k / 8] >> k % 8 & 1) << 4;
        if constexpr (BLOCK.low_levels == 0) return int(code) - BLOCK.zero;
        else return static_cast<signed char>((code < 8 ? BLOCK.low_levels : BLOCK.high_levels) >> code % 8 * 8);
    }

    DEVICE void run() const {
        LDS u32 bytes_of_wave[WAVES][LOADS * WAVE];  // A word for each byte.
        const u32 wave = wave_id(), index = group_x() * WAVES + wave;
        if (index >= count) return;

        // Copy the row. Bytes of zero are weights of zero in every type.
        const u64 row = ids[index] - first;
        u32 loaded[LOADS] = {};
        if (row < rows)
            UNROLL for (int i = 0; i < LOADS; ++i)
                loaded[i] = table[row * ROW_BYTES + smaller<u32>(i * WAVE + lane_id(), ROW_BYTES - 1)];
        u32* bytes = bytes_of_wave[wave];
        UNROLL for (int i = 0; i < LOADS; ++i) bytes[i * WAVE + lane_id()] = loaded[i];
        wave_barrier();

        // Unpack it.
        UNROLL for (int i = 0; i < BLOCKS; ++i) {
            const u32* block = bytes + i * BLOCK_BYTES;
            const float minimum = BLOCK.has_minimum ? fp16_at(block + MINIMUM_AT) : 0;
            const float weight = multiply_add(scale(block), level(block, lane_id()), minimum);
            store_as<Dtype>(y + ((u64(index) * BLOCKS + i) * WAVE + lane_id()) * 2, Vec<float, 1>{weight});
        }
    }
};
