// A stable counting sort of a router's choices by expert, in one launch with no workspace.
//
// A block has one expert, and the last block has the choices that are no expert's. It counts the choices that sort
// before its own, and then ranks its own. Each of its warps takes an equal run of the pairs of a token and a choice.
#include "config.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"

struct Params {
    const u32* choices;
    i64 token_stride, choice_stride, word_stride;
    u32* offsets;
    u32* gather;
    u32* places;
    Divisor top_k;
    u32 words, pairs, experts;

    u32 group_of(u32 pair) const {
        u32 token = pair;
        const u32 choice = top_k.take(token);
        const u32* number = choices + token * token_stride + choice * choice_stride;
        const u32 high_word = words == 2 ? number[word_stride] : 0;
        return high_word == 0 ? min(*number, experts) : experts;
    }
};

constexpr int warps = Config::threads / 32;

extern "C" __global__ void __launch_bounds__(Config::threads) permute(const __grid_constant__ Params params) {
    __shared__ uint2 counts[warps];
    pdl_wait();
    const u32 group = blockIdx.x;
    const int warp = warp_index();
    const u32 run = ceil_div(params.pairs, Config::threads) * 32;
    const u32 start = warp * run;
    const u32 end = min(start + run, params.pairs);

    u32 earlier = 0;
    u32 own = 0;
#pragma unroll 4
    for (u32 pair = start + lane_index(); pair < end; pair += 32) {
        const u32 found = params.group_of(pair);
        earlier += found < group;
        own += found == group;
    }
    earlier = warp_sum(earlier);
    own = warp_sum(own);
    if (lane_index() == 0) counts[warp] = {earlier, own};
    __syncthreads();

    u32 row = 0;
    UNROLL
    for (int other = 0; other < warps; ++other) row += counts[other].x + (other < warp ? counts[other].y : 0);
    const u32 end_row = row + own;
    if (threadIdx.x == Config::threads - 1 && group < params.experts) params.offsets[group] = end_row;

    NO_UNROLL
    for (u32 first = start; first < end && row < end_row; first += 32) {
        const u32 pair = first + lane_index();
        const bool is_own = pair < end && params.group_of(pair) == group;
        const u32 lanes = __ballot_sync(all_lanes, is_own);
        const u32 place = row + __popc(lanes & ((1u << lane_index()) - 1));
        // The bound holds unless the choices were written meanwhile.
        if (is_own && place < end_row) {
            params.places[pair] = place;
            params.gather[place] = params.top_k.divide(pair);
        }
        row += __popc(lanes);
    }
}
