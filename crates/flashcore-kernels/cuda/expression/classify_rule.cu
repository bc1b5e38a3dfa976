// Finds the blocks of scores in which a mask rule shows any key, and all. A block of threads takes each.
#include "expression/routines.cuh"
#include "flashcore/pdl.cuh"

struct ClassifyRuleParams {
    Captures captures;
    u8* open;
    u8* full;
    // The extents of those two, but for the first.
    Divisor heads, block_rows, block_columns;
    int queries, keys, rows, columns;
};

enum Found : u32 { some_shown = 1, some_hidden = 2 };

extern "C" __global__ void __launch_bounds__(Config::threads) classify_rule(const __grid_constant__ ClassifyRuleParams params) {
    constexpr int warps = Config::threads / 32;
    pdl_wait();
    u32 sequence = blockIdx.x;
    const int first_key = params.block_columns.take(sequence) * params.columns;
    const int first_query = params.block_rows.take(sequence) * params.rows;
    const int head = params.heads.take(sequence);
    const int end_query = min(first_query + params.rows, params.queries);
    const int end_key = min(first_key + params.columns, params.keys);

    u32 found = 0;
    for (int query = first_query + warp_index(); query < end_query && found != (some_shown | some_hidden); query += warps) {
        for (int key = first_key + lane_index(); key < end_key; key += 32) {
            found |= mask_rule_shows(params.captures, {int(sequence), head, query, key, float(key - query)}) ? some_shown : some_hidden;
        }
        found = __reduce_or_sync(all_lanes, found);
    }
    __shared__ u32 of_warps[warps];
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = found;
    __syncthreads();
    found = __reduce_or_sync(all_lanes, of_warps[lane_index() % warps]);
    if (threadIdx.x != 0) return;
    params.open[blockIdx.x] = bool(found & some_shown);
    params.full[blockIdx.x] = found == some_shown;
}
