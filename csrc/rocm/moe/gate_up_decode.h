// h[t, s, :] = act(gate_e x[t]) * (up_e x[t]) in fp32,  e = expert_map[id in slot s of token t]
//
// A slot with no local expert reads no weights, and leaves its h unwritten. `zeroed`, if given, is set to zero.
// Grid: (slot, token, columns), so that pairs which share an expert read it at the same time. Workgroups past the last
// slot have other jobs: with a Router the first records the token's routing, and the rest are the shared expert's.
#pragma once

#include "core/activation.h"
#include "core/gemv.h"
#include "moe/router.h"
#include "moe/shared_expert.h"

// The GEMV's epilogue for a pair, whose row of h it writes. A gate and its up are neighbouring columns.
template <class Matrix, Activation ACTIVATION>
struct ActivatePair {
    static constexpr int OUTPUTS = Matrix::COLUMNS, RUN = 2, H_COLUMNS = OUTPUTS / (ACTIVATION.gated ? 2 : 1);
    Matrix matrix;
    float input_gain;
    float* h;

    DEVICE void finish(u32 pair, u32 column, Vec<float, RUN> sums) const {
        UNROLL for (int c = 0; c < RUN; ++c)
            sums[c] = Matrix::HAS_BIAS ? multiply_add(sums[c], input_gain, matrix.bias(column + c))
                                       : sums[c] * input_gain;
        float* row = h + u64(pair) * H_COLUMNS;
        if (ACTIVATION.gated) row[column / 2] = activate<ACTIVATION>(sums[0], sums[1]);
        else store(row + column, Vec<float, 2>{activate<ACTIVATION>(sums[0]), activate<ACTIVATION>(sums[1])});
    }
};

// `Router` and `Shared` may be Absent. Without a Router, `routing` has the ids.
template <class Product, Element Dtype, int HIDDEN, Activation ACTIVATION, class Router, class Shared>
struct GateUpDecode {
    using Matrix = typename Product::Matrix;
    static constexpr int THREADS = Product::THREADS, RESIDENT = Product::RESIDENT;
    static constexpr int BLOCKS = Matrix::COLUMNS / Product::COLUMNS;
    static constexpr bool ROUTES = !SAME<Router, Absent>, SHARES = !SAME<Shared, Absent>;

    const u8* x;
    const u8* weights;
    const u8* terms;           // Or null.
    const float* input_gains;  // Or null.
    float* h;
    u8* zeroed;
    Routing routing;
    Router router;
    Shared shared;
    u32 top_k, x_stride;

    static CONSTEXPR int lds_bytes() {
        if constexpr (SHARES) return larger<int>(sizeof(typename Product::Lds), Shared::lds_bytes());
        else return sizeof(typename Product::Lds);
    }

    // With a Router, each workgroup works its own id out, since waiting for a launch that did would take longer.
    DEVICE u32 expert_of(u32 token, u32 slot) const {
        if constexpr (ROUTES) {
            LDS u32 id;
            if (wave_id() == 0) {
                const u32 chosen = router.id_of(token, slot);
                if (lane_id() == 0) id = chosen;
            }
            barrier();
            u32 found[1] = {uniform(id)};
            routing.make_local(found);
            return found[0];
        } else {
            return routing.expert_of(token * top_k + slot);
        }
    }

    DEVICE void run() const {
        LDS Vec<u32, 4> memory[lds_bytes() / 16];
        const u32 slot = group_x(), token = group_y(), pair = token * top_k + slot;
        const PlainRows<Dtype, HIDDEN> row{x + u64(token) * x_stride * Dtype::BYTES, 0};
        if ((ROUTES || SHARES) && slot >= top_k) {
            const u32 job = (slot - top_k) * BLOCKS + group_z();
            if constexpr (ROUTES)
                if (job == 0 && wave_id() == 0) router.record(token);
            if constexpr (SHARES) shared.run(job - ROUTES, token, row, memory);
            return;
        }

        const u32 expert = expert_of(token, slot), first_column = group_z() * Product::COLUMNS;
        if (expert != NO_EXPERT) {
            const Matrix matrix = matrix_of<Matrix>(weights, terms, expert);
            const ActivatePair<Matrix, ACTIVATION> epilogue{matrix, input_gains ? input_gains[pair] : 1, h};
            const OutputTile tile{.first_row = pair, .rows = 1, .first_column = first_column};
            Product::run(matrix, tile, row, epilogue, *reinterpret_cast<typename Product::Lds*>(memory));
        }
        if (zeroed && slot == 0)
            zero_row(zeroed + token * (HIDDEN * 2), HIDDEN, group_z() * THREADS + thread_id(), BLOCKS * THREADS);
    }
};

