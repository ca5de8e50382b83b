// A Format says how codes become pairs of 16-bit floats, and how they are scaled: weight = value(code) * scale.
// Where the bytes lie is a Layout's business. Each Format has
//
//   BITS                        of a code, so an octet of one column is BITS / 4 words
//   Value                       the type of its pairs
//   unpack(codes, zero, pairs)  an octet's values, exactly, as 4 pairs in the order of k
//
// and a quantised one, for the two neighbouring columns that a lane holds,
//
//   SCALE_BYTES, ZERO_BYTES     what they store for a group of k
//   SHARED_SCALES               whether all such pairs of a strip have the same scales
//   terms(group, column)        one column's zero point and scale, from those bytes
//
// GGUF's types have more to a weight, and block_formats.h gives their interface.
#pragma once

#include "hardware/elements.h"
#include "weights/codebook.h"

constexpr int GEMM_COLUMNS = 256;  // Of a workgroup, so no lane is past the end of a multiple of them.

struct StoredGroup {
    u32 scales[2], zeros;
};

struct Terms {
    u32 zero;
    float scale;
    u32 scale_pair;  // The scale twice, in fp16, where that holds it.
};

// For sums that are kept in units of their group's scale: moves on to the next group's, and returns what the sums must
// be multiplied by. A column's largest scale is near 2^11, so a scale of zero can count as 2^-60.
DEVICE float change_unit(float& unit, Terms next) {
    const float before = unit;
    unit = next.scale + 0x1p-60f;
    return before * reciprocal(unit);
}

// The k of a column that GGUF's types are packed by.
constexpr int RUN_K = 32;

// weight = what is unpacked * scale + minimum. The scale is never zero.
struct BlockTerms {
    float scale, inverse, minimum;
};

DEVICE float change_unit(float& unit, BlockTerms next) {
    const float before = unit;
    unit = next.scale;
    return before * next.inverse;
}

// A Layout of such runs. Its minimums meet the sum of each MINIMUM_SPAN inputs, which is made as they are staged.
template <class Matrix>
concept InRuns = requires { Matrix::MINIMUM_SPAN; };
template <class Matrix>
CONSTEXPR int minimum_span() {
    if constexpr (InRuns<Matrix>) return Matrix::MINIMUM_SPAN;
    else return 0;
}

// A Layout whose Format says that its scales go up to 2^127.
template <class Matrix>
concept ReachesFp32Limit = Matrix::Format::REACHES_FP32_LIMIT;

// What most quantised formats have in common.
struct Quantised {
    using Value = Fp16;
    static constexpr bool SHARED_SCALES = false;
    static constexpr int ZERO_BYTES = 0;

    static DEVICE Terms of_fp16(u32 scales, int column, u32 zero = 0) {
        return {zero, from_fp16(scales, column), repeat_fp16(scales, column)};
    }
};

// A weight as it is: fp16 or bf16.
template <class Type>
struct Unquantised {
    using Value = Type;
    static constexpr int BITS = 16;

    static DEVICE void unpack(const u32* codes, u32, u32* pairs) {
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = codes[i];
    }
};
