// Cuts the batch into groups of linked sequences, and writes the tables of both passes. There is a warp for each sequence,
// and that of a group's first does the work. `groups` in `prefix/cpu.rs` has the same rule.
#include "flashcore/warp.cuh"
#include "prefix/tables.cuh"

// A sequence's link, if that joins it to the one before, and else 0.
INLINE inline int kept_link(const PrefixParams& params, int index) {
    const auto link = [&](int at) { return 0 < at && at < params.batch.sequences ? params.tables.links[at] : 0; };
    const int own = link(index);
    return own >= params.least_pages && 2 * own >= max(link(index - 1), link(index + 1)) ? own : 0;
}

inline int first_query(const Batch& batch, int index) {
    return Config::packed_queries ? batch.cu_seqlens_q[index] : index * batch.query_rows;
}

extern "C" __global__ void __launch_bounds__(Config::threads) group_sequences(const __grid_constant__ PrefixParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    const PrefixTables& tables = params.tables;
    const int first = blockIdx.x * (Config::threads / 32) + warp_index();
    if (first >= batch.sequences || kept_link(params, first) > 0) return;

    int end = first + 1;
    u32 pages = ~0u;
    for (u32 cuts = 0; cuts == 0;) {
        const int link = kept_link(params, end + lane_index());
        cuts = __ballot_sync(all_lanes, link == 0);
        const int joined = cuts ? lowest_lane(cuts) : 32;
        pages = min(pages, warp_min(lane_index() < joined ? link : ~0u));
        end += joined;
    }
    const bool is_group = end > first + 1;
    const int start = first_query(batch, first);
    const int end_query = first_query(batch, end);
    for (int index = first + lane_index(); index < end; index += 32) {
        tables.cu_seqlens_q[index] = index == first ? start : end_query;
        tables.q_lens[index] = index == first && is_group ? end_query - start : 0;
        tables.prefix_keys[index] = is_group ? pages * page_keys : 0;
    }
    if (end == batch.sequences && lane_index() == 0) tables.cu_seqlens_q[end] = end_query;
}
