// Checks the pages of each sequence before attention follows them: a block for each sequence. It gives attention the
// sequence's length, or zero if a page is out of range.
#include "attention/sequence.cuh"

struct CheckParams {
    Batch batch;
    int* checked_key_counts;
};
static_assert(sizeof(CheckParams) == Config::params_bytes);

extern "C" __global__ void __launch_bounds__(Config::threads) check_pages(const __grid_constant__ CheckParams params) {
    const Sequence sequence = params.batch.sequence(blockIdx.x);
    bool stray = false;
    for (i64 key = i64(threadIdx.x) * Config::page_size; key < sequence.keys;
         key += i64(Config::threads) * Config::page_size) {
        stray |= u32(params.batch.page(sequence, key)) >= u32(params.batch.page_count);
    }
    __shared__ u32 strays[Config::threads / 32];
    const u32 lanes = __ballot_sync(all_lanes, stray);
    if (lane_index() == 0) strays[threadIdx.x / 32] = lanes;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (const u32 found : strays) stray |= found != 0;
    params.checked_key_counts[blockIdx.x] = stray ? 0 : sequence.keys;
    if (stray) params.batch.report(blockIdx.x, page_table);
}
