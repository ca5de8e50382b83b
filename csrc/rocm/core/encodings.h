// The forms in which activations meet weights: value = stored * x_scale.
#pragma once

#include "weights/format.h"

//   BYTES                            of a stored value
//   BLOCK                            how many values share an x_scale, or 0
//   ROW_SCALED                       whether a whole row shares one instead
//   unpack<Format>(codes, zero, w)   an octet of weights, times GAIN
//   dot(w, x, sum)                   one word of each
//
// and, for floats,
//
//   from_pairs<Type>(pairs, w)       an octet of weights that are already unpacked
//   sum_of(x)                        the sum of an octet of activations
//
// and, where there is an x_scale,
//
//   peak_of, scale_for               the x_scale, from the bits of the largest magnitude
//   encode(values, x_scale, words)   an octet of activations
template <class T>
concept ActEncoding = requires(u32 word, typename T::Sum sum) {
    { int(T::BYTES) };
    { int(T::BLOCK) };
    { int(T::GAIN) };
    { bool(T::ROW_SCALED) };
    { T::dot(word, word, sum) } -> Same<typename T::Sum>;
};

// The x_scale is the power of two that puts the peak in [2^14, 2^15).
struct PowerOfTwoScale {
    static constexpr bool ROW_SCALED = true;

    // It skips a NaN, which a float carries by itself.
    static DEVICE u32 peak_of(const float (&values)[OCTET], u32 so_far = 0) {
        float peak = bits_as<float>(so_far);
        UNROLL for (int i = 0; i < OCTET; ++i) peak = larger_number(peak, magnitude(values[i]));
        return bits_as<u32>(peak);
    }
    // Zeros still get an x_scale with a finite inverse.
    static DEVICE float scale_for(u32 peak) {
        return bits_as<float>((larger(peak, 16u << 23) & 0x7f800000) - (14u << 23));
    }
};

// fp16, for v_dot2. Scaled, bf16 and fp32 values fit, and whatever is left subnormal, which a dot may flush, is 2^-28
// of the peak.
struct ActFp16 : PowerOfTwoScale {
    static constexpr int BYTES = 2, BLOCK = 0, GAIN = 1;
    using Sum = float;

    // EXACT says that the values have no more than fp16's precision.
    template <bool EXACT>
    static DEVICE void encode(const float (&values)[OCTET], float x_scale, u32* words) {
        const float inverse = invert_power_of_two(x_scale);
        UNROLL for (int i = 0; i < 4; ++i) {
            const float low = values[2 * i] * inverse, high = values[2 * i + 1] * inverse;
            words[i] = EXACT ? to_fp16_exact(low, high) : to_fp16(low, high);
        }
    }

    template <class Format>
    static DEVICE void unpack(const u32* codes, u32 zero, u32* words) {
        static_assert(SAME<typename Format::Value, Fp16>);
        Format::unpack(codes, zero, words);
    }
    template <Element Type>
    static DEVICE void from_pairs(const u32* pairs, u32* words) {
        static_assert(SAME<Type, Fp16>);
        UNROLL for (int i = 0; i < 4; ++i) words[i] = pairs[i];
    }
    static DEVICE float dot(u32 w, u32 x, float sum) { return dot2(w, x, sum); }
    static DEVICE float sum_of(const u32* words) {
        float sum = 0;
        UNROLL for (int i = 0; i < 4; ++i) sum = dot2(0x3c003c00, words[i], sum);
        return sum;
    }
};

// An integer n of up to 22 bits, added to this float or to its bits, gives the same bits: a conversion for free.
constexpr float INTEGER_BASE = 0x1.8p23f;
constexpr int INTEGER_BASE_BITS = 0x4b400000;

// int8, for v_dot4, in the order in which the weights' Format unpacks. The x_scale is peak / 127.
// A NaN or an infinity makes it, and so the whole row's result, not finite.
template <class Format, int BLOCK_>
struct ActInt8 {
    static constexpr int BYTES = 1, BLOCK = BLOCK_, GAIN = Format::BYTE_GAIN;
    static constexpr bool ROW_SCALED = false;
    using Sum = int;

