// h[t, s, :] = act(gate_e x[t]) * (up_e x[t]) in fp32,  e = expert_map[topk_ids[t, s]]
// A slot with no local expert reads no weights, and leaves its h unwritten. `zeroed`, if given, is set to zero.
// Grid: (slot, token, WIDE strips), so that pairs which share an expert read it at the same time.
#include "activation.h"
#include "decode.h"
#include "output.h"
#include "routing.h"

constexpr int THREADS = WAVES * WAVE;
constexpr int H_COLUMNS = GATED ? COLUMNS / 2 : COLUMNS;

KERNEL(THREADS) gate_up_decode(const u8* __restrict__ x, const u8* __restrict__ weights,
                               const float* __restrict__ input_weights, float* __restrict__ h, u8* __restrict__ zeroed,
                               ROUTING_PARAMETERS, u32 top_k, u32 x_stride) {
    LDS EncodedSegment segments[WAVES];
    LDS Share shares[WAVES];
    const u32 token = group_y(), pair = token * top_k + group_x(), strip = group_z() * WIDE, wave = wave_id();
    const u32 expert = ROUTING.expert_of(pair);
    const float weight = input_weights ? input_weights[pair] : 1;

    if (expert != NO_EXPERT) {
        const u8* row = x + u64(token) * x_stride * Dtype::BYTES;
        multiply_share<Dtype>(PackedMatrix(weights, expert), strip, row, wave, weight, 1, segments[wave], shares[wave]);
        barrier();
        if (thread_id() < WIDE * STRIP / 2) {
            const auto sums = sum_shares<2>(shares, thread_id() * 2);
            float* out = h + u64(pair) * H_COLUMNS;
            const u32 column_pair = strip * (STRIP / 2) + thread_id();
            if (GATED) out[column_pair] = activate(sums[0], sums[1]);
            else store(out + 2 * column_pair, Vec<float, 2>{activate(sums[0]), activate(sums[1])});
        }
    }
    if (zeroed && group_x() == 0)
        zero_row(zeroed + token * (WIDTH * Dtype::BYTES), WIDTH, group_z() * THREADS + thread_id(),
                 STRIPS / WIDE * THREADS);
}
