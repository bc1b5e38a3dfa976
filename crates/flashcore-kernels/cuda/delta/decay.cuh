// Decays between the 16 tokens of a chunk, as factors that are never above one.
//
// With a decay for each key column, the product of tokens i > j is Σ_d x_id y_jd Π_{j < t ≤ i} a_td. To run on the tensor
// cores, the decay must split into a factor of i and one of j, and the usual exp(G_i) exp(−G_j) overflows. So the chunk
// is halved again and again. At each level, the pairs whose tokens lie in the two halves of one block split their decay
// at the block's middle. Each pair belongs to one level, and each token has one factor at each level.
//
// Only products of decays are formed, never a quotient or a difference of sums. So a decay of any steepness, even one
// of zero, costs no accuracy in the milder ones around it.
#pragma once
#include "delta/params.cuh"
#include "delta/square.cuh"

constexpr int chunk_tokens = 16, levels = 4;

// The level of the pair of these two tokens.
constexpr bool is_at_level(int first, int second, int level) { return (first ^ second) >> level == 1; }

// The axis of a square that runs over the tokens.
enum class Tokens { rows, columns };

// Whether the token of an element is in the later half of its block at this level.
template <Tokens Axis> inline bool is_in_later_half(int at, int level) {
    return (Axis == Tokens::rows ? Square::row(at) : Square::column(at)) >> level & 1;
}

// Given a value for each half of a block at this level, that of the other half.
template <Tokens Axis> inline Square of_other_half(const Square& halves, int level) {
    if (Axis == Tokens::rows) {
        return Square::of([&](int at) { return level == 3 ? halves[at ^ 2] : __shfl_xor_sync(all_lanes, halves[at], 4 << level); });
    }
    if (level == 0 || level == 3) return Square::of([&](int at) { return halves[at ^ (level == 0 ? 1 : 4)]; });
    // A lane's two neighbouring tokens are in one half by now.
    Square other;
    UNROLL
    for (int at = 0; at < Square::count; at += 2) {
        other.values[at] = other.values[at + 1] = __shfl_xor_sync(all_lanes, halves[at], level);
    }
    return other;
}

// Products of decays within blocks of tokens, which start as single tokens and double with each `merge`.
template <Tokens Axis> struct Decays {
    // From the block's start through a token, from behind it to the block's end, and of the whole block.
    Square prefix, suffix, total;

    static Decays of_tokens(const Square& gates) {
        const Square decays = Square::of([&](int at) { return decay_of(gates[at]); });
        return {decays, Square::filled(1.0f), decays};
    }

    // Each token's factor for the pairs of this level, once all lower levels are merged.
    Square factors(int level) const {
        return Square::of([&](int at) { return is_in_later_half<Axis>(at, level) ? prefix[at] : suffix[at]; });
    }

    void merge(int level) {
        const Square other = of_other_half<Axis>(total, level);
        UNROLL
        for (int at = 0; at < Square::count; ++at) {
            if (is_in_later_half<Axis>(at, level)) {
                prefix.values[at] *= other[at];
            } else {
                suffix.values[at] *= other[at];
            }
        }
        total = total * other;
    }
};