    // These bits order as the magnitudes do, with NaN on top.
    static DEVICE u32 peak_of(const float (&values)[OCTET], u32 peak = 0) {
        UNROLL for (int i = 0; i < OCTET; ++i) peak = larger(peak, bits_as<u32>(values[i]) & 0x7fffffff);
        return peak;
    }
    // Two spare bits make INTEGER_BASE * x_scale exact.
    static DEVICE float scale_for(u32 peak) {
        return bits_as<float>(bits_as<u32>(bits_as<float>(larger(peak, 16u << 23)) * (1.0f / 127)) & ~3u);
    }

    template <bool>
    static DEVICE void encode(const float (&values)[OCTET], float x_scale, u32* words) {
        const float inverse = reciprocal(x_scale);
        const auto byte = [&](int i) {
            return bits_as<u32>(multiply_add(values[Format::byte_k(i)], inverse, INTEGER_BASE));
        };
        const auto two = [&](int i) { return pick_bytes<0x0040>(byte(i), byte(i + 1)); };
        UNROLL for (int i = 0; i < 2; ++i) words[i] = pick_bytes<0x5410>(two(4 * i), two(4 * i + 2));
    }

    template <class>
    static DEVICE void unpack(const u32* codes, u32 zero, u32* words) { Format::unpack_bytes(codes, zero, words); }
    static DEVICE int dot(u32 w, u32 x, int sum) { return dot4(w, x, sum); }
};

// fp32, for the GEMV alone. It rounds and flushes nothing, and takes an instruction for each product.
struct Fp32Products {
    static constexpr int BYTES = 4, BLOCK = 0, GAIN = 1;
    using Sum = float;

    template <class Format>
    static DEVICE void unpack(const u32* codes, u32 zero, u32* words) {
        u32 pairs[4];
        Format::unpack(codes, zero, pairs);
        from_pairs<typename Format::Value>(pairs, words);
    }
    template <Element Type>
    static DEVICE void from_pairs(const u32* pairs, u32* words) {
        UNROLL for (int i = 0; i < OCTET; ++i) words[i] = bits_as<u32>(Type::item(pairs, i));
    }
    static DEVICE float dot(u32 w, u32 x, float sum) { return multiply_add(bits_as<float>(w), bits_as<float>(x), sum); }
    static DEVICE float sum_of(const u32* words) {
        float sum = bits_as<float>(words[0]);
        UNROLL for (int i = 1; i < OCTET; ++i) sum += bits_as<float>(words[i]);
        return sum;
    }
};

struct ActFp32 : Fp32Products {
    static constexpr bool ROW_SCALED = false;
};

// For several bf16 rows against quantised weights. Their sums grow by up to 2^88 in `change_unit`, so the rows
// themselves must be kept small.
struct ActScaledFp32 : Fp32Products, PowerOfTwoScale {
    template <bool>
    static DEVICE void encode(const float (&values)[OCTET], float x_scale, u32* words) {
        UNROLL for (int i = 0; i < OCTET; ++i) words[i] = bits_as<u32>(values[i] * invert_power_of_two(x_scale));
    }
};

// The sums of each SPAN of K staged values, for weights that have minimums.
template <int ROWS, int K, int SPAN>
struct alignas(16) InputSums {
    float x_sums[K / SPAN][ROWS];

    // Neighbouring lanes have neighbouring octets, and all of a wave's call this.
    template <class Encoding>
    DEVICE void keep_sum(u32 row, u32 octet, const u32* words, bool is_staged) {
        const float sum = sum_of_lanes<1, SPAN / LINE>(Encoding::sum_of(words));
        if (is_staged && octet % (SPAN / OCTET) == 0) x_sums[octet / (SPAN / OCTET)][row] = sum;
    }
};
template <int ROWS, int K>
struct InputSums<ROWS, K, 0> {
    template <class Encoding>
    DEVICE void keep_sum(u32, u32, const u32*, bool) {}
};

// Encodes an octet into memory.
template <ActEncoding Encoding, bool EXACT>
DEVICE void store_encoded(u8* to, const float (&values)[OCTET], float x_scale) {
    Vec<u32, 2 * Encoding::BYTES> words;
    Encoding::template encode<EXACT>(values, x_scale, words.item);
    store(to, words);
}
