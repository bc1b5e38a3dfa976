// Writes the rows that are no sequence's valid queries, if the call asks for that: zeros, and an `lse` of -inf.
#pragma once
#include "flashcore/warp.cuh"
#include "forward/params.cuh"

INLINE inline bool is_padding(const Batch& batch, int query_batch, int row) {
    if constexpr (Config::packed_queries) {
        const bool is_outside = (row < batch.cu_seqlens_q[0]) | (row >= batch.cu_seqlens_q[batch.sequences]);
        if (is_outside || !Config::has_q_lens) return is_outside;
    }
    const auto first_row = [](int, int start) { return start; };
    const Sequence sequence = batch.sequence(Config::packed_queries ? batch.search(row, first_row) : query_batch);
    return row - sequence.query_start >= sequence.queries;
}

// The first `warps` warps of every block share this, before their tiles. Each takes 32 rows of one head at a time.
INLINE inline void fill_padding(const Params& params, int warp, int warps) {
    const Results& results = params.results;
    if (!queries_are_ragged || !results.fills_padding) return;
    const Batch& batch = params.work.batch;
    const u32 runs = ceil_div(batch.query_rows, 32);
    const u32 count = (Config::packed_queries ? 1 : batch.sequences) * runs * params.work.head_groups.value * Config::packed_heads;
    NO_UNROLL
    for (u32 item = blockIdx.x * warps + warp; item < count; item += gridDim.x * warps) {
        u32 run = item / Config::packed_heads;
        const int head = params.work.head_groups.take(run) * Config::packed_heads + item % Config::packed_heads;
        const int query_batch = Config::packed_queries ? 0 : run / runs;
        const int first_row = 32 * (run - query_batch * runs);
        const int own_row = first_row + lane_index();
        const bool fills_own_row = own_row < batch.query_rows && is_padding(batch, query_batch, own_row);
        u32 rows = __ballot_sync(all_lanes, fills_own_row);
        if (rows == 0) continue;
        // With a bad offset, the tiles write NaN to every row.
        if (!batch.expect_query_offsets()) return;
        if (fills_own_row && results.lse.data) *results.lse.row(query_batch, head, own_row) = -infinity();
        NO_UNROLL
        for (; rows != 0; rows &= rows - 1) {
            Element* row = results.out.row(query_batch, head, first_row + lowest_lane(rows));
            NO_UNROLL
            for (int column = 4 * lane_index(); column < Config::value_dim; column += 4 * 32) store_four(results, row, column, {});
        }
    }
}
