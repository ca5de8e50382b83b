// y[r, :] = matrix x[r] + bias, on the GEMV. Grid: (slab of rows, block of columns, part of K).
//
// The launch has the most waves, slabs and parts of any panel, and those that a panel does not need leave at once.
// With several parts, each workgroup leaves its sums in `parts`, and the last to arrive adds them in index order, so
// the epilogue sees only whole sums.
#pragma once

#include "core/arrival.h"
#include "core/gemv.h"
#include "core/panels.h"

template <Element Dtype, Element Output, int INPUTS, int WIDTH, class... Panels>
struct LinearDecode {
    static constexpr int THREADS = largest_of(Panels::Product::THREADS...), RESIDENT = 0;
    static constexpr int LDS_BYTES = largest_of(sizeof(typename Panels::Product::Lds)...);
    static constexpr int BLOCKS = (Panels::BLOCKS + ...);
    static constexpr bool SEVERAL = sizeof...(Panels) > 1;

    struct Out {
        const u8* bias;  // Or null.
        u8* y;           // [rows, WIDTH]
    };

    PlainRows<Dtype, INPUTS> x;
    const u8* weights;
    Out out;
    float* parts;  // [parts, rows, WIDTH]
    u32* counters;
    u32 rows;

    // The GEMV's epilogue for a panel: y[row, column] = sum + bias[column], rounded once.
    template <class Panel, Element Stored>
    struct Store {
        static constexpr int OUTPUTS = Panel::OUTPUTS;
        static constexpr int RUN = gcd(gcd(WIDTH, Panel::FIRST_OUTPUT), gcd(OUTPUTS, Panel::Product::ROWS > 1 ? 4 : 2));
        const u8* bias;
        u8* y;

        DEVICE void finish(u32 row, u32 column, Vec<float, RUN> sums) const {
            column += Panel::FIRST_OUTPUT;
            if (bias) UNROLL for (int c = 0; c < RUN; ++c) sums[c] += load_item<Dtype>(bias, column + c);
            store_as<Stored>(y + (u64(row) * WIDTH + column) * Stored::BYTES, sums);
        }
    };

    template <int PARTS, int RUN>
    DEVICE Vec<float, RUN> sum_of_parts(u32 row, u32 column) const {
        Vec<float, RUN> each[PARTS];
        UNROLL for (int i = 0; i < PARTS; ++i) each[i] = load<float, RUN>(parts + ((i * rows + row) * WIDTH + column));
        UNROLL for (int i = 1; i < PARTS; ++i)
            UNROLL for (int c = 0; c < RUN; ++c) each[0][c] += each[i][c];
        return each[0];
    }

    template <class Panel>
    DEVICE void run_block(Panel, u32 block, void* memory) const {
        using Product = typename Panel::Product;
        constexpr int PARTS = Panel::PARTS;
        const u32 first_row = group_x() * Product::ROWS;
        if (SEVERAL && (first_row >= rows || group_z() >= PARTS || wave_id() >= Product::WAVES)) return;

        auto& lds = *static_cast<typename Product::Lds*>(memory);
        const OutputTile tile{
            .first_row = first_row,
            .rows = Product::ROWS > 1 ? smaller<u32>(rows - first_row, Product::ROWS) : 1,
            .first_column = block * Product::COLUMNS,
        };
        const typename Product::Matrix matrix(weights + Panel::AT);
        const Store<Panel, Output> whole{out.bias, out.y};
        if constexpr (PARTS == 1) {
            Product::run(matrix, tile, x.from_row(first_row), whole, lds);
        } else {
            const Store<Panel, Fp32> own_part{nullptr, reinterpret_cast<u8*>(parts + group_z() * rows * WIDTH)};
            Product::template run<PARTS>(matrix, tile, x.from_row(first_row), own_part, lds, group_z());
            if (!last_to_arrive(counters + group_x() * BLOCKS + group_y(), PARTS)) return;
            finish_tile<Product::THREADS, Product::ROWS, Product::COLUMNS>(tile, whole, [&](u32 row, u32 column) {
                const u32 output = Panel::FIRST_OUTPUT + tile.first_column + column;
                return sum_of_parts<PARTS, Store<Panel, Output>::RUN>(first_row + row, output);
            });
        }
    }

    DEVICE void run() const {
        LDS Vec<u32, 4> memory[ceil_div(LDS_BYTES, 16)];
        with_panel_of<Panels...>(group_y(), [&](auto panel, u32 block) { run_block(panel, block, memory); });
    }
};
