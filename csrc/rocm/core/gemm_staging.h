// The GEMM's rows: encoded by an earlier launch, and carried a chunk at a time, through registers, into LDS.
//
// int8 rows have an x_scale every BLOCK values, which goes to LDS with them. fp16 rows are multiplied under one
// x_scale a row. If they were encoded in blocks, before the row's peak was known, they are brought to it on the way.
#pragma once

#include "core/encodings.h"

// fp16 values that share an x_scale in a row that is encoded in blocks.
constexpr int FP16_BLOCK = 64;
template <class Encoding>
constexpr int BLOCK_OF = Encoding::BLOCK ? Encoding::BLOCK : FP16_BLOCK;

struct EncodedRows {
    const u8* values;        // [rows, DEPTH]
    const float* x_scales;      // [rows, DEPTH / BLOCK], for rows in blocks
    const float* row_scales;  // [rows], for fp16
};

// Encodes rows of WIDTH values, padded with zeros to DEPTH. int8 gets an x_scale a block, and fp16 one a row.
template <class Type, class Encoding, int WIDTH, int DEPTH>
struct RowEncoder {
    const u8* x;
    u8* values;
    float* x_scales;
    u32 x_stride;

    // One wave's work.
    DEVICE void encode(u32 row) const {
        constexpr int ROUNDS = ceil_div(DEPTH, OCTET * WAVE), AHEAD = ceil_div(ROUNDS, ceil_div(ROUNDS, 12));
        constexpr int BLOCK = BLOCK_OF<Encoding>;
        constexpr bool BLOCKS = Encoding::BLOCK;
        const u8* input = x + u64(row) * x_stride * Type::BYTES;
        const auto scan = [&](auto visit) {
            NO_UNROLL for (u32 first = 0; first < ROUNDS; first += AHEAD) {
                Vec<u32, 4> pieces[AHEAD];
                UNROLL for (int i = 0; i < AHEAD; ++i)
                    pieces[i] = load<u32, 4>(input + smaller<u32>((first + i) * WAVE + lane_id(), WIDTH / 8 - 1) * 16);
                keep_order();
                UNROLL for (int i = 0; i < AHEAD; ++i) {
                    const u32 k = ((first + i) * WAVE + lane_id()) * OCTET;
                    if (WIDTH != DEPTH && k >= WIDTH) pieces[i] = {};
                    float octet[OCTET];
                    UNROLL for (int j = 0; j < OCTET; ++j) octet[j] = Type::item(pieces[i].item, j);
                    visit(k, octet);
                }
            }
        };

        u32 peak = 0;
        if (!BLOCKS) scan([&](u32, const float (&octet)[OCTET]) { peak = Encoding::peak_of(octet, peak); });
        const float row_scale = Encoding::scale_for(largest_of_wave(peak));
        if (!BLOCKS && lane_id() == 0) x_scales[row] = row_scale;
        scan([&](u32 k, const float (&octet)[OCTET]) {
            const float x_scale =
                BLOCKS ? Encoding::scale_for(largest_of_lanes<BLOCK / OCTET>(Encoding::peak_of(octet))) : row_scale;
            if (k >= DEPTH) return;
            store_encoded<Encoding, true>(values + (row * DEPTH + k) * Encoding::BYTES, octet, x_scale);
            if (BLOCKS && k % BLOCK == 0) x_scales[row * (DEPTH / BLOCK) + k / BLOCK] = x_scale;
        });
    }
};

// `Tile` is a GemmTile.
template <class Tile, int SUM_SPAN>
struct alignas(16) StagedChunk : InputSums<Tile::ROWS, Tile::CHUNK, SUM_SPAN> {
    u8 values[Tile::ROWS * Tile::ROW_BYTES];
    float x_scales[Tile::INT8 ? Tile::CHUNK_BLOCKS : 1][Tile::INT8 ? Tile::ROWS : 4];
};

