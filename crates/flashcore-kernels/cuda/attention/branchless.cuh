// Arithmetic at full f32 accuracy with no branch on a value, which keeps attention's timing independent of its inputs.
// The toolkit's division, tanhf and logf all have such branches.
#pragma once
#include "flashcore/common.cuh"

inline float not_a_number() { return __int_as_float(0x7fffffff); }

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

// For main loops. Its relative error is below 2e-6, where that of `tanh.approx` is 5e-4, and it too takes only one slot of the
// special function unit: tanh = sinh / sqrt(1 + sinh^2), which damps the error of a polynomial for sinh as that grows.
inline float polynomial_tanh(float x) {
    // From here on the result rounds to 1. A NaN passes.
    constexpr float limit = 10.0f;
    if constexpr (__CUDA_ARCH__ >= 860) {
        asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    } else {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-limit));
    }
    const float square = x * x;
    const float sinh = x * (1.0f + square * (0.1666588672f + square * (8.347794258e-3f + square * (1.922098261e-4f + square * 3.548684346e-6f))));
    float inverse_cosh;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_cosh) : "f"(fmaf(sinh, sinh, 1.0f)));
    return sinh * inverse_cosh;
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
