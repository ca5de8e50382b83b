// y[t, :] = sum over s of output_weights[t, s] * (down_e h[t, s] + bias_e),  e = expert_map[topk_ids[t, s]]
//
// fp32 epilogue: a workgroup takes all SLOTS = top_k slots of a token. Their partials meet in LDS, are summed in
//                slot order and rounded once.
// CAS epilogue:  a workgroup takes one slot, and adds its rounded partial into y, which starts as zero.
// Grid: (pairs / SLOTS, WIDE strips).
#include "decode.h"
#include "output.h"
#include "routing.h"

KERNEL(SLOTS * WAVES * WAVE) down_decode(const u8* __restrict__ h, const u8* __restrict__ weights,
                                         const float* __restrict__ output_weights, u64* __restrict__ y,
                                         ROUTING_PARAMETERS) {
    LDS EncodedSegment segments[SLOTS * WAVES];
    LDS Share shares[SLOTS * WAVES];
    const u32 wave = wave_id(), pair = group_x() * SLOTS + (SLOTS > 1 ? wave / WAVES : 0), strip = group_y() * WIDE;
    const u32 expert = ROUTING.expert_of(pair);
    const float weight = output_weights ? output_weights[pair] : 1;

    if (expert != NO_EXPERT) {
        const u8* row = h + u64(pair) * (DEPTH * Fp32::BYTES);
        const PackedMatrix matrix(weights, expert);
        multiply_share<Fp32>(matrix, strip, row, wave % WAVES, 1, weight, segments[wave], shares[wave]);
    } else {
        if (CAS) return;
        if (lane_id() < WIDE * STRIP / 2) store(&shares[wave].column[lane_id() * 2], Vec<float, 2>{});
    }
    barrier();

    u64* out = y + (group_x() * SLOTS / TOP_K * COLUMNS + strip * STRIP) / 4;
    if constexpr (CAS) {
        if (thread_id() < WIDE * STRIP / 4)
            add_atomically<1>({out + thread_id()}, {round_four(sum_shares<4>(shares, thread_id() * 4))}, {true});
    } else if (thread_id() < WIDE * STRIP / 2) {
        const auto sums = sum_shares<2>(shares, thread_id() * 2);
        reinterpret_cast<u32*>(out)[thread_id()] = Dtype::round(sums[0], sums[1]);
    }
}
