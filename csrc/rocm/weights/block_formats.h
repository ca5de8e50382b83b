// GGUF's types: weight = value(code) * its group's sub-scale * its block's scale + its group's minimum.
// A type is a row of weights/formats.py, and one of three kinds of code. Each reads a run of 32 k of one column:
//
//   unpack(run, octet, pairs)  an octet as 4 pairs of fp16 in the order of k, each zero or a normal number
//   terms(run, line)           what makes the weights of that line of 16 k: weight = unpacked * scale + minimum
//   SCALE_SPAN, MINIMUM_SPAN   the k that share each term. Without minimums, theirs is 0
//
// Neither rounds a weight. Where a sub-scale times a value is exact in fp16, `unpack` applies it, and so leaves only
// one scale for a whole block. Indices into a run must be known when compiling.
#pragma once

#include "weights/minifloats.h"

// The BlockFormat of weights/formats.py, which explains each field.
struct BlockType {
    int block, run_bytes, block_bytes, bits, zero, width, sign_bits, group, sub_bits, sub_step, sub_base;
    bool has_minimum, folds;
};

// A string of bits: signs, codes, each group's sub-scale and minimum, and the scale unless its block has several runs.
struct StoredRun {
    u32 word[9], block;

    DEVICE u32 field(int at, int bits) const {
        const u32 low = word[at / 32] >> at % 32;
        return (at % 32 + bits > 32 ? low | word[at / 32 + 1] << (32 - at % 32) : low) & ((1u << bits) - 1);
    }
};

constexpr u32 BOTH_HALVES = 0x00010001;

// value * 2^power twice, in fp16, which must hold it as a normal number.
CONSTEXPR u32 fp16_pair_of(int value, int power = 0) {
    u32 digits = value < 0 ? -value : value, exponent = 15 + 10 + power;
    for (; digits < 1024; digits *= 2) --exponent;
    return (u32(value < 0) << 15 | exponent << 10 | (digits - 1024)) * BOTH_HALVES;
}

// A product as a multiply-add, which takes an fp16 factor without converting it first.
DEVICE float mixed_product(float from_half, float factor) { return multiply_add(from_half, factor, 0); }

template <BlockType TYPE>
struct BlockFields {
    static constexpr int RUN_BYTES = TYPE.run_bytes, BLOCK_BYTES = TYPE.block_bytes;
    static constexpr int CODES_AT = TYPE.sign_bits ? 32 : 0, TERMS_AT = CODES_AT + RUN_K / TYPE.width * TYPE.bits;
    static constexpr bool SCALES_GROUPS = TYPE.sub_bits && !TYPE.folds;
    static constexpr int SCALE_SPAN = SCALES_GROUPS ? TYPE.group : TYPE.block;
    static constexpr int MINIMUM_SPAN = TYPE.has_minimum ? TYPE.group : 0;
    using Codebook = NoCodebook;

    static CONSTEXPR int group_of(int line) { return line * LINE / TYPE.group; }

    // The block's scale, and then its minimum or its minimums' scale.
    static DEVICE float block_float(const StoredRun& run, int i) {
        return from_fp16(BLOCK_BYTES ? run.block : run.word[TERMS_AT / 32], i);
    }
};

// Integers of 2 to 8 bits. Even k lie in the words' low halves and odd k in the high ones, so a mask yields a pair.
// Each half holds as many whole codes as fit, above its spare bits, and those make up the last codes. In 5 bits:
//
//     bit       15-11   10-6   5-1   0
//     word 0    k 4     k 2    k 0   bit 0 of k 30
//     word 1    k 10    k 8    k 6   bit 1 of k 30
//
// A masked code is a subnormal fp16. One multiply-add makes it (sub-scale * code - zero point) * 2^-14, exactly.
template <BlockType TYPE>
struct IntegerBlocks : BlockFields<TYPE> {
    using Fields = BlockFields<TYPE>;
    static constexpr int BITS = TYPE.bits, EACH = 16 / BITS, SPARE = 16 % BITS;
    static constexpr int UNSHIFTED = smaller(3, (11 - SPARE) / BITS);  // Codes within the 11 bits that count evenly.

    struct Masked {
        u32 pair;
        int place;  // Of the codes' lowest bit.
    };

