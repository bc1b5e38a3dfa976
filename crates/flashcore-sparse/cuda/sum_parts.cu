// The reduction of split-K: out = epilogue(Σ parts), always in the same order. Each thread has one output. Here a job's
// steps are its parts.
#include "matmul/epilogue.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads) sum_parts(const __grid_constant__ Params params) {
    const Tile tile = locate_tile(params, blockIdx.x);
    const auto [row, column] = own_output();
    if (!tile.has(row, column)) return;
    float sum = 0.0f;
    for (u32 part = tile.job.first_step; part < tile.job.end_step; ++part)
        sum += *part_element(params, tile, part, row, column);
    store_sum(params, tile, row, column, sum);
}
