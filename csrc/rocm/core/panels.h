// A dense layer's columns in panels, each a matrix with its own format and tile. One launch takes them all:
//
//     outputs    |  q, k in Q3_K           |  v in Q5_K  |
//     blocks     |  0  |  1  |  2  |  3    |  4  |  5    |     A workgroup takes one block of one panel.
#pragma once

#include "hardware/common.h"

struct PanelPlace {
    int first_output, outputs;
    int parts;  // Of K, each with its own workgroups.
    u64 at;     // Its first byte in the layer's weights.
};

// `Product` has the panel's Matrix, and the COLUMNS and THREADS of a workgroup.
template <class Product_, PanelPlace PLACE>
struct Panel {
    using Product = Product_;
    static constexpr int FIRST_OUTPUT = PLACE.first_output, OUTPUTS = PLACE.outputs, PARTS = PLACE.parts;
    static constexpr int BLOCKS = ceil_div(OUTPUTS, Product::COLUMNS);
    static constexpr u64 AT = PLACE.at;
};

template <class... Values>
CONSTEXPR int largest_of(Values... values) {
    int largest = 0;
    ((largest = larger<int>(largest, values)), ...);
    return largest;
}

// Calls work(Panel{}, the block within that panel). Blocks past the end go to the last panel.
template <class First, class... Rest, class Work>
DEVICE void with_panel_of(u32 block, Work work) {
    if constexpr (sizeof...(Rest) > 0)
        if (block >= First::BLOCKS) return with_panel_of<Rest...>(block - First::BLOCKS, work);
    work(First{}, block);
}