// The same for up to TOKENS tokens together, where each expert is read once: by the workgroups of the first pair that
// chose it. Those of its other pairs leave at once. Grid: (pair, columns), and the other jobs past the last pair.
template <class Product, Element Dtype, int HIDDEN, Activation ACTIVATION, class Router, class Shared, int TOKENS,
          int TOP_K>
struct GateUpTogether {
    using Matrix = typename Product::Matrix;
    using Chosen = PairExperts<TOKENS * TOP_K>;
    static constexpr int THREADS = Product::THREADS, RESIDENT = 0;
    static constexpr int BLOCKS = Matrix::COLUMNS / Product::COLUMNS;
    static constexpr bool ROUTES = !SAME<Router, Absent>, SHARES = !SAME<Shared, Absent>;

    const u8* x;
    const u8* weights;
    const u8* terms;           // Or null.
    const float* input_gains;  // Or null.
    float* h;
    Routing routing;
    Router router;
    Shared shared;
    u32 tokens, x_stride;

    // The GEMV's epilogue for the pairs of one expert.
    struct ActivatePairs {
        static constexpr int OUTPUTS = Matrix::COLUMNS, RUN = 2;
        Matrix matrix;
        const float* input_gains;
        float* h;
        RowSet pairs;

        DEVICE void finish(u32 place, u32 column, Vec<float, RUN> sums) const {
            const u32 pair = pairs.after<TOKENS - 1>(place).first();
            ActivatePair<Matrix, ACTIVATION>{matrix, input_gains ? input_gains[pair] : 1, h}.finish(pair, column, sums);
        }
    };

    static CONSTEXPR int lds_bytes() {
        constexpr int BYTES = sizeof(typename Together<Product>::template Lds<TOKENS>);
        if constexpr (SHARES) return larger(BYTES, Shared::template lds_bytes_together<TOKENS>());
        else return BYTES;
    }

    // With a Router, each workgroup routes every token, a wave each.
    DEVICE Chosen choose() const {
        if constexpr (ROUTES) {
            LDS u32 ids[TOKENS * TOP_K];
            NO_UNROLL for (u32 token = wave_id(); token < tokens; token += Product::WAVES) {
                const bool is_padding = router.is_padding(token);
                auto scores = router.token(token);
                const u32 id = router.choose(scores, TOP_K);
                if (lane_id() < TOP_K) ids[token * TOP_K + lane_id()] = is_padding ? NO_EXPERT : id;
            }
            barrier();
            return Chosen(tokens * TOP_K, [&](const u32 (&pairs)[Chosen::WORDS], u32 (&experts)[Chosen::WORDS]) {
                UNROLL for (int i = 0; i < Chosen::WORDS; ++i) experts[i] = ids[pairs[i]];
                routing.make_local(experts);
            });
        } else {
            return Chosen(tokens * TOP_K, [&](const auto& pairs, auto& found) { routing.experts_of(pairs, found); });
        }
    }

    DEVICE void run() const {
        LDS Vec<u32, 4> memory[lds_bytes() / 16];
        const u32 pair = group_x(), pairs = tokens * TOP_K;
        const auto x_of = [&](u32 token) {
            return PlainRows<Dtype, HIDDEN>{x + u64(token) * x_stride * Dtype::BYTES, 0};
        };
        if ((ROUTES || SHARES) && pair >= pairs) {
            const u32 job = (pair - pairs) * BLOCKS + group_y(), recorders = ROUTES ? tokens : 0;
            if constexpr (ROUTES)
                if (job < recorders && wave_id() == 0) router.record(job);
            if constexpr (SHARES)
                shared.template run_together<TOKENS>(job - recorders, RowSet::below(tokens), x_of, memory);
            return;
        }

        // A caller may give a token one expert in several slots. Each TOKENS of an expert's pairs then have a reader.
        const Chosen chosen = choose();
        const u32 expert = chosen.of(pair);
        const RowSet all = chosen.with(expert), earlier{all.bits & RowSet::below(pair).bits};
        if (expert == NO_EXPERT || earlier.count() % TOKENS) return;
        const RowSet onwards{all.bits ^ earlier.bits}, own{onwards.bits ^ onwards.after<TOKENS>(TOKENS).bits};

        const Matrix matrix = matrix_of<Matrix>(weights, terms, expert);
        Together<Product>::template run<TOKENS>(matrix, group_y() * Product::COLUMNS, own,
                                                [&](u32 pair) { return x_of(pair / TOP_K); },
                                                ActivatePairs{matrix, input_gains, h, own}, memory);
    }
};
