// The plain product, in f32 arithmetic: a thread for each output.
#include "matmul/epilogue.cuh"

template <int Which> inline float factor(const Params& params, const Tile& tile, const Step& step, int row, int k) {
    const int index = step.index[Which];
    const int plane = factor_plane<Which>(index);
    return widen(*params.factors[Which].at(tile.batch, plane, row, tile.factor_k<Which>(index) + k));
}

inline float dot(const Params& params, const Tile& tile, int left_line, int right_line) {
    const int left_row = row_of_line<0>(params, tile, left_line);
    const int right_row = row_of_line<1>(params, tile, right_line);
    float sum = 0.0f;
    for (u32 at = tile.job.first_step; at < tile.job.end_step; ++at) {
        const Step step = load_step(params, at);
        for (int k = 0; k < tile.step_depth(step); ++k) {
            sum += factor<0>(params, tile, step, left_row, k) * factor<1>(params, tile, step, right_row, k);
        }
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(Config::threads) matmul_portable(const __grid_constant__ Params params) {
    if (blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    const int row = threadIdx.x / Side<1>::outputs;
    const int column = threadIdx.x % Side<1>::outputs;
    if (!tile.has(row, column)) return;
    const float partner = Config::gated ? dot(params, tile, row, Side<1>::outputs + column) : 0.0f;
    store_sum(params, tile, row, column, dot(params, tile, row, column), partner);
}
