// Merges two attention results by their log-sum-exp: a warp for each 32 columns of a row.
#include "attention/merging.cuh"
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

extern "C" __global__ void __launch_bounds__(Config::threads) merge(const __grid_constant__ MergeParams params) {
    u32 batch = blockIdx.x * (Config::threads / 32) + warp_index();
    if (batch >= params.warps) return;
    const u32 column = 32 * params.chunks.take(batch) + lane_index();
    const int row = params.rows.take(batch);
    const int head = params.heads.take(batch);
    if (column >= params.columns) return;

    // FlashAttention marks a row that saw no key by +inf.
    const auto lse_of = [&](int part) {
        const float lse = *params.parts[part].lse.row(batch, head, row);
        return select(lse == infinity(), -infinity(), lse);
    };
    const Merging merging(lse_of(0), lse_of(1));
    const auto value_of = [&](int part) { return widen(*params.parts[part].out.at(batch, head, row, column)); };
    const float out = merging.value(value_of(0), value_of(1));
    if (column == 0) *params.merged.lse.row(batch, head, row) = merging.lse;
    *params.merged.out.at(batch, head, row, column) = narrow<Element>(out);
}
