// Cuts the groups of a grouped product into spans of at most a tile of tokens, which are the next launch's jobs.
// It is one block, in which every warp adds up the groups and writes its share of their spans.
#include "flashcore/early_start.cuh"
#include "matmul/groups.cuh"

struct Params {
    const int* offsets;
    SpanList* spans;
    u32* fault_word;
    int groups, tokens;
};
static_assert(sizeof(Params) == Config::params_bytes);

// Each lane gets its own value combined with those of the lanes before it.
template <class Combine> INLINE inline int scan(int value, Combine combine) {
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(all_lanes, value, distance);
        if (lane_index() >= distance) value = combine(value, before);
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(Config::threads) list_groups(const __grid_constant__ Params params) {
    start_early();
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
        if (end != given) atomicMax(params.fault_word, bad_offsets);

        const int neighbours_end = __shfl_up_sync(all_lanes, end, 1);
        const int start = lane_index() == 0 ? tokens_before : neighbours_end;
        const int count = ceil_div(end - start, Config::span_tokens);
        const int spans_end = spans_before + scan(count, [](int own, int before) { return own + before; });
        NO_UNROLL
        for (int span = threadIdx.x / 32; span < count; span += Config::threads / 32) {
            const int first = start + span * Config::span_tokens;
            const int length = min(end - first, Config::span_tokens);
            params.spans->items()[spans_end - count + span] = {group < params.groups ? group : -1, first, length};
        }
        tokens_before = __shfl_sync(all_lanes, end, 31);
        spans_before = __shfl_sync(all_lanes, spans_end, 31);
    }
    if (threadIdx.x == 0) params.spans->count = spans_before;
}
