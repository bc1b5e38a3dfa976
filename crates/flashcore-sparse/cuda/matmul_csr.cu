// Products in f32 arithmetic, for f32 and for blocks too small for the tensor cores: out = epilogue(Σ left · rightᵀ).
//
// Warps: each has a few rows of the output. A lane fetches one term of those rows, so the left factor is read in whole
// lines, and shuffles then broadcast the terms in turn. Lanes that a narrow output leaves over take terms of their own.
//
// Pipeline: there is none, and no shared memory. Many resident warps hide the latency.
//
// It follows the row-split SpMM of Yang, Buluç and Owens, "Design Principles for Sparse Matrix Multiplication on the GPU".
#include "matmul/epilogue.cuh"

constexpr int rows = Side<0>::outputs;
constexpr int lane_columns = Config::lane_columns;
constexpr int column_lanes = Side<1>::outputs / lane_columns;
constexpr int term_lanes = 32 / column_lanes;

struct alignas(lane_columns * sizeof(Element)) Columns {
    Element values[lane_columns];
};

using Sums = float[rows][lane_columns];

INLINE inline void store_columns(const Params& params, const Tile& tile, int row, int column, float (&x)[lane_columns],
                                 const float (&partners)[lane_columns]) {
    if constexpr (lane_columns == 4 && !Config::swapped) {
        if (params.out_is_aligned && tile.has(row, column + 3) && !is_part(tile)) {
            UNROLL
            for (int at = 0; at < 4; ++at) x[at] = finish(params, tile, row, column + at, x[at], partners[at]);
            Output* to = element(params.out, tile, row, column);
            if (sizeof(Output) == 2) return store_global(to, pack<Output>(x[0], x[1]), pack<Output>(x[2], x[3]));
            const auto bits = [&](int at) { return __float_as_uint(x[at]); };
            return store_global(to, uint4{bits(0), bits(1), bits(2), bits(3)});
        }
    }
    UNROLL
    for (int at = 0; at < lane_columns; ++at) store_sum(params, tile, row, column + at, x[at], partners[at]);
}

// Each lane gets the whole sums of its columns. The lines of each side are `skipped` further on among those of the tile.
INLINE inline void mainloop(const Params& params, const Tile& tile, int column, int2 skipped, Sums& sums) {
    const auto& right = params.factors[1];
    const int lane = lane_index();
    const int right_line = Side<1>::gathered ? min(column, tile.size[1] - 1) : skipped.y + column;
    const Element* columns = right.row(tile.batch, 0, row_of_line<1>(params, tile, right_line));
    constexpr u32 depth = has_steps ? Config::depth : 1u << 31;
    const int terms = tile.steps() * (has_steps ? Config::depth : tile.inner);
    int left_rows[rows];
    UNROLL
    for (int row = 0; row < rows; ++row) left_rows[row] = row_of_line<0>(params, tile, skipped.x + min(row, tile.size[0] - 1));

    NO_UNROLL
    for (int first = 0; first < terms; first += 32) {
        const u32 term = min(first + lane, terms - 1);
        const Step step = load_step(params, tile.job.first_step + term / depth);
        const int k = term % depth;
        const bool present = first + lane < terms && k < tile.step_depth(step);
        ScaledValue factors[rows] = {};
        UNROLL
        for (int row = 0; row < rows; ++row) {
            const int plane = factor_plane<0>(step.index[0]);
            const int left_k = tile.factor_k<0>(step.index[0]) + k;
            if (present && row < tile.size[0]) factors[row] = load_left(params, tile, plane, left_rows[row], left_k);
        }
        const int right_k = present ? tile.factor_k<1>(step.index[1]) + k : -1;
        const int rounds = ceil_div(min(32, terms - first), term_lanes);
#pragma unroll 4
        for (int round = 0; round < rounds; ++round) {
            const int source = round * term_lanes + lane / column_lanes;
            const int at = __shfl_sync(all_lanes, right_k, source);
            const int plane = Side<1>::blocked ? __shfl_sync(all_lanes, step.index[1], source) : 0;
            const Element* from = columns + plane * right.plane_stride + at * right.column_stride;
            Columns loaded = {};
            if (at >= 0 && column + lane_columns <= tile.size[1]) {
                loaded = *reinterpret_cast<const Columns*>(from);
            } else if (at >= 0) {
                UNROLL
                for (int offset = 0; offset + 1 < lane_columns; ++offset) {
                    if (column + offset < tile.size[1]) loaded.values[offset] = from[offset];
                }
            }
            UNROLL
            for (int row = 0; row < rows; ++row) {
                const float factor = __shfl_sync(all_lanes, factors[row].value, source);
                const float scale = Config::quantized ? __shfl_sync(all_lanes, factors[row].scale, source) : 1.0f;
                UNROLL
                for (int offset = 0; offset < lane_columns; ++offset)
                    sums[row][offset] += factor * widen(loaded.values[offset]) * scale;
            }
        }
    }
    UNROLL
    for (int row = 0; row < rows; ++row) {
        UNROLL
        for (float& sum : sums[row]) {
            UNROLL
            for (int lanes = column_lanes; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(all_lanes, sum, lanes);
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) matmul_csr(const __grid_constant__ Params params) {
    const u32 unit = blockIdx.x * (Config::threads / 32) + warp_index();
    if (unit >= unit_count(params)) return;
    const Tile tile = locate_tile(params, unit);
    if (!tile.is_wanted()) return;
    const int column = lane_index() % column_lanes * lane_columns;
    Sums sums = {};
    Sums partners = {};
    mainloop(params, tile, column, {}, sums);
    if (Config::gated) mainloop(params, tile, column, {Side<0>::partner_line, Side<1>::partner_line}, partners);
    if (lane_index() >= column_lanes) return;
    UNROLL
    for (int row = 0; row < rows; ++row) store_columns(params, tile, row, column, sums[row], partners[row]);
}
