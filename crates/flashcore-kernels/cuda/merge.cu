// Merges partial attention results by their log-sum-exp: a warp for each 32 columns of a row.
#include "attention/branchless.cuh"
#include "config.cuh"
#include "flashcore/operand.cuh"

template <class T> struct Result {
    Operand<T> out;
    Operand<float> lse;
};

struct MergeParams {
    // The parts after the second follow it, `batches` batches apart.
    Result<Config::Part> first, second;
    Result<Config::Output> merged;
    // If set, only the rows of these `sequences` packed sequences hold parts.
    const int* row_starts;
    Divisor chunks, rows, heads;
    u32 warps, parts, batches, columns, sequences;
};
static_assert(sizeof(MergeParams) == Config::params_bytes);

extern "C" __global__ void __launch_bounds__(Config::threads) merge(const __grid_constant__ MergeParams params) {
    u32 batch = blockIdx.x * (Config::threads / 32) + warp_index();
    if (batch >= params.warps) return;
    const u32 lane = lane_index(), column = 32 * params.chunks.take(batch) + lane;
    const int row = params.rows.take(batch), head = params.heads.take(batch);
    if (params.row_starts && (row < params.row_starts[0] || row >= params.row_starts[params.sequences])) return;
    const auto of_part = [&](const auto& first, const auto& second, u32 part, u32 column) {
        return part == 0 ? first.row(batch, head, row)[column * first.column_stride]
                         : second.row((part - 1) * params.batches + batch, head, row)[column * second.column_stride];
    };

    float peak = -infinity();
    for (u32 part = lane; part < params.parts; part += 32)
        peak = fmaxf(peak, of_part(params.first.lse, params.second.lse, part, 0));
    UNROLL
    for (int distance = 16; distance > 0; distance /= 2) peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, distance));
    const float base = peak == -infinity() ? 0.0f : peak;

    float sum = 0.0f, out = 0.0f;
#pragma unroll 8
    for (u32 part = 0; part < params.parts; ++part) {
        const float weight = expf(of_part(params.first.lse, params.second.lse, part, 0) - base);
        const float value = widen(of_part(params.first.out, params.second.out, part, min(column, params.columns - 1)));
        sum += weight;
        // An empty part may hold anything.
        out += select(weight == 0.0f, 0.0f, weight * value);
    }
    const auto& [merged_out, merged_lse] = params.merged;
    if (merged_lse.data && column == 0) *merged_lse.row(batch, head, row) = base + log_of_weights(sum);
    if (column < params.columns) {
        merged_out.row(batch, head, row)[column * merged_out.column_stride] =
            narrow<Config::Output>(select(sum == 0.0f, 0.0f, out * reciprocal(sum)));
    }
}
