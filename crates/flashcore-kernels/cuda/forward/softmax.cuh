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

class Softmax {
    float scale;
    float peak[2] = {-infinity(), -infinity()};
    // This thread's part of the row's sum.
    float sum[2] = {0.0f, 0.0f};
    float correction[2];

    // A weight is exp2(score * rate - offset), in one multiply-add.
    struct Exponent {
        float rate, offset;
    };

    // The offset's rounding error is common to the row and cancels, until it grows large enough to overflow the
    // weights. From there, where one ulp of a score already moves its weight 16-fold, the rate drops to a power of two
    // and the product is exact.
    Exponent exponent(float row_peak) const {
        const float top = row_peak == -infinity() ? 0.0f : row_peak, exact = scale * log2_e;
        const float rate = fabsf(top * exact) < 0x1p26f ? exact : __uint_as_float(__float_as_uint(exact) & 0x7f800000);
        return {rate, __fmul_rn(top, rate)};
    }

  public:
    // A scale of zero would turn the -inf of a hidden key into NaN; the least normal one gives the same weights.
    explicit Softmax(const Scoring& scoring) : scale(scores_are_scaled ? 1.0f : fmaxf(scoring.scale, 0x1p-126f)) {}

    // Turns a tile of scores into weights. Weighted sums of earlier tiles then need `rescale`.
    INLINE void absorb(Scores& scores) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            // Two chains for each row halve the latency.
            float even = fmaxf(peak[half], scores.in_row(half, 0));
            float odd = scores.in_row(half, 1);
            UNROLL
            for (int at = 2; at < Scores::values_in_row; at += 2) {
                even = fmaxf(even, scores.in_row(half, at));
                odd = fmaxf(odd, scores.in_row(half, at + 1));
            }
            const float top = max_across_row(fmaxf(even, odd));
            const auto [rate, offset] = exponent(top);
            correction[half] = fast_exp2(__fmul_rn(peak[half], rate) - offset);
            peak[half] = top;
            UNROLL
            for (int at = 0; at < Scores::values_in_row; ++at) {
                float& value = scores.in_row(half, at);
                const float power = fmaf(value, rate, -offset);
                value = at / 2 % 8 < Config::polynomial_pairs ? polynomial_exp2(power) : fast_exp2(power);
                sum[half] = at == 0 ? fmaf(sum[half], correction[half], value) : sum[half] + value;
            }
        }
    }

    INLINE void rescale(Output& out) const { out.scale_rows(correction); }

    // Gives each row's log-sum-exp. A last `rescale` then normalises the output.
    INLINE void finish(const Scoring& scoring, const Tile& tile, int first_row, float (&lse)[2]) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const float total = sum_across_row(sum[half]);
            const auto [rate, offset] = exponent(peak[half]);
            const bool is_flat = !scores_are_scaled && scoring.scale == 0.0f;
            const float top = is_flat ? 0.0f : peak[half];
            const float rounding = is_flat ? 0.0f : fmaf(top, rate, -offset);
            lse[half] = select(total == 0.0f, -infinity(), fmaf(top, scale, (fast_log2(total) - rounding) * ln_2));
            correction[half] = select(total == 0.0f, 0.0f, fast_reciprocal(total));
            if (Config::dropout) correction[half] *= scoring.dropout.gain;
            if (Config::sinks && tile.has_start()) {
                correction[half] *= scoring.absorb_sink(lse[half], tile.head(first_row + Scores::row(half)));
            }
        }
    }
};
