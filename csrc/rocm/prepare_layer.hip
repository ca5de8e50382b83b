// The first `experts` workgroups sort the pairs by expert. The rest encode x, a row a wave, and zero any `zeroed`.
// A pair's target is its token if `zeroed` is given, for the CAS epilogue, and otherwise its own slot.
#include "output.h"
#include "prepare.h"

struct RoutedPairs {
    Routing routing;
    const float* weights;
    SortedRow* sorted;
    u32* h_row_steps;
    u32 count;
    bool by_token;

    template <int N>
    DEVICE void experts_of(u32 first, u32 last, u32 (&experts)[N]) const {
        u32 pairs[N];
        UNROLL for (int i = 0; i < N; ++i) pairs[i] = smaller(first + i * WAVE, last);
        routing.experts_of(pairs, experts);
    }

    DEVICE void place(u32 pair, u32 row) const {
        store(sorted + row, Vec<u32, 4>{pair / TOP_K, by_token ? pair / TOP_K : pair, bits_as<u32>(weights[pair])});
        if (!INT8) h_row_steps[row] = 0;
    }
};

KERNEL(THREADS) prepare_layer(const u8* __restrict__ x, const float* __restrict__ topk_weights,
                              RowTile* __restrict__ tiles, SortedRow* __restrict__ sorted, u8* __restrict__ x_values,
                              float* __restrict__ x_steps, u32* __restrict__ h_row_steps, u8* __restrict__ zeroed,
                              ROUTING_PARAMETERS, u32 tokens, u32 tile_rows, u32 x_stride) {
    if (group_x() < experts) {
        const RoutedPairs pairs{ROUTING, topk_weights, sorted, h_row_steps, tokens * TOP_K, zeroed != nullptr};
        return sort_pairs(pairs, group_x(), experts, tiles, tile_rows);
    }
    const u32 token = (group_x() - experts) * WAVES + wave_id();
    if (token >= tokens) return;
    encode_row(x + u64(token) * x_stride * Dtype::BYTES, token, x_values, x_steps);
    if (zeroed) zero_row(zeroed + token * (WIDTH * Dtype::BYTES), WIDTH, lane_id(), WAVE);
}
