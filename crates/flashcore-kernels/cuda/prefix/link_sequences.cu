// Counts the first pages that each sequence has in common with the one before it: a block for each.
#include "flashcore/warp.cuh"
#include "prefix/tables.cuh"

// The pages that lie wholly before a sequence's own queries, all of which so see them.
inline int pages_before_queries(const Sequence& sequence) {
    return sequence.queries > 0 ? u32(max(0, sequence.keys - sequence.queries)) / page_keys : 0;
}

extern "C" __global__ void __launch_bounds__(Config::threads) link_sequences(const __grid_constant__ PrefixParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    const Sequence own = batch.sequence(blockIdx.x);
    const Sequence before = batch.sequence(max(1u, blockIdx.x) - 1);
    const int pages = blockIdx.x == 0 ? 0 : min(pages_before_queries(own), pages_before_queries(before));
    int common = pages;
#pragma unroll 4
    for (int entry = threadIdx.x; entry < pages; entry += Config::threads) {
        const int page = batch.page(own, entry * page_keys);
        // A page out of range is left to the sequences' own pass, which reports it.
        if (page != batch.page(before, entry * page_keys) || !batch.has_page(page)) common = min(common, entry);
    }
    __shared__ int of_warps[Config::threads / 32];
    common = warp_min(common);
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = common;
    __syncthreads();
    common = warp_min(of_warps[lane_index() % (Config::threads / 32)]);
    if (threadIdx.x == 0) params.tables.links[blockIdx.x] = common;
}
