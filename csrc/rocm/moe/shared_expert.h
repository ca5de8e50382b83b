// A shared expert, fused into the two decode launches: y += sigmoid(gate x) * down (silu(gate_proj x) * up_proj x).
//
// Its gate and up columns lie apart, as vLLM holds them. So the first launch stores them as they are, in a row of
// fp32 [gate, up, the sigmoid's logit, padding], and the second activates them as it stages them.
#pragma once

#include "core/activation.h"
#include "core/panels.h"
#include "moe/together.h"

CONSTEXPR int shared_row(int intermediate) { return 2 * intermediate + 4; }

// `GateProduct` is for the one column under the sigmoid, or Absent. It and each of the `Panels` of gate and up have at
// most the launch's waves, and any others leave at once.
template <class GateProduct, int INTERMEDIATE, class... Panels>
struct SharedGateUp {
    static constexpr bool GATED = !SAME<GateProduct, Absent>;
    static constexpr int COLUMN_JOBS = (Panels::BLOCKS + ...);

    const u8* weights;
    const u8* gate;
    float* projected;

    // The GEMV's epilogue for some columns of every token's row.
    template <int OUTPUTS_>
    struct StoreProjected {
        static constexpr int OUTPUTS = OUTPUTS_, RUN = 1;
        float* first;

        DEVICE void finish(u32 token, u32 column, Vec<float, RUN> sums) const {
            first[token * shared_row(INTERMEDIATE) + column] = sums[0];
        }
    };

    // Calls project(Gemv{}, matrix, first column, epilogue) for a workgroup's job, if there is one of that number.
    template <class Project>
    DEVICE void with_job(u32 job, Project project) const {
        if (job < COLUMN_JOBS)
            with_panel_of<Panels...>(job, [&](auto panel, u32 block) {
                using Panel = decltype(panel);
                using Product = typename Panel::Product;
                if (wave_id() < Product::WAVES)
                    project(Product{}, typename Product::Matrix(weights + Panel::AT), block * Product::COLUMNS,
                            StoreProjected<Panel::OUTPUTS>{projected + Panel::FIRST_OUTPUT});
            });
        if constexpr (GATED)
            if (job == COLUMN_JOBS && wave_id() < GateProduct::WAVES)
                project(GateProduct{}, typename GateProduct::Matrix(gate), 0,
                        StoreProjected<1>{projected + 2 * INTERMEDIATE});
    }

    static CONSTEXPR int lds_bytes() {
        constexpr int BYTES = largest_of(sizeof(typename Panels::Product::Lds)...);
        if constexpr (GATED) return larger<int>(BYTES, sizeof(typename GateProduct::Lds));
        else return BYTES;
    }

    // One workgroup's work.
    template <GemvInput Input>
    DEVICE void run(u32 job, u32 token, const Input& x, void* lds) const {
        with_job(job, [&](auto product, auto matrix, u32 first_column, auto epilogue) {
            using Product = decltype(product);
            const OutputTile tile{.first_row = token, .rows = 1, .first_column = first_column};
            Product::run(matrix, tile, x, epilogue, *static_cast<typename Product::Lds*>(lds));
        });
    }

    template <class Product, int TOKENS>
    using LdsTogether = typename Together<Product>::template Lds<TOKENS>;

    template <int TOKENS>
    static CONSTEXPR int lds_bytes_together() {
        constexpr int BYTES = largest_of(sizeof(LdsTogether<typename Panels::Product, TOKENS>)...);
        if constexpr (GATED) return larger<int>(BYTES, sizeof(LdsTogether<GateProduct, TOKENS>));
        else return BYTES;
    }

    // The same for all tokens at once, of which there are at most TOKENS.
    template <int TOKENS, class InputOf>
    DEVICE void run_together(u32 job, RowSet tokens, InputOf x_of, void* lds) const {
        with_job(job, [&](auto product, auto matrix, u32 first_column, auto epilogue) {
            Together<decltype(product)>::template run<TOKENS>(matrix, first_column, tokens, x_of, epilogue, lds);
        });
    }
};

template <class Product, bool GATED, int INTERMEDIATE>
struct SharedDown {
    static constexpr int WAVES = Product::WAVES;
    using Matrix = typename Product::Matrix;
    using Staged = typename Product::Staged;

    const u8* weights;
    const float* projected;

    // A GemvInput.
    struct Activated {
        using Type = Fp32;
        struct Octet { Line<OCTET> gates, ups; };
        static constexpr int WIDTH = INTERMEDIATE;
        const float* row;

        DEVICE Octet request(u32, u32 k, int further_k) const {
            return {load_line<OCTET>(row + k + further_k), load_line<OCTET>(row + k + further_k + WIDTH)};
        }
        static DEVICE void widen(const Octet& octet, float (&values)[OCTET]) {
            UNROLL for (int i = 0; i < OCTET; ++i) {
                const float gate = Fp32::item(octet.gates.word, i);
                values[i] = gate * sigmoid(gate) * Fp32::item(octet.ups.word, i);
            }
        }
    };

    // One wave's work.
    DEVICE void run(u32 token, u32 first_column, u32 k_wave, Staged& staged, typename Product::Share& share) const {
        const float* row = projected + token * shared_row(INTERMEDIATE);
        const float logit = GATED ? row[2 * INTERMEDIATE] : 0;
        const typename Product::Matrix matrix(weights);
        auto sums = Product::multiply(matrix, first_column, Activated{row}, 1, staged, k_wave);
        if (GATED) UNROLL for (float& sum : sums.of[0]) sum *= sigmoid(logit);
        Product::publish(sums, 1, 0, share);
    }

    // The same for all tokens at once, each into its row of the share.
    template <class Share>
    DEVICE void run_together(u32 tokens, u32 first_column, u32 k_wave, Staged& staged, Share& share) const {
        const auto row_of = [&](u32 token) { return Activated{projected + token * shared_row(INTERMEDIATE)}; };
        const float logit = GATED ? row_of(smaller(lane_id(), tokens - 1)).row[2 * INTERMEDIATE] : 0;
        const auto take = [&](u32 token, u32, typename Product::Sums sums, bool fresh) {
            if (GATED) UNROLL for (float& sum : sums.of[0]) sum *= sigmoid(float_of_lane(logit, token));
            Together<Product>::add(sums, fresh, share.of[token]);
        };
        const typename Product::Matrix matrix(weights);
        Together<Product>::multiply(matrix, first_column, RowSet::below(tokens), row_of, staged, k_wave, take);
    }
};
