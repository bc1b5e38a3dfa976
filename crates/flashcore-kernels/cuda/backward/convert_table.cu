// Clears the sums of a captured table's gradient before the backward pass, or turns them into f32 after it.
#include "backward/fixed_point.cuh"
#include "flashcore/pdl.cuh"

struct ConvertTableParams {
    FixedPoint sums;
    // Null to clear them.
    float* gradient;
    u64 count;
};

extern "C" __global__ void __launch_bounds__(Config::threads) convert_table(const __grid_constant__ ConvertTableParams params) {
    pdl_wait();
    const u64 place = u64(blockIdx.x) * Config::threads + threadIdx.x;
    if (place >= params.count) return;
    if (params.gradient) {
        params.gradient[place] = params.sums.total(place);
        return;
    }
    UNROLL
    for (int word = 0; word < FixedPoint::words_in_sum; ++word) params.sums.sum(place)[word] = 0;
}
