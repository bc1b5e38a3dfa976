// The tile scheduler's list for an MoE. It cuts each expert's tokens into spans, which are the next launch's jobs.
// It is one block, in which every warp takes the prefix sum of the groups and writes its share of their spans.
// After a bad offset or row to gather it lists no span, and fills the output with NaN.
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"
#include "matmul/groups.cuh"

struct Params {
    const int* offsets;
    // Null if no rows are gathered.
    const u32* gather;
    SpanList* spans;
    u32* fault_word;
    // The output, as `halves` words of 16 bits for each element. Its strides count those words.
    u16* out;
    i64 row_stride, column_stride;
    int groups, tokens;
    u32 rows_to_gather_from, columns, halves;
};

constexpr int warps = Config::threads / 32;

// Each lane gets its own value combined with those of the lanes before it.
template <class Combine> INLINE inline int scan(int value, Combine combine) {
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(all_lanes, value, distance);
        if (lane_index() >= distance) value = combine(value, before);
    }
    return value;
}

// Whether this thread's share of the first `count` rows to gather all exist.
INLINE inline bool rows_exist(const Params& params, int count) {
    u32 largest = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < count; token += Config::threads) largest = max(largest, params.gather[token]);
    return int(threadIdx.x) >= count || largest < params.rows_to_gather_from;
}

INLINE inline void fill_with_nan(const Params& params) {
    // It is NaN in f16 and bf16, and twice over in f32.
    constexpr u16 nan_half = 0x7fff;
    NO_UNROLL
    for (int token = threadIdx.x / 32; token < params.tokens; token += warps) {
        NO_UNROLL
        for (u32 at = lane_index(); at < params.columns * params.halves; at += 32) {
            params.out[token * params.row_stride + at / params.halves * params.column_stride + at % params.halves] = nan_half;
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) list_groups(const __grid_constant__ Params params) {
    __shared__ u32 warps_faults[warps];
    pdl_wait();
    // Nothing is gathered after the last group.
    const int grouped_tokens = params.gather && params.groups > 0 ? min(params.offsets[params.groups - 1], params.tokens) : 0;
    bool are_in_order = true;
    int tokens_before = 0;
    int spans_before = 0;
    NO_UNROLL
    for (int first_group = 0; first_group <= params.groups; first_group += 32) {
        // One more group holds the tokens after the last.
        const int group = first_group + lane_index();
        const int given = group < params.groups ? params.offsets[group] : params.tokens;
        // Bad offsets are put in order, so that the spans never outnumber their room.
        const int clamped = min(max(given, tokens_before), params.tokens);
        const int end = scan(clamped, [](int own, int before) { return max(own, before); });
        are_in_order &= end == given;

        const int neighbours_end = __shfl_up_sync(all_lanes, end, 1);
        const int start = lane_index() == 0 ? tokens_before : neighbours_end;
        const int count = ceil_div(end - start, Config::span_tokens);
        const int spans_end = spans_before + scan(count, [](int own, int before) { return own + before; });
        NO_UNROLL
        for (int span = threadIdx.x / 32; span < count; span += warps) {
            const int first = start + span * Config::span_tokens;
            const int length = min(end - first, Config::span_tokens);
            params.spans->items()[spans_end - count + span] = {group < params.groups ? group : -1, first, length};
        }
        tokens_before = __shfl_sync(all_lanes, end, 31);
        spans_before = __shfl_sync(all_lanes, spans_end, 31);
    }

    const u32 own_fault = !__all_sync(all_lanes, are_in_order) ? bad_offsets : rows_exist(params, grouped_tokens) ? 0 : bad_gather;
    const u32 warps_fault = warp_max(own_fault);
    if (lane_index() == 0) warps_faults[threadIdx.x / 32] = warps_fault;
    __syncthreads();
    const u32 fault = warp_max(warps_faults[lane_index() % warps]);
    if (threadIdx.x == 0) params.spans->count = fault ? 0 : spans_before;
    if (fault == 0) return;
    if (threadIdx.x == 0) atomicMax(params.fault_word, fault);
    fill_with_nan(params);
}
