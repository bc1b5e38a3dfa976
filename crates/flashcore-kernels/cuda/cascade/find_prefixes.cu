// The first launch of cascade attention, which `forward/cascade/mod.rs` explains. It finds the groups of sequences that share
// a prefix, and writes the tables of both passes.
//
// Each block counts the first pages that a sequence has in common with the one before it. The last block to arrive then cuts
// the batch into groups, by the same rule as `groups` in `cascade/cpu.rs`.
#include "attention/sequence.cuh"
#include "flashcore/global_sync.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"
#include "schedule/partials.cuh"

constexpr int warps = Config::threads / 32;

// Each has an entry for each sequence, and `cu_seqlens_q` one more.
struct PrefixTables {
    // The pages that it has in common with the sequence before it.
    int* links;
    // For the pass over the prefixes, in which a group's first sequence has all of the group's queries.
    int* cu_seqlens_q;
    int* q_lens;
    // The keys of its group's prefix.
    int* prefix_keys;
};

struct FindPrefixesParams {
    Batch batch;
    PrefixTables tables;
    // The entries of both passes, which start as rows that were not split.
    RowSplits* row_splits;
    u64 row_split_count;
    u64* semaphore;
    u64 semaphore_tag;
    // A shorter link joins no sequences.
    int least_pages;
};

// The pages that lie wholly before a sequence's own queries, so that all of those see them.
inline int pages_before_queries(const Sequence& sequence) {
    return sequence.queries > 0 ? u32(max(0, sequence.keys - sequence.queries)) / page_keys : 0;
}

// This thread's bound on the pages that a sequence shares with the one before it.
INLINE inline int common_pages(const Batch& batch, int index) {
    const Sequence own = batch.sequence(index);
    const Sequence before = batch.sequence(max(index - 1, 0));
    const int pages = index == 0 ? 0 : min(pages_before_queries(own), pages_before_queries(before));
    int common = pages;
#pragma unroll 4
    for (int entry = threadIdx.x; entry < pages; entry += Config::threads) {
        const int page = batch.page(own, entry * page_keys);
        // A page out of range is left to the sequences' own pass, which reports it.
        if (page != batch.page(before, entry * page_keys) || !batch.has_page(page)) common = min(common, entry);
    }
    return common;
}

INLINE inline void link_sequences(const FindPrefixesParams& params) {
    // Sequences alternate between the two, so one barrier for each is enough.
    __shared__ int of_warps[2][warps];
    int side = 0;
    for (int index = blockIdx.x; index < params.batch.sequences; index += gridDim.x, side ^= 1) {
        const int of_warp = warp_min(common_pages(params.batch, index));
        if (lane_index() == 0) of_warps[side][threadIdx.x / 32] = of_warp;
        __syncthreads();
        const int common = warp_min(of_warps[side][lane_index() % warps]);
        if (threadIdx.x == 0) params.tables.links[index] = common;
    }
}

// A sequence's link if that joins it to the one before, and else 0.
INLINE inline int kept_link(const FindPrefixesParams& params, int index) {
    const auto link = [&](int at) { return 0 < at && at < params.batch.sequences ? params.tables.links[at] : 0; };
    const int own = link(index);
    return own >= params.least_pages && 2 * own >= max(link(index - 1), link(index + 1)) ? own : 0;
}

inline int first_query(const Batch& batch, int index) {
    return Config::packed_queries ? batch.cu_seqlens_q[index] : index * batch.query_rows;
}

// By a whole warp, for a group of two or more.
INLINE inline void write_group(const FindPrefixesParams& params, int first) {
    int end = first + 1;
    u32 pages = ~0u;
    for (u32 breaks = 0; breaks == 0;) {
        const int link = kept_link(params, end + lane_index());
        breaks = __ballot_sync(all_lanes, link == 0);
        const int joined = breaks ? lowest_lane(breaks) : 32;
        pages = min(pages, warp_min(lane_index() < joined ? link : ~0u));
        end += joined;
    }
    const int start = first_query(params.batch, first);
    const int end_query = first_query(params.batch, end);
    for (int index = first + lane_index(); index < end; index += 32) {
        params.tables.cu_seqlens_q[index] = index == first ? start : end_query;
        params.tables.q_lens[index] = index == first ? end_query - start : 0;
        params.tables.prefix_keys[index] = pages * page_keys;
    }
}

// A thread writes the entries of a sequence that stands alone, and its warp those of a group that it starts.
INLINE inline void group_sequences(const FindPrefixesParams& params) {
    const Batch& batch = params.batch;
    const PrefixTables& tables = params.tables;
    for (int first = 32 * warp_index(); first < batch.sequences; first += Config::threads) {
        const int index = first + lane_index();
        const bool starts = index < batch.sequences && kept_link(params, index) == 0;
        const bool has_follower = kept_link(params, index + 1) > 0;
        if (starts && !has_follower) {
            tables.cu_seqlens_q[index] = first_query(batch, index);
            tables.q_lens[index] = tables.prefix_keys[index] = 0;
        }
        for (u32 groups = __ballot_sync(all_lanes, starts && has_follower); groups != 0; groups &= groups - 1) {
            write_group(params, first + lowest_lane(groups));
        }
    }
    if (threadIdx.x == 0) tables.cu_seqlens_q[batch.sequences] = first_query(batch, batch.sequences);
}

extern "C" __global__ void __launch_bounds__(Config::threads) find_prefixes(const __grid_constant__ FindPrefixesParams params) {
    pdl_wait();
    link_sequences(params);
    __shared__ bool is_last_block;
    if (warp_index() == 0) {
        const bool is_last = is_last_to_arrive(params.semaphore, params.semaphore_tag, gridDim.x);  // Spare barrier: one for the block follows.
        if (lane_index() == 0) is_last_block = is_last;
    }
    for (u64 at = blockIdx.x * Config::threads + threadIdx.x; at < params.row_split_count; at += gridDim.x * Config::threads) {
        params.row_splits[at] = {};
    }
    __syncthreads();
    if (is_last_block) group_sequences(params);
}
