// The online softmax of the two rows that a thread holds of a warp's 16. Four neighbouring lanes share each row.
#pragma once
#include "forward/epilogue.cuh"
#include "forward/scores.cuh"

// 2^x on the FMA pipe, which is idle while exponentials bound a narrow head. Its relative error is below 4e-6, far
// below the rounding of a weight. It gives 0 from -126.5 down, and passes a NaN on.
inline float polynomial_exp2(float x) {
    // Adding this rounds to an integer, and leaves the result's biased exponent in the low bits.
    constexpr float rounder = 12582912.0f + 127.0f;
    asm("max.NaN.f32 %0, %0, 0fC2FE0000;" : "+f"(x));
    const float rounded = __fadd_rn(x, rounder), f = x - __fadd_rn(rounded, -rounder);
    const float series = 1.0f + f * (0.693124190f + f * (0.240240990f + f * (0.0559064250f + f * 0.00958285300f)));
    return series * __uint_as_float(__float_as_uint(rounded) << 23);
}

// Up to an eighth more than 1 / x, with no use of the special function unit, which the exponentials keep busy.
inline float rough_reciprocal(float x) { return __uint_as_float(0x7f000000 - __float_as_uint(x)); }

// Weights of 8 bits have little range, so the largest of each step is lifted to 2^8, near the top of it. For that the row maximum
// is the step's own, as long as that is within about 2^-32 of the highest so far. The output is f32, and has room for this.
constexpr bool weights_are_8_bit = sizeof(ValueFactor) == 1;
constexpr float weight_lift = 8.0f;
constexpr float lowest_max = 32.0f;

class Softmax {
    // A scale of zero would turn the -inf of a hidden key into NaN; the least normal one gives the same weights.
    static constexpr float least_scale = 0x1p-126f;

    // Only the scales of 8-bit values make the rows' differ, or make one negative.
    float scale[2];
    float row_max[2] = {-infinity(), -infinity()};
    float highest_max[2] = {-infinity(), -infinity()};
    // This thread's part of the row's sum.
    float sum[2] = {0.0f, 0.0f};
    float correction[2];

    // A weight is exp2(score * rate - offset), in one multiply-add.
    struct Exponent {
        float rate, offset;
    };

    // What the rules have left for the softmax to multiply a head's scores by.
    static float scale_of(const Scoring& scoring, const Sequence& sequence, int head) {
        if constexpr (softmax_applies_cap<precision>) return fminf(fmaxf(scoring.softcap, least_scale), 1.0f / least_scale);
        if constexpr (scores_are_scaled) return 1.0f;
        const float own = scoring.scale_of(sequence, head);
        if constexpr (!Config::has_scales) return fmaxf(own, least_scale);
        return fabsf(own) < least_scale ? least_scale : own;
    }

    float magnitude(int half) const { return Config::has_scales ? fabsf(scale[half]) : scale[half]; }

    // A large offset is too coarse for the lift, which could then take a weight out of range.
    static float offset_of(float top, float rate) {
        const float offset = __fmul_rn(top, rate);
        return weights_are_8_bit && fabsf(offset) < 0x1p20f ? offset - weight_lift : offset;
    }

    // The offset's rounding error is common to the row and cancels, until it grows large enough to overflow the
    // weights. From there, where one ulp of a score already moves its weight 16-fold, the rate drops to a power of two
    // and the product is exact.
    Exponent exponent(int half, float max_of_row) const {
        const float top = max_of_row == -infinity() ? 0.0f : max_of_row, exact = magnitude(half) * log2_e;
        const float rate = fabsf(top * exact) < 0x1p26f ? exact : __uint_as_float(__float_as_uint(exact) & 0x7f800000);
        return {rate, offset_of(top, rate)};
    }

    // ln(total / 2^rounding). The error of `lg2.approx` grows with its result, so it gets only the part within a factor of √2 of 1.
    static float fast_log_of(float total, float rounding) {
        constexpr int root_of_half = 0x3f3504f3, fraction_bits = 23, exponent_bias = 127;
        constexpr float lift = weights_are_8_bit ? weight_lift : 0.0f;
        const int whole = (__float_as_int(total) - root_of_half) >> fraction_bits;
        const float near_one = total * __int_as_float(u32(exponent_bias - whole) << fraction_bits);
        return fmaf(whole - lift, ln_2, (fast_log2(near_one) - (rounding - lift)) * ln_2);
    }

    INLINE Exponent move_row_max(int half, float top) {
        const Exponent next = exponent(half, top);
        correction[half] = fast_exp2(offset_of(row_max[half], next.rate) - next.offset);
        row_max[half] = top;
        return next;
    }