    static DEVICE Masked masked(const StoredRun& run, int pair) {
        constexpr u32 MASK = ((1u << BITS) - 1) * BOTH_HALVES;
        if (BITS == 8 && pair % 2) return {pick_bytes<0x4341>(run.word[pair / 2], 0), 0};
        if constexpr (SPARE > 0)
            if (pair >= BITS * EACH) {
                // Where it can, it goes to the place of the first whole code, whose gain it then shares.
                const int first = (pair - BITS * EACH) * BITS, lift = SPARE == 1, place = first % SPARE + lift;
                u32 joined = 0;
                UNROLL for (int i = 0; i < ceil_div(BITS, SPARE); ++i) {
                    const u32 shift = i * SPARE + lift, own = ((1u << SPARE) - 1) * BOTH_HALVES << shift;
                    joined |= run.word[first / SPARE + i] << shift & own & MASK << place;
                }
                return {joined, place};
            }
        const int shift = pair % EACH / UNSHIFTED * UNSHIFTED * BITS, place = SPARE + pair % EACH * BITS - shift;
        return {run.word[pair / EACH] >> shift & MASK << place, place};
    }

    // The groups' integers are two bytes: a sub-scale and a minimum, or two sub-scales, or two nibbles of each. They
    // are unpacked as a pair of fp16, for both groups at once. A byte on top of 1024 fills its last place exactly.
    static DEVICE u32 sub_scales(const StoredRun& run) {
        constexpr u32 MASK = TYPE.sub_bits == 4 ? 0xff0fff0f : ~0u, REST = fp16_pair_of(TYPE.sub_base - 1024);
        return add_fp16(pick_bytes<0x4140>(run.word[BITS], 0x64) & MASK, REST);
    }
    static DEVICE float minimum_integer(const StoredRun& run, int line) {
        constexpr u32 SIXTEENTH = fp16_pair_of(1, -4), REST = fp16_pair_of(-64);
        const u32 based = pick_bytes<0x4140>(run.word[BITS], 0x64) & 0xfff0fff0;
        if constexpr (TYPE.sub_bits == 8) return float(run.word[BITS] >> 8 & 255);
        else return from_fp16(multiply_add_fp16(based, SIXTEENTH, REST), line);
    }

    static DEVICE float scale(const StoredRun& run, int line) {
        const float of_block = mixed_product(Fields::block_float(run, 0), 0x1p14f);
        if constexpr (!Fields::SCALES_GROUPS) return of_block;
        else return mixed_product(from_fp16(sub_scales(run), Fields::group_of(line)), of_block);
    }

    // The weight of code 0.
    static DEVICE float least(const StoredRun& run, int line) {
        if constexpr (!TYPE.sub_bits) return Fields::block_float(run, 1);
        else return mixed_product(-Fields::block_float(run, 1), minimum_integer(run, line));
    }

    // Nearly all of a minimum comes out before any product, as a zero point: the nearest whole number of the block's
    // scales, up to 2,048. What is left is no larger than any of the group's weights, so it cannot swamp a sum however
    // large one input is. This is minus that zero point, times 2^-14.
    static DEVICE float offset(const StoredRun& run, int line) {
        constexpr int BASE = 0x44400000;  // 1.5 * 2^9, whose last place is 2^-14.
        const float based = multiply_add(least(run, line), reciprocal(scale(run, line)), bits_as<float>(BASE));
        return bits_as<float>(smaller(larger(bits_as<int>(based), BASE - 2048), BASE)) - bits_as<float>(BASE);
    }

    static DEVICE BlockTerms terms(const StoredRun& run, int line) {
        BlockTerms terms = {scale(run, line), reciprocal(scale(run, line)), 0};
        if constexpr (TYPE.has_minimum) terms.minimum = multiply_add(-offset(run, line), terms.scale, least(run, line));
        return terms;
    }

    static DEVICE void unpack(const StoredRun& run, int octet, u32* pairs) {
        // As a plain product, the compiler would compute each group's sub-scale apart.
        const auto times_sub_scale = [&](u32 pair) {
            if constexpr (!TYPE.folds) return pair;
            else return repeat_fp16(multiply_add_fp16(sub_scales(run), pair, 0), Fields::group_of(octet / 2));
        };
        constexpr u32 OF_ZERO = TYPE.zero ? fp16_pair_of(-TYPE.zero, -14) : 0;
        u32 offsets;
        if constexpr (!TYPE.has_minimum) offsets = times_sub_scale(OF_ZERO);
        else offsets = repeat_fp16(to_fp16_exact(offset(run, 0), offset(run, 1)), Fields::group_of(octet / 2));
        UNROLL for (int i = 0; i < 4; ++i) {
            const Masked codes = masked(run, 4 * octet + i);
            const u32 gain = ((15 + 10 - codes.place) << 10) * BOTH_HALVES;
            pairs[i] = multiply_add_fp16(codes.pair, times_sub_scale(gain), offsets);
        }
    }
};

