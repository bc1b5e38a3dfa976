// Adds up the rows' parts of a sink's gradient, in a fixed order. A block takes one head.
#include "backward/params.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads) sink_gradient(const __grid_constant__ Params params) {
    pdl_wait();
    const int head = blockIdx.x;
    const u64 rows = params.work.batch.sequences > 0 && params.work.batch.query_rows > 0 ? u64(params.work.total_row_tiles.value) * Config::tile_rows : 0;
    float sum = 0.0f;
#pragma unroll 8
    for (u64 row = threadIdx.x; row < rows; row += Config::threads) {
        const float* stats = params.stats_of(params.record(head, row / Config::tile_rows));
        sum += stats[RowStats::sink_gradient * Config::tile_rows + row % Config::tile_rows];
    }
    __shared__ float of_warps[32];
    static_assert(Config::threads == 32 * 32);
    sum = warp_float_sum(sum);
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_float_sum(of_warps[lane_index()]);
    if (threadIdx.x == 0) *params.d_sinks.row(0, head, 0) = sum;
}
