// Arithmetic at full f32 accuracy with no branch on a value, which keeps attention's timing independent of its inputs.
// The toolkit's division, tanhf and logf all have such branches.
#pragma once
#include "flashcore/common.cuh"

// The compiler may turn `?:` into a branch, to skip the work of one side.
inline float select(bool condition, float if_true, float if_false) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
        : "+f"(if_true)
        : "f"(if_false), "r"(u32(condition)));
    return if_true;
}

// No weight is above 1, but the rounding of a large logit can make it seem so. A NaN passes.
inline float at_most_zero(float x) {
    asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

inline float reciprocal(float x) {
    const float estimate = fast_reciprocal(x);
    return fmaf(estimate, fmaf(-x, estimate, 1.0f), estimate);
}

// A sum of weights is 0, NaN, or at least 1.
inline float log_of_weights(float sum) {
    return select(sum == 0.0f, -infinity(), logf(fmaxf(sum, 1.0f)) + (sum - sum));
}

inline float exact_tanh(float x) {
    // Near zero the quotient loses its digits to cancellation, and the Taylor series takes over.
    const float square = x * x, decay = expf(-2.0f * fabsf(x));
    float series = 21844.0f / 6081075.0f;
    series = fmaf(series, square, -1382.0f / 155925.0f);
    series = fmaf(series, square, 62.0f / 2835.0f);
    series = fmaf(series, square, -17.0f / 315.0f);
    series = fmaf(series, square, 2.0f / 15.0f);
    series = fmaf(series, square, -1.0f / 3.0f);
    return select(fabsf(x) < 0.4f, fmaf(series * square, x, x),
                  copysignf((1.0f - decay) * reciprocal(1.0f + decay), x));
}
