// Copies experts from host memory into rows of the cache's pool. An expert is opaque bytes: its w13, then its w2.
#pragma once

#include "hardware/common.h"

constexpr u32 NO_SLOT = ~0u;

struct CacheRows {
    // A workgroup has one chunk in flight. A link of 28 GB/s with a round trip of 2.5 us needs 70 KB from them all.
    static constexpr int THREADS = 256, LOADS = 4, PIECE_BYTES = 16, CHUNK_PIECES = THREADS * LOADS;

    const u8* host_w13;  // Of one layer.
    const u8* host_w2;
    u8* w13;
    u8* w2;
    u32 w13_pieces, w2_pieces;  // Of one expert.
    u32 workgroups;             // They take turns at the chunks of all the experts that a launch copies.
    u32 slot_count, w2_shift;

    // Pools of other sizes share the staging buffers. So an expert there need not have the same row in w2 as in w13.
    DEVICE u32 row_in_w2(u32 row) const { return row < slot_count ? row : row + w2_shift; }

    static DEVICE u32 chunks_of(u32 pieces) { return (pieces + CHUNK_PIECES - 1) / CHUNK_PIECES; }

    static DEVICE void copy_chunk(const u8* from, u8* to, u32 pieces) {
        Vec<u32, 4> held[LOADS] = {};
        UNROLL for (int i = 0; i < LOADS; ++i)
            if (const u32 piece = i * THREADS + thread_id(); piece < pieces)
                held[i] = load<u32, 4>(from + piece * PIECE_BYTES);
        UNROLL for (int i = 0; i < LOADS; ++i)
            if (const u32 piece = i * THREADS + thread_id(); piece < pieces) store(to + piece * PIECE_BYTES, held[i]);
    }

    // Copies this workgroup's chunks of an expert, from `chunk` on. Returns its first chunk of the next expert.
    DEVICE u32 copy(u32 expert, u32 row, u32 chunk) const {
        const u32 w13_chunks = chunks_of(w13_pieces), chunks = w13_chunks + chunks_of(w2_pieces);
        NO_UNROLL for (; chunk < chunks; chunk += workgroups) {
            const bool of_w13 = chunk < w13_chunks;
            const u32 pieces = of_w13 ? w13_pieces : w2_pieces;
            const u32 first = (of_w13 ? chunk : chunk - w13_chunks) * CHUNK_PIECES;
            copy_chunk((of_w13 ? host_w13 : host_w2) + (u64(expert) * pieces + first) * PIECE_BYTES,
                       (of_w13 ? w13 : w2) + (u64(of_w13 ? row : row_in_w2(row)) * pieces + first) * PIECE_BYTES,
                       pieces - first);
        }
        return chunk - chunks;
    }
};

// How much an expert has been used: a count of calls that halves every HALF_LIFE steps, as it stood at the `last`.
struct Usage {
    static constexpr float HALF_LIFE = 32;
    float count;
    u32 last;  // By the pool's clock, which ticks once for each layer of a step. It wraps.

    DEVICE float count_at(u32 now, u32 layers) const {
        return count * power_of_two(-float(now - last) * reciprocal(HALF_LIFE * float(layers)));
    }
};

// There is one for each expert of each layer. Its usage outlasts its slot.
struct alignas(16) CacheEntry {
    Usage usage;
    u32 slot;  // Or NO_SLOT.
};

// What a pool has counted, in experts. Each count wraps.
struct CacheCounts {
    u32 hits, misses, streamed;
};