// Indices into a codebook, in the order of k. `Book` has its entries in fp16, and the kernels copy them to LDS.
//
// If signs lie apart, they are the first word: that of k = 8 * octet + 2 * pair + half is bit 16 * half + 4 * pair +
// octet. Where an octet's signs have even parity, the first of them is stored flipped for a 1 in the first sub-scale.
template <BlockType TYPE, class Book>
struct CodebookBlocks : BlockFields<TYPE> {
    using Fields = BlockFields<TYPE>;
    using Codebook = Book;
    static constexpr int ENTRY_WORDS = TYPE.width / 2, OCTET_CODES = OCTET / TYPE.width;

    static DEVICE u32 parities(const StoredRun& run) {
        u32 folded = run.word[0];
        UNROLL for (int shift = 16; shift >= 4; shift /= 2) folded ^= folded >> shift;
        return TYPE.sign_bits == 7 ? folded & 15 : 0;
    }
    static DEVICE u32 stored_sub(const StoredRun& run, int line) {
        const int place = Fields::group_of(line) - (TYPE.sign_bits == 7);
        return place < 0 ? parities(run) : run.field(Fields::TERMS_AT + place * TYPE.sub_bits, TYPE.sub_bits);
    }
    // Twice, in fp16. What is stored goes on top of 1024, whose last place it fills exactly.
    static DEVICE u32 sub_scale(const StoredRun& run, int line) {
        constexpr u32 STEP = fp16_pair_of(TYPE.sub_step), REST = fp16_pair_of(TYPE.sub_base - 1024 * TYPE.sub_step);
        return multiply_add_fp16(repeat_fp16(stored_sub(run, line) | 0x6400, 0), STEP, REST);
    }
    static DEVICE float true_scale(const StoredRun& run, int line) {
        if constexpr (!Fields::SCALES_GROUPS) return Fields::block_float(run, 0);
        else return mixed_product(Fields::block_float(run, 0), from_fp16(sub_scale(run, line), 0));
    }

    // Sums are divided by the scale. So one of zero counts as 1, and its values as zero.
    static DEVICE BlockTerms terms(const StoredRun& run, int line) {
        const float scale = true_scale(run, line) == 0 ? 1 : true_scale(run, line);
        return {scale, reciprocal(scale), 0};
    }

    static DEVICE void unpack(const StoredRun& run, int octet, u32* pairs) {
        u32 gain = 0x3c003c00;  // 1
        if constexpr (TYPE.folds) gain = sub_scale(run, octet / 2);
        if (true_scale(run, octet / 2) == 0) gain = 0;
        UNROLL for (int i = 0; i < OCTET_CODES; ++i) {
            const u32 index = run.field(Fields::CODES_AT + (octet * OCTET_CODES + i) * TYPE.bits, TYPE.bits);
            const auto entry = look_up<Book, ENTRY_WORDS>(index);
            UNROLL for (int j = 0; j < ENTRY_WORDS; ++j) pairs[i * ENTRY_WORDS + j] = entry[j];
        }
        const u32 signs = run.word[0] ^ parities(run);
        UNROLL for (int i = 0; i < 4; ++i) {
            const u32 signed_gain = TYPE.sign_bits ? and_or(signs << (15 - 4 * i - octet), 0x80008000, gain) : gain;
            pairs[i] = multiply_fp16(pairs[i], signed_gain);
        }
    }
};

// MXFP4, whose scale is the exponent of an fp32.
template <BlockType TYPE>
struct E2m1Blocks : BlockFields<TYPE> {
    static DEVICE BlockTerms terms(const StoredRun& run, int) {
        const u32 bits = run.field(BlockFields<TYPE>::TERMS_AT, 8) << 23;
        return {bits_as<float>(larger(bits, 1u << 22)), invert_power_of_two(bits_as<float>(bits)), 0};
    }
    static DEVICE void unpack(const StoredRun& run, int octet, u32* pairs) { E2m1::unpack(run.word + octet, 0, pairs); }
};
