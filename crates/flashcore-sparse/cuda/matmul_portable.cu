// The plain product, in f32 arithmetic: a thread for each output.
#include "matmul/epilogue.cuh"

static_assert(sizeof(Params) == Config::params_bytes);

template <int Which> inline float factor(const Params& params, const Tile& tile, const Step& step, int row, int k) {
    const int index = step.index[Which];
    return widen(*params.factors[Which].at(tile.batch, factor_plane<Which>(index), tile.factor_row<Which>() + row,
                                           factor_k<Which>(index) + k));
}

extern "C" __global__ void __launch_bounds__(Config::threads) matmul_portable(const __grid_constant__ Params params) {
    const Tile tile = locate_tile(params, blockIdx.x);
    const int row = threadIdx.x / Config::tile_columns, column = threadIdx.x % Config::tile_columns;
    if (!tile.has(row, column)) return;
    float sum = 0.0f;
    for (u32 at = tile.job.first_step; at < tile.job.end_step; ++at) {
        const Step step = load_step(params, at);
        for (int k = 0; k < step_depth(params, step); ++k) {
            sum += factor<0>(params, tile, step, row, k) * factor<1>(params, tile, step, column, k);
        }
    }
    store_sum(params, tile, row, column, sum);
}
