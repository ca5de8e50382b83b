// y[t, :] = sum over s of gains[t, s] * (down_e h[t, s] + bias_e),  e = expert_map[ids[t, s]],  + the shared expert
//
// fp32 epilogue: a workgroup takes a token. Its slots go to `sets` sets of waves in turn, whose shares meet in LDS,
//                are summed in their order and rounded once. Only local experts take a turn.
// CAS epilogue:  a workgroup takes one slot, and adds its rounded partial into y, which starts as zero.
// Grid: (tokens or pairs, columns).
#pragma once

#include "core/gemv.h"
#include "moe/routing.h"
#include "moe/shared_expert.h"

struct Slots {
    int top_k, sets;
    bool cas;
};

// The GEMV's epilogue that rounds a partial, and adds it into y.
template <Element Dtype, int OUTPUTS_>
struct AddSumsByCas {
    static constexpr int OUTPUTS = OUTPUTS_, RUN = 4;
    u8* y;

    DEVICE void finish(u32 row, u32 column, Vec<float, RUN> sums) const {
        u64* at = reinterpret_cast<u64*>(y + (row * OUTPUTS + column) * Dtype::BYTES);
        add_atomically<Dtype, 1>({at}, {round_four<Dtype>(sums)}, {true});
    }
};

template <class Shared>
CONSTEXPR int waves_of() {
    if constexpr (SAME<Shared, Absent>) return 0;
    else return Shared::WAVES;
}

template <int THREADS, class Matrix, class Shared>
DEVICE void load_both_codebooks() {
    if constexpr (SAME<Shared, Absent>) load_codebooks<THREADS, Matrix>();
    else load_codebooks<THREADS, Matrix, typename Shared::Matrix>();
}

// `Shared` may be Absent.
template <class Product, Element Dtype, Slots SLOTS, class Shared>
struct DownDecode {
    using Matrix = typename Product::Matrix;
    using Fragment = typename Product::Fragment;
    static constexpr bool SHARES = !SAME<Shared, Absent>;
    static constexpr int TOP_K = SLOTS.top_k, K_WAVES = Product::K_WAVES, ROUTED_WAVES = SLOTS.sets * K_WAVES;
    static constexpr int WAVES = ROUTED_WAVES + waves_of<Shared>(), THREADS = WAVES * WAVE, RESIDENT = 0;

    const u8* h;
    const u8* weights;
    const u8* terms;     // Or null.
    const float* gains;  // Or null.
    u8* y;
    Routing routing;
    Shared shared;

    DEVICE void add_slot(u32 pair, u32 expert, float gain, u32 first_column, typename Product::Staged& staged,
                         typename Product::Sums& total) const {
        const Matrix matrix = matrix_of<Matrix>(weights, terms, expert);
        const u32 k_wave = wave_id() % K_WAVES;
        const PlainRows<Fp32, Matrix::DEPTH> row{h + u64(pair) * (Matrix::DEPTH * Fp32::BYTES), 0};
        const auto sums = Product::multiply(matrix, first_column, row, 1, staged, k_wave);
        UNROLL for (int c = 0; c < Product::LANE_COLUMNS; ++c) {
            float sum = sums.of[0][c];
            if (Matrix::HAS_BIAS && k_wave == 0 && Fragment::k_lane() == 0)
                sum += matrix.bias(first_column + Fragment::column(c));
            total.of[0][c] = multiply_add(sum, gain, total.of[0][c]);
        }
    }

    DEVICE void run() const {
        LDS typename Product::Staged staged[ROUTED_WAVES];
        LDS typename Product::Share shares[WAVES];
        const u32 wave = wave_id(), set = wave / K_WAVES, first_column = group_y() * Product::COLUMNS;
        const u32 token = SLOTS.cas ? group_x() / TOP_K : group_x();
        const bool has_shared = SHARES && (!SLOTS.cas || group_x() % TOP_K == 0);
        load_both_codebooks<THREADS, Matrix, Shared>();

        // Each set of waves sums its slots.
        typename Product::Sums total = {};
        if (SLOTS.cas || SLOTS.sets == TOP_K) {
            const u32 pair = SLOTS.cas ? group_x() : token * TOP_K + smaller<u32>(set, TOP_K - 1);
            const u32 expert = routing.expert_of(pair);
            const float gain = gains ? gains[pair] : 1;
            if (SLOTS.cas && expert == NO_EXPERT && !has_shared) return;
            if (expert != NO_EXPERT && wave < ROUTED_WAVES)
                add_slot(pair, expert, gain, first_column, staged[wave], total);
        } else {
            const u32 expert = routing.expert_of_lane<TOP_K>(token);
            const float gain = gains ? gains[token * TOP_K + smaller<u32>(lane_id(), TOP_K - 1)] : 1;
            const u32 turn = count_lower_lanes(wave_vote(expert != NO_EXPERT)) % SLOTS.sets;
            NO_UNROLL for (u32 own = wave_vote(expert != NO_EXPERT && turn == set); own; own &= own - 1) {
                const u32 slot = lowest_bit(own);
                add_slot(token * TOP_K + slot, read_lane(expert, slot), float_of_lane(gain, slot), first_column,
                         staged[wave], total);
            }
        }

        // Every wave leaves its share in LDS. The last waves work out the shared expert first.
        if (wave < ROUTED_WAVES || !has_shared) {
            Product::publish(total, 1, 0, shares[wave]);
        } else if constexpr (SHARES) {
            LDS typename Shared::Staged shared_staged[Shared::WAVES];
            shared.run(token, first_column, wave - ROUTED_WAVES, shared_staged[wave - ROUTED_WAVES], shares[wave]);
        }
        barrier();

        // The shares become the output.
        const OutputTile tile{.first_row = token, .rows = 1, .first_column = first_column};
        if constexpr (SLOTS.cas) finish_shares<THREADS>(shares, tile, AddSumsByCas<Dtype, Matrix::COLUMNS>{y});
        else finish_shares<THREADS>(shares, tile, StoreSums<Dtype, Matrix::COLUMNS, 2>{y});
    }
};

