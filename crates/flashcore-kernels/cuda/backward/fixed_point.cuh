// Exact sums of f32 that any thread may add to in any order. `src/backward/fixed_point.rs` describes them.
#pragma once
#include "flashcore/common.cuh"

struct FixedPoint {
    static constexpr int words_in_sum = 5;
    static constexpr int unit_exponent = -151;
    static constexpr u64 plus_infinity = 1, minus_infinity = 2, not_a_number = 3;

    u64* words;

    u64* sum(u64 place) const { return words + words_in_sum * place; }

    INLINE void add(u32 place, float value) const {
        const u32 bits = __float_as_uint(value);
        const int exponent = bits >> 23 & 0xff;
        if (exponent == 0xff) {
            atomicOr(sum(place), value > 0.0f ? plus_infinity : value < 0.0f ? minus_infinity : not_a_number);
            return;
        }
        const i64 magnitude = bits & 0x7fffff | (exponent > 0 ? 0x800000 : 0);
        const i64 significand = int(bits) < 0 ? -magnitude : magnitude;
        // Its last bit stands for 2^(exponent - 150).
        const int shift = max(exponent, 1) - 150 - unit_exponent;
        i64 digit = u64(significand) << shift % 64;
        i64 rest = (significand >> 1 >> (63 - shift % 64)) + (digit < 0);
        NO_UNROLL
        for (int word = shift / 64; word < words_in_sum && (digit | rest) != 0; ++word) {
            const i64 before = digit != 0 ? atomicAdd(sum(place) + word, u64(digit)) : 0;
            const i64 after = u64(before) + u64(digit);
            digit = rest + (digit > 0 && after < before) - (digit < 0 && after > before);
            rest = 0;
        }
    }

    INLINE float total(u32 place) const {
        const u64 flags = sum(place)[0] & not_a_number;
        if (flags != 0) return (flags & plus_infinity ? infinity() : 0.0f) - (flags & minus_infinity ? infinity() : 0.0f);
        // The signed digits become one integer in two's complement, in halves of a word.
        u32 halves[2 * words_in_sum];
        i64 borrow = 0;
        UNROLL
        for (int word = 0; word < words_in_sum; ++word) {
            const i64 digit = sum(place)[word];
            const u64 bits = u64(digit) + u64(borrow);
            halves[2 * word] = u32(bits);
            halves[2 * word + 1] = u32(bits >> 32);
            if (digit != 0) borrow = digit < 0 ? -1 : 0;
        }
        // Its leading 31 bits or more are kept, with a sticky bit for the rest, so that it is rounded only once.
        constexpr i64 enough = 1 << 30;
        i64 leading = borrow;
        int exponent = 64 * words_in_sum + unit_exponent;
        UNROLL
        for (int half = 2 * words_in_sum - 1; half >= 0; --half) {
            if (-enough < leading && leading < enough) {
                leading = u64(leading) << 32 | halves[half];
                exponent -= 32;
            } else {
                leading |= halves[half] != 0;
            }
        }
        return ldexpf(float(leading), exponent);
    }
};
