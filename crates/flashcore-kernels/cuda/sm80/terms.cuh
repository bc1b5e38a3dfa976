// f32 products on bf16 tensor cores, by operand splitting (Henry, Tang and Heinecke, arXiv 1904.06376).
//
//     x = x0 + x1 + x2                     three bf16 terms hold all 24 bits of an f32, and have its exponent range
//     a * b = sum of ai * bj, i + j <= 2   six products; the other three are smaller than the rounding of f32
//
// That takes as many tensor-core cycles as 3xTF32, which keeps only 22 bits. An operand of a narrower type is one term.
#pragma once
#include "attention/branchless.cuh"
#include "flashcore/float8.cuh"
#include "flashcore/mma.cuh"

// How tensor cores take values of the type `T`.
template <class T> struct OnTensorCores {
    using Factor = T;
    static constexpr int terms = 1;
};

template <> struct OnTensorCores<float> {
    using Factor = bf16;
    static constexpr int terms = 3;
};

// Whether an infinity must give an infinite product, as in f32. Where it need not, it gives NaN, and splitting is cheaper.
enum class Range { finite, any };

// Splits two values into pairs of `Factor`, the largest first. One term alone is a rounding.
//
// An infinity becomes (1, 0, inf), with its sign. The last term meets only the other operand's first, so neither a zero
// term nor one of the other sign turns the product into NaN.
template <class Factor, Range Values = Range::finite, int Terms> INLINE inline void split_pair(float2 pair, u32 (&terms)[Terms]) {
    if constexpr (Terms == 1) {
        terms[0] = pack<Factor>(pair.x, pair.y);
    } else {
        const auto if_finite = [](float value, float finite, float other) INLINE {
            return Values == Range::any ? select(fabsf(value) < infinity(), finite, other) : finite;
        };
        constexpr u32 minus_one = 0xbf800000;
        const auto finite_part = [&](float value) INLINE { return if_finite(value, value, __uint_as_float(__float_as_uint(value) & minus_one)); };
        float2 rest = {finite_part(pair.x), finite_part(pair.y)};
        // The first term is truncated, since rounding would take the largest values of f32 to infinity.
        terms[0] = permute_bytes(__float_as_uint(rest.x), __float_as_uint(rest.y), 0x7632);
        UNROLL
        for (int term = 1; term < Terms; ++term) {
            const u32 taken = terms[term - 1];
            rest = {rest.x - __uint_as_float(taken << 16), rest.y - __uint_as_float(taken & 0xffff0000)};
            if (term == Terms - 1) rest = {if_finite(pair.x, rest.x, pair.x), if_finite(pair.y, rest.y, pair.y)};
            terms[term] = pack<bf16>(rest.x, rest.y);
        }
    }
}

// Splits `2 * Pairs` consecutive values into the registers of each term.
template <class Factor, Range Values = Range::finite, int Terms, int Pairs>
INLINE inline void split_values(const float* values, u32 (&registers)[Terms][Pairs]) {
    UNROLL
    for (int pair = 0; pair < Pairs; ++pair) {
        u32 terms[Terms];
        split_pair<Factor, Values>({values[2 * pair], values[2 * pair + 1]}, terms);
        UNROLL
        for (int term = 0; term < Terms; ++term) registers[term][pair] = terms[term];
    }
}

// Whether `ldmatrix` transposes what it loads.
enum class Transpose { no, yes };

// Loads 16x16 values of each term, from tiles that are `term_bytes` apart.
template <Transpose Order = Transpose::no, int Terms> INLINE inline void load_terms(u32 (&to)[Terms][4], u32 address, u32 term_bytes) {
    UNROLL
    for (int term = 0; term < Terms; ++term) {
        if constexpr (Order == Transpose::yes) {
            load_matrices_transposed(to[term], address + term * term_bytes);
        } else {
            load_matrices(to[term], address + term * term_bytes);
        }
    }
}

template <class Factor, int Terms> INLINE inline void negate_terms(u32 (&registers)[Terms][4]) {
    constexpr u32 sign_bits = sizeof(Factor) == 1 ? 0x80808080 : 0x80008000;
    UNROLL
    for (int at = 0; at < 4 * Terms; ++at) registers[at / 4][at % 4] ^= sign_bits;
}

// sums += the products of terms whose orders add up to `first_order` or more, the smallest first. B is the two registers from
// `first` on of each of its terms.
template <class Factor, int LeftTerms, int RightTerms, int Registers>
INLINE inline void add_term_products(float* sums, const u32 (&a)[LeftTerms][4], const u32 (&b)[RightTerms][Registers], int first, int first_order) {
    static_assert(RightTerms <= LeftTerms);
    UNROLL
    for (int order = LeftTerms - 1; order >= first_order; --order) {
        UNROLL
        for (int term = 0; term < RightTerms && term <= order; ++term) mma<Factor>(sums, a[order - term], b[term][first], b[term][first + 1]);
    }
}

// d += a * b for a 16x8 tile.
template <class Factor, int LeftTerms, int RightTerms, int Registers>
INLINE inline void multiply_add(float* d, const u32 (&a)[LeftTerms][4], const u32 (&b)[RightTerms][Registers], int first = 0) {
    if constexpr (LeftTerms == 1) return add_term_products<Factor>(d, a, b, first, 0);
    // Tensor cores round their sums toward zero, and that bias grows with the length of a sum (Ootomo and Yokota, arXiv
    // 2203.03341). So they start from zero, and an f32 addition keeps the total.
    float sums[4] = {};
    add_term_products<Factor>(sums, a, b, first, 0);
    UNROLL
    for (int at = 0; at < 4; ++at) d[at] += sums[at];
}

// How far to unroll a loop of `steps` k-steps that each add to `values` accumulators. ptxas puts the f32 additions of
// `multiply_add` off to the end of straight code, so each unrolled step of split operands takes `values` more registers.
constexpr int unrolled_steps(int terms, int steps, int values) {
    constexpr int spare_registers = 32;
    return terms == 1 ? steps : values < spare_registers ? spare_registers / values : 1;
}
