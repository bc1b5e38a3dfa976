// Compares two results where they lie, since copying them to the host takes far longer than a kernel under test.
#include "config.cuh"

using Element = Config::Element;

struct CompareParams {
    const Element* got;
    const Element* wanted;
    // For each thread: the largest finite value that it saw in `wanted`, and the largest difference.
    float* summaries;
    u64 count;
};

extern "C" __global__ void __launch_bounds__(Config::threads) compare(const __grid_constant__ CompareParams params) {
    const u32 thread = blockIdx.x * Config::threads + threadIdx.x;
    float largest = 0.0f;
    float difference = 0.0f;
    for (u64 at = thread; at < params.count; at += gridDim.x * Config::threads) {
        const float got = widen(params.got[at]);
        const float wanted = widen(params.wanted[at]);
        if (fabsf(wanted) < infinity()) largest = fmaxf(largest, fabsf(wanted));
        if (got == wanted || (got != got && wanted != wanted)) continue;
        // `fminf` turns the NaN of a NaN on one side into infinity.
        difference = fmaxf(difference, fminf(fabsf(got - wanted), infinity()));
    }
    params.summaries[2 * thread] = largest;
    params.summaries[2 * thread + 1] = difference;
}
