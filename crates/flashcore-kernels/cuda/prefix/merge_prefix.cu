// Merges a shared prefix's result into that of a sequence's own keys, in place: a warp for each row of each head.
#include "attention/merging.cuh"
#include "prefix/tables.cuh"

using Element = Config::Element;

struct MergePrefixParams {
    Batch batch;
    const int* prefix_keys;
    // The prefix's rows are packed.
    Operand<const Element> prefix_out;
    Operand<const float> prefix_lse;
    Operand<Element> out;
    Operand<float> lse;
    Divisor heads, rows;
    u32 warps, columns;
};

extern "C" __global__ void __launch_bounds__(Config::threads) merge_prefix(const __grid_constant__ MergePrefixParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    u32 packed_row = blockIdx.x * (Config::threads / 32) + warp_index();
    if (packed_row >= params.warps) return;
    const int head = params.heads.take(packed_row);
    u32 query_batch = packed_row;
    const int row = params.rows.take(query_batch);
    const auto first_row = [](int, int start) { return start; };
    const Sequence sequence = batch.sequence(Config::packed_queries ? batch.search(row, first_row) : query_batch);
    if (u32(row - sequence.query_start) >= sequence.queries || params.prefix_keys[sequence.index] == 0) return;

    float* lse = params.lse.row(query_batch, head, row);
    const Merging merging(*params.prefix_lse.row(0, head, packed_row), *lse);
    for (u32 column = lane_index(); column < params.columns; column += 32) {
        Element* out = params.out.at(query_batch, head, row, column);
        *out = narrow<Element>(merging.value(widen(*params.prefix_out.at(0, head, packed_row, column)), widen(*out)));
    }
    __syncwarp();
    if (lane_index() == 0) *lse = merging.lse;
}
