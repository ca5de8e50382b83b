// y[r, :] = matrix x[r] + bias, on the GEMM, for panels whose tiles have the same rows and waves.
// Grid: (tile of rows, block of columns), so that weights are shared in the cache.
#pragma once

#include "core/gemm.h"
#include "core/panels.h"
#include "core/store_rows.h"

// The GEMM's Rows, in their own order.
struct RowsInOrder {
    static constexpr bool IN_BLOCKS = false, GAIN_AFTER_BIAS = false;
    u32 first, count;

    DEVICE Row at(u32 i) const { return {first + i, first + i, 1}; }
};

// The Product of a Panel.
template <class Matrix_, class Tile_>
struct OnGemm {
    using Matrix = Matrix_;
    using Tile = Tile_;
    using Memory = typename Gemm<Matrix, Tile>::Memory;
    static constexpr int COLUMNS = Tile::COLUMNS, THREADS = Tile::THREADS;
};

template <Element Dtype, Element Output, int WIDTH, class... Panels>
struct LinearGrouped {
    static constexpr int THREADS = largest_of(Panels::Product::THREADS...);
    static constexpr int RESIDENT = largest_of(Panels::Product::Tile::RESIDENT...);
    static constexpr int LDS_BYTES = largest_of(sizeof(typename Panels::Product::Memory)...);
    static_assert(((Panels::Product::THREADS == THREADS) && ...));

    struct Out {
        const u8* bias;  // Or null.
        u8* y;           // [rows, WIDTH]
    };

    EncodedRows x;
    const u8* weights;
    const float* weight_scales;  // Of a panel of 16-bit weights that needs them, or null.
    Out out;
    u32 rows;

    template <class Matrix>
    DEVICE Matrix matrix_at(u64 at) const {
        if constexpr (Matrix::ROW_MAJOR) return {weights + at, weight_scales};
        else return Matrix(weights + at);
    }

    template <class Panel>
    DEVICE void run_block(Panel, u32 block, void* lds) const {
        using Matrix = typename Panel::Product::Matrix;
        using Tile = typename Panel::Product::Tile;
        using Store = StoreRows<Output, WIDTH, Panel::FIRST_OUTPUT, Panel::OUTPUTS>;
        auto& memory = *static_cast<typename Panel::Product::Memory*>(lds);
        const u32 first = group_x() * Tile::ROWS;
        const RowsInOrder tile{first, smaller<u32>(rows - first, Tile::ROWS)};
        const auto bias_of = [&](u32 column) {
            if (!Store::ALIGNED) column = smaller<u32>(column, Panel::OUTPUTS - 1);
            return out.bias ? load_item<Dtype>(out.bias, Panel::FIRST_OUTPUT + column) : 0;
        };
        Gemm<Matrix, Tile>::template run<Store::COLUMNS, true>(matrix_at<Matrix>(Panel::AT), block * Tile::COLUMNS, x,
                                                               tile, bias_of, Store{out.y}, memory.lds, memory.row_terms);
    }

    DEVICE void run() const {
        LDS Vec<u32, 4> memory[ceil_div(LDS_BYTES, 16)];
        with_panel_of<Panels...>(group_y(), [&](auto panel, u32 block) { run_block(panel, block, memory); });
    }
};