template <class Tile, int DEPTH, bool IN_BLOCKS>
struct Stager {
    static constexpr int ROWS = Tile::ROWS, THREADS = Tile::THREADS, BYTES = Tile::Encoding::BYTES;
    static constexpr int BLOCK = Tile::BLOCK, CHUNK_BLOCKS = Tile::CHUNK_BLOCKS;
    static constexpr int ROW_PIECES = Tile::CHUNK * BYTES / 16, PIECES = ceil_div(ROWS * ROW_PIECES, THREADS);
    static constexpr bool INT8 = Tile::INT8, RESCALE = !INT8 && IN_BLOCKS;
    static_assert(THREADS % ROW_PIECES == 0 && (!INT8 || ROWS * CHUNK_BLOCKS <= THREADS));

    EncodedRows input;
    u32 value_at[PIECES], scale_at[PIECES];
    float inverse_row_scale[PIECES];
    Vec<u32, 4> values[PIECES];
    float x_scales[PIECES];

    static DEVICE u32 row_of(int piece) {
        u32 row = thread_id() / ROW_PIECES;
        // Eight lanes store at once. Two padded rows of 64 bytes share no bank if they are four rows apart.
        if (Tile::ROW_BYTES == 80) row = row / 8 * 8 + row % 2 * 4 + row / 2 % 4;
        return piece * (THREADS / ROW_PIECES) + row;
    }
    static DEVICE u32 byte_of_piece() { return thread_id() % ROW_PIECES * 16; }

    // Rows past the tile's end repeat its last, so that a part-filled band multiplies real numbers.
    template <class Rows>
    DEVICE Stager(EncodedRows input, const Rows& rows) : input(input) {
        UNROLL for (int i = 0; i < PIECES; ++i) {
            const u32 row = rows.at(smaller(row_of(i), rows.count - 1)).source;
            value_at[i] = row * (DEPTH * BYTES) + byte_of_piece();
            if (RESCALE) {
                scale_at[i] = (row * (DEPTH / BLOCK) + byte_of_piece() / (2 * BLOCK)) * 4;
                inverse_row_scale[i] = invert_power_of_two(input.row_scales[row]);
            }
        }
        if (INT8) {
            const u32 row = rows.at(smaller(thread_id() % ROWS, rows.count - 1)).source;
            scale_at[0] = (row * (DEPTH / BLOCK) + thread_id() / ROWS % CHUNK_BLOCKS) * 4;
        }
    }

    DEVICE void request(u32 k) {
        const u8* all_scales = reinterpret_cast<const u8*>(input.x_scales);
        UNROLL for (int i = 0; i < PIECES; ++i) {
            values[i] = load<u32, 4>(input.values + (value_at[i] + k * BYTES));
            if (RESCALE || (INT8 && i == 0))
                x_scales[i] = *reinterpret_cast<const float*>(all_scales + (scale_at[i] + k / BLOCK * 4));
        }
    }

    template <int SUM_SPAN>
    DEVICE void deposit(StagedChunk<Tile, SUM_SPAN>& chunk) {
        UNROLL for (int i = 0; i < PIECES; ++i) {
            if (RESCALE) {
                const float ratio = x_scales[i] * inverse_row_scale[i];
                const u32 ratios = to_fp16_exact(ratio, ratio);
                UNROLL for (int j = 0; j < 4; ++j) values[i][j] = multiply_fp16(values[i][j], ratios);
            }
            const bool is_staged = (i + 1) * THREADS <= ROWS * ROW_PIECES || row_of(i) < ROWS;
            chunk.template keep_sum<ActFp16>(row_of(i), thread_id() % ROW_PIECES, values[i].item, is_staged);
            if (is_staged) store(chunk.values + row_of(i) * Tile::ROW_BYTES + byte_of_piece(), values[i]);
        }
        if (INT8 && thread_id() < ROWS * CHUNK_BLOCKS) (&chunk.x_scales[0][0])[thread_id()] = x_scales[0];
    }
};
