// Merges two attention results by their log-sum-exp: a warp for each 32 columns of a row.
#include "attention/branchless.cuh"
#include "config.cuh"
#include "flashcore/operand.cuh"

using Element = Config::Element;

struct Result {
    Operand<Element> out;
    Operand<float> lse;
};

struct MergeParams {
    Result parts[2];
    Result merged;
    Divisor chunks, rows, heads;
    u32 warps, columns;
};
static_assert(sizeof(MergeParams) == Config::params_bytes);

extern "C" __global__ void __launch_bounds__(Config::threads) merge(const __grid_constant__ MergeParams params) {
    u32 batch = blockIdx.x * (Config::threads / 32) + warp_index();
    if (batch >= params.warps) return;
    const u32 column = 32 * params.chunks.take(batch) + lane_index();
    const int row = params.rows.take(batch);
    const int head = params.heads.take(batch);
    if (column >= params.columns) return;

    const float lse[2] = {*params.parts[0].lse.row(batch, head, row), *params.parts[1].lse.row(batch, head, row)};
    const float peak = fmaxf(lse[0], lse[1]);
    const float base = peak == -infinity() ? 0.0f : peak;
    float sum = 0.0f;
    float out = 0.0f;
    UNROLL
    for (int part = 0; part < 2; ++part) {
        const float weight = expf(lse[part] - base);
        sum += weight;
        // An empty part may hold anything.
        out += select(weight == 0.0f, 0.0f, weight * widen(*params.parts[part].out.at(batch, head, row, column)));
    }
    if (column == 0) *params.merged.lse.row(batch, head, row) = base + log_of_weights(sum);
    *params.merged.out.at(batch, head, row, column) = narrow<Element>(select(sum == 0.0f, 0.0f, out * reciprocal(sum)));
}