  public:
    // The rows start at `first_row` of the tile.
    INLINE Softmax(const Scoring& scoring, const Tile& tile, int first_row) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            scale[half] = scale_of(scoring, tile.sequence, tile.head(first_row + Scores::row(half)));
        }
    }

    // Gives dot products the sign of their row's scale. It comes before the rules.
    INLINE void orient(Scores& scores) const {
        if (Config::has_scales && !scores_are_scaled && __any_sync(all_lanes, fminf(scale[0], scale[1]) < 0.0f)) {
            scores.scale_rows({copysignf(1.0f, scale[0]), copysignf(1.0f, scale[1])});
        }
    }

    // What a row's maximum is with these scores.
    INLINE float new_max(const Scores& scores, int half) {
        // Two chains for each row halve the latency.
        float even = weights_are_8_bit ? scores.in_row(half, 0) : fmaxf(row_max[half], scores.in_row(half, 0));
        float odd = scores.in_row(half, 1);
        UNROLL
        for (int at = 2; at < Scores::values_in_row; at += 2) {
            even = fmaxf(even, scores.in_row(half, at));
            odd = fmaxf(odd, scores.in_row(half, at + 1));
        }
        const float top = max_across_row(fmaxf(even, odd));
        if constexpr (!weights_are_8_bit) return top;
        highest_max[half] = fmaxf(highest_max[half], top);
        // The limit keeps the depth finite.
        return fmaxf(top, highest_max[half] - lowest_max * ln_2 * rough_reciprocal(fmaxf(magnitude(half), 0x1p-100f)));
    }

    // Turns a row of scores into weights under the row maximum `top`.
    INLINE void weigh(Scores& scores, int half, float top) {
        const auto [rate, offset] = move_row_max(half, top);
        UNROLL
        for (int at = 0; at < Scores::values_in_row; ++at) {
            float& value = scores.in_row(half, at);
            const float power = fmaf(value, rate, -offset);
            value = at / 2 % 8 < Config::polynomial_pairs ? polynomial_exp2(power) : fast_exp2(power);
            sum[half] = at == 0 ? fmaf(sum[half], correction[half], value) : sum[half] + value;
        }
    }

    // Turns a tile of scores into weights. Weighted sums of earlier tiles then need `rescale`.
    INLINE void update(Scores& scores) {
        UNROLL
        for (int half = 0; half < 2; ++half) weigh(scores, half, new_max(scores, half));
    }

    float2 row_maxes() const { return {row_max[0], row_max[1]}; }

    // In place of `update`, for a step whose weights another warp has made, which left it with these row maxima.
    INLINE void follow(float2 tops) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            move_row_max(half, half == 0 ? tops.x : tops.y);
            sum[half] *= correction[half];
        }
    }

    INLINE void rescale(Output& out) const { out.scale_rows(correction); }

    // For a kernel that rescales later.
    INLINE void copy_corrections(float (&to)[2]) const {
        to[0] = correction[0];
        to[1] = correction[1];
    }

    INLINE float row_sum(int half) const { return sum_across_row(sum[half]); }

    INLINE void set_row_sums(const float (&sums)[2]) {
        UNROLL
        for (int half = 0; half < 2; ++half) sum[half] = Scores::first_column() == 0 ? sums[half] : 0.0f;
    }

    // Gives each row's log-sum-exp. A last `rescale` then normalises the output.
    INLINE void finish(const Scoring& scoring, const Tile& tile, int first_row, float (&lse)[2]) {
        constexpr bool is_exact = precision == Precision::exact;
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int head = tile.head(first_row + Scores::row(half));
            const float total = row_sum(half);
            const auto [rate, offset] = exponent(half, row_max[half]);
            const bool is_flat = !scores_are_scaled && scoring.scale_of(tile.sequence, head) == 0.0f;
            const float top = is_flat ? 0.0f : row_max[half];
            const float rounding = is_flat ? -offset_of(0.0f, 0.0f) : fmaf(top, rate, -offset);
            // The sum is below 1 by no more than the rounding, which is taken out first.
            const float logarithm = is_exact ? log_of_weights(total * fast_exp2(-rounding)) : fast_log_of(total, rounding);
            lse[half] = select(total == 0.0f, -infinity(), fmaf(top, magnitude(half), logarithm));
            correction[half] = select(total == 0.0f, 0.0f, is_exact ? reciprocal(total) : fast_reciprocal(total));
            if (Config::dropout) correction[half] *= scoring.dropout.gain;
            if (Config::has_scales) correction[half] *= scoring.scales.of_values(tile.sequence.index, head);
            if (Config::sinks && tile.is_first_split()) correction[half] *= scoring.update_with_sink(lse[half], head);
        }
    }
};
