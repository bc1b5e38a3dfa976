// The online softmax of the two rows that a thread holds of a warp's 16. Four neighbouring lanes share each row.
#pragma once
#include "attention/mask.cuh"

// Adds a row's sink to its log-sum-exp, and returns the share of the weight that its keys keep.
inline float absorb_sink(float& lse, float sink) {
    const float top = fmaxf(lse, sink);
    const float base = select(top == -infinity(), 0.0f, top);
    const float keys = expf(lse - base);
    const float lesser = expf(fminf(lse, sink) - base);
    const float total = keys + expf(sink - base);
    const float inverse = select(total == 0.0f, 0.0f, reciprocal(total));
    // The last term restores what the lesser weight lost when it was added to 1.
    lse = base + fmaf(lesser - (total - 1.0f), inverse, log_of_weights(total));
    return keys * inverse;
}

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
    explicit Softmax(const Params& params) : scale(scores_are_scaled ? 1.0f : fmaxf(params.scale, 0x1p-126f)) {}

    // Turns a tile of scores into weights. Weighted sums of earlier tiles then need `rescale`.
    template <int Count> INLINE void absorb(float (&scores)[Count]) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            float* row = scores + 2 * half;
            // Two chains for each row halve the latency.
            float even = fmaxf(peak[half], row[0]), odd = row[1];
            UNROLL
            for (int at = 4; at < Count; at += 4) even = fmaxf(even, row[at]), odd = fmaxf(odd, row[at + 1]);
            float top = fmaxf(even, odd);
            top = fmaxf(top, __shfl_xor_sync(all_lanes, top, 1));
            top = fmaxf(top, __shfl_xor_sync(all_lanes, top, 2));
            const auto [rate, offset] = exponent(top);
            correction[half] = fast_exp2(__fmul_rn(peak[half], rate) - offset);
            peak[half] = top;
            UNROLL
            for (int at = 0; at < Count; at += 4) {
                UNROLL
                for (int next = at; next < at + 2; ++next) {
                    const float power = fmaf(row[next], rate, -offset);
                    row[next] = at / 4 % 8 < Config::polynomial_pairs ? polynomial_exp2(power) : fast_exp2(power);
                }
                sum[half] = (at == 0 ? fmaf(sum[half], correction[half], row[at]) : sum[half] + row[at]) + row[at + 1];
            }
        }
    }

    template <int Count> INLINE void rescale(float (&rows)[Count]) const {
        UNROLL
        for (int at = 0; at < Count; ++at) rows[at] *= correction[at / 2 % 2];
    }

    // Gives each row's log-sum-exp. A last `rescale` then normalises the output.
    INLINE void finish(const Params& params, const Tile& tile, int first_row, float (&lse)[2]) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            float total = sum[half];
            total += __shfl_xor_sync(all_lanes, total, 1);
            total += __shfl_xor_sync(all_lanes, total, 2);
            const auto [rate, offset] = exponent(peak[half]);
            const bool is_flat = !scores_are_scaled && params.scale == 0.0f;
            const float top = is_flat ? 0.0f : peak[half], rounding = is_flat ? 0.0f : fmaf(top, rate, -offset);
            lse[half] = select(total == 0.0f, -infinity(), fmaf(top, scale, (fast_log2(total) - rounding) * ln_2));
            correction[half] = select(total == 0.0f, 0.0f, fast_reciprocal(total));
            if (Config::sinks && tile.split == 0) {
                const int head = tile.head(first_row + lane_index() / 4 + 8 * half);
                correction[half] *= absorb_sink(lse[half], __ldg(params.sinks.row(0, head, 0)));
            }
        }
    }
};

// Weights as the A operand of the product with V, a fragment for each 16 keys.
template <int Steps> INLINE inline void pack_weights(u32 (&weights)[Steps][4], const float (&scores)[8 * Steps]) {
    UNROLL
    for (int at = 0; at < 4 * Steps; ++at) weights[at / 4][at % 4] = pack<Element>(scores[2 * at], scores[2 * at + 1]);
}