// The fp32 epilogue for up to TOKENS tokens together, where each expert is read once. A workgroup takes all tokens, and
// their distinct experts go to its sets of waves in turn. Each pair has its own shares, which are summed in the order
// of the token's slots. Grid: (columns).
template <class Product, Element Dtype, Slots SLOTS, class Shared, int TOKENS>
struct DownTogether {
    using Matrix = typename Product::Matrix;
    using Fragment = typename Product::Fragment;
    using Chosen = PairExperts<TOKENS * SLOTS.top_k>;
    static constexpr int TOP_K = SLOTS.top_k, K_WAVES = Product::K_WAVES, ROUTED_WAVES = SLOTS.sets * K_WAVES;
    static constexpr int WAVES = ROUTED_WAVES + waves_of<Shared>(), THREADS = WAVES * WAVE, RESIDENT = 0;
    static constexpr int COLUMNS = Product::COLUMNS, ROUTED_SHARES = TOP_K * K_WAVES;
    using Shares = SumShare<TOKENS, COLUMNS>[ROUTED_SHARES + waves_of<Shared>()];
    static_assert(!SLOTS.cas);

    const u8* h;
    const u8* weights;
    const u8* terms;     // Or null.
    const float* gains;  // Or null.
    u8* y;
    Routing routing;
    Shared shared;
    u32 tokens;

    // One wave's work.
    DEVICE void run_routed(u32 first_column, typename Product::Staged& staged, Shares& shares) const {
        const u32 set = wave_id() / K_WAVES, k_wave = wave_id() % K_WAVES;
        float own_gains[Chosen::WORDS];
        const Chosen chosen(tokens * TOP_K, [&](const auto& pairs, auto& experts) {
            UNROLL for (int i = 0; i < Chosen::WORDS; ++i) own_gains[i] = gains ? gains[pairs[i]] : 1;
            routing.experts_of(pairs, experts);
        });
        const auto share_of = [&](u32 pair) -> float (&)[COLUMNS] {
            return shares[pair % TOP_K * K_WAVES + k_wave].of[pair / TOP_K];
        };
        const auto h_of = [&](u32 pair) {
            return PlainRows<Fp32, Matrix::DEPTH>{h + pair * (Matrix::DEPTH * Fp32::BYTES), 0};
        };

        // A pair with no local expert adds nothing.
        RowSet left = chosen.local();
        NO_UNROLL for (u32 i = set * WAVE + lane_id(); i < tokens * TOP_K * COLUMNS; i += SLOTS.sets * WAVE)
            if (!left.has(i / COLUMNS)) share_of(i / COLUMNS)[i % COLUMNS] = 0;

        NO_UNROLL for (u32 turn = 0; left.bits; turn = turn + 1 == SLOTS.sets ? 0 : turn + 1) {
            const u32 expert = chosen.of(left.first());
            const RowSet pairs = chosen.with(expert);
            left.bits ^= pairs.bits;
            if (turn != set) continue;

            const Matrix matrix = matrix_of<Matrix>(weights, terms, expert);
            const auto take = [&](u32 pair, u32, typename Product::Sums sums, bool fresh) {
                const float held = pair < WAVE ? own_gains[0] : own_gains[Chosen::WORDS - 1];
                const float gain = float_of_lane(held, pair % WAVE);
                UNROLL for (int c = 0; c < Product::LANE_COLUMNS; ++c) {
                    if (Matrix::HAS_BIAS && fresh && k_wave == 0 && Fragment::k_lane() == 0)
                        sums.of[0][c] += matrix.bias(first_column + Fragment::column(c));
                    sums.of[0][c] *= gain;
                }
                Together<Product>::add(sums, fresh, share_of(pair));
            };
            Together<Product>::multiply(matrix, first_column, pairs, h_of, staged, k_wave, take);
        }
    }

    DEVICE void run() const {
        LDS typename Product::Staged staged[ROUTED_WAVES];
        LDS Shares shares;
        const u32 wave = wave_id(), first_column = group_x() * COLUMNS;
        load_both_codebooks<THREADS, Matrix, Shared>();
        if (wave < ROUTED_WAVES) {
            run_routed(first_column, staged[wave], shares);
        } else if constexpr (!SAME<Shared, Absent>) {
            LDS typename Shared::Staged shared_staged[Shared::WAVES];
            const u32 k_wave = wave - ROUTED_WAVES;
            shared.run_together(tokens, first_column, k_wave, shared_staged[k_wave], shares[ROUTED_SHARES + k_wave]);
        }
        barrier();
        const OutputTile tile{.first_row = 0, .rows = tokens, .first_column = first_column};
        finish_shares<THREADS>(shares, tile, StoreSums<Dtype, Matrix::COLUMNS, 2>{y});
    }
};
