// The formats of quantized weights and of their scales. Each decodes exactly, and a NaN stays NaN.
//
// A further format of weights is one more `Codes`, and a further format of scales is one more `widen_scale`.
#pragma once
#include "flashcore/float8.cuh"

// Two 4-bit floats, the first in the low half.
struct e2m1x2 {
    u8 bits;
};

// 2^(bits - 127), or NaN for 255.
struct e8m0 {
    u8 bits;
};

// The value of a scale whose bits fill the low end of a register.
template <class Scale> float widen_scale(u32 bits);

template <> inline float widen_scale<f32>(u32 bits) { return __uint_as_float(bits); }

template <> inline float widen_scale<e4m3>(u32 bits) { return unpack<f16>(widen_four<f16, e4m3>(bits).x).x; }

template <> inline float widen_scale<e8m0>(u32 bits) {
    constexpr u32 least_scale = 1 << 22;
    const float power = __uint_as_float(max(bits << 23, least_scale));
    // The byte 255 has become infinity, and this turns that alone into NaN.
    return fmaf(power, 0.0f, power);
}

// The products of two pairs of f16 or bf16. Ampere has no plain multiplication of bf16, so this adds -0.
template <class T> inline u32 multiply_pairs(u32 a, u32 b) {
    constexpr u32 minus_zeros = 0x80008000;
    u32 products;
    if constexpr (is_same<T, f16>) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(a), "r"(b), "r"(minus_zeros));
    } else {
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(a), "r"(b), "r"(minus_zeros));
    }
    return products;
}

// `widen_pair<To>(word, index)` gives the codes `2 * index` and `2 * index + 1` of a word as a pair of f16 or bf16.
// This general form is for factors that are not quantized.
template <class Stored> struct Codes {
    static constexpr int bits = 8 * sizeof(Stored);

    template <class To> static u32 widen_pair(u32 word, int) { return word; }
};

template <> struct Codes<e4m3> {
    static constexpr int bits = 8;

    template <class To> static u32 widen_pair(u32 word, int index) {
        const uint2 pairs = widen_four<To, e4m3>(word);
        return index == 0 ? pairs.x : pairs.y;
    }
};

template <> struct Codes<e2m1x2> {
    static constexpr int bits = 4;

    // Each code goes to the top of a byte, under a byte of copies of its sign. A shift then takes its two exponent bits to
    // the low end of the exponent's field, and a multiplication corrects the bias. The code for 0.5 is subnormal in both.
    template <class To> static u32 widen_pair(u32 word, int index) {
        const u32 with_signs = permute_bytes(word << 4, word, 0xc480 + 0x1111 * index);
        constexpr u32 f16_two_to_the_14 = 0x74007400;
        constexpr u32 bf16_two_to_the_126 = 0x7e807e80;
        if constexpr (is_same<To, f16>) return multiply_pairs<f16>(with_signs << 5 & 0x8e008e00, f16_two_to_the_14);
        return multiply_pairs<bf16>(with_signs << 2 & 0x81c081c0, bf16_two_to_the_126);
    }
};
