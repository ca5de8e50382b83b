// y[t, first_column + c] = sum over s of slots[t, s, c], in slot order, rounded once.
// The slot of a pair with no local expert is not read. Grid: (token, columns).
#include "output.h"
#include "routing.h"

KERNEL(THREADS) sum_slots(const float* __restrict__ slots, u8* __restrict__ y, ROUTING_PARAMETERS, u32 first_column,
                          u32 columns, u32 slot_columns, u32 y_columns) {
    const u32 token = group_x(), column = (group_y() * THREADS + thread_id()) * 4;
    static_assert(TOP_K <= WAVE);
    const u32 present = wave_vote(ROUTING.expert_of(token * TOP_K + smaller<u32>(lane_id(), TOP_K - 1)) != NO_EXPERT);
    if (column >= columns) return;

    Vec<float, 4> partials[TOP_K] = {}, total = {};
    UNROLL for (int s = 0; s < TOP_K; ++s)
        if (present >> s & 1) partials[s] = load<float, 4>(slots + u64(token * TOP_K + s) * slot_columns + column);
    keep_order();
    UNROLL for (int s = 0; s < TOP_K; ++s)
        UNROLL for (int c = 0; c < 4; ++c) total[c] += partials[s][c];
    store(y + (u64(token) * y_columns + first_column + column) * Dtype::BYTES, round_four(total));
}
