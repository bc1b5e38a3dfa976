// The plain product in f32 arithmetic: out = epilogue(Σ left · rightᵀ). Each thread has one output, and reads both factors
// from global memory.
#include "matmul/epilogue.cuh"

inline float dot(const Params& params, const Tile& tile, int left_line, int right_line) {
    const int left_row = row_of_line<0>(params, tile, left_line);
    const int right_row = row_of_line<1>(params, tile, right_line);
    float sum = 0.0f;
    for (u32 at = tile.job.first_step; at < tile.job.end_step; ++at) {
        const Step step = load_step(params, at);
        for (int k = 0; k < tile.step_depth(step); ++k) {
            const auto [left_index, right_index] = step.index;
            const auto left = load_left(params, tile, factor_plane<0>(left_index), left_row, tile.factor_k<0>(left_index) + k);
            const Element right =
                *params.factors[1].at(tile.batch, factor_plane<1>(right_index), right_row, tile.factor_k<1>(right_index) + k);
            sum += left.value * widen(right) * left.scale;
        }
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(Config::threads) matmul_portable(const __grid_constant__ Params params) {
    if (blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    const auto [row, column] = own_output();
    if (!tile.has(row, column)) return;
    const float partner =
        Config::gated ? dot(params, tile, row + Side<0>::partner_line, column + Side<1>::partner_line) : 0.0f;
    store_sum(params, tile, row, column, dot(params, tile, row, column), partner);
}
