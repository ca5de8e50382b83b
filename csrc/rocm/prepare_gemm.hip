// As prepare_layer.hip, for pairs that come in blocks from vLLM's moe_align_block_size. Those blocks have at most 8
// rows, too few to pay for unpacking a weight, so each expert's are joined into tiles again.
// `present`, if given, starts as -1 and gets the expert of each id that has one.
#include "prepare.h"

struct BlockedPairs {
    const u32 *ids, *block_experts;
    const float* weights;  // Or null.
    SortedRow* sorted;
    u32* present;
    u32 count, used, block_shift, id_limit, experts, top_k, ids_per_target;

    template <int N>
    DEVICE void experts_of(u32 first, u32 last, u32 (&found)[N]) const {
        UNROLL for (int i = 0; i < N; ++i) {
            const u32 index = smaller(first + i * WAVE, last);
            const u32 id = ids[index], expert = block_experts[index >> block_shift];
            found[i] = (index < used) & (id < id_limit) & (expert < experts) ? expert : NO_EXPERT;
        }
    }

    DEVICE void place(u32 index, u32 row) const {
        const u32 id = ids[index];
        store(sorted + row, Vec<u32, 4>{id / top_k, id / ids_per_target, bits_as<u32>(weights ? weights[id] : 1.0f)});
        if (present) present[id] = group_x();
    }
};

KERNEL(THREADS) prepare_gemm(const u8* __restrict__ x, const float* __restrict__ topk_weights,
                             const u32* __restrict__ sorted_token_ids, const u32* __restrict__ expert_ids,
                             const u32* __restrict__ used, RowTile* __restrict__ tiles, SortedRow* __restrict__ sorted,
                             u8* __restrict__ x_values, float* __restrict__ x_steps, u32* __restrict__ present,
                             u32 entries, u32 block_shift, u32 experts, u32 top_k, u32 ids_per_target, u32 tokens,
                             u32 tile_rows, u32 x_stride) {
    if (group_x() < experts) {
        const BlockedPairs pairs{sorted_token_ids, expert_ids, topk_weights, sorted, present, entries, *used,
                                 block_shift, tokens * top_k, experts, top_k, ids_per_target};
        return sort_pairs(pairs, group_x(), experts, tiles, tile_rows);
    }
    const u32 token = (group_x() - experts) * WAVES + wave_id();
    if (token < tokens) encode_row(x + u64(token) * x_stride * Dtype::BYTES, token, x_values, x_steps);
}
