// The loop over work tiles, for kernels in which all warps compute.
#pragma once
#include "flashcore/shared_memory.cuh"
#include "forward/combine.cuh"
#include "forward/params.cuh"
#include "schedule/tile_scheduler.cuh"

// A stream-K range has several tiles. One warp finds each, and the scheduler waits in shared memory, where it costs no registers.
struct TileLoopState {
    Tile tile;
    TileScheduler scheduler;
    bool has_tile;
};
constexpr u32 scheduler_bytes = Config::split_kv ? 128 : 0;
static_assert(sizeof(TileLoopState) <= 128);

// `compute(tile)` must store the tile's rows, or its partial result.
template <class Compute> INLINE inline void for_each_tile(const Params& params, u32 scheduler_at, Compute compute) {
    if constexpr (!Config::split_kv) {
        Tile tile;
        if (TileScheduler().next(params.work, tile)) compute(tile);
        return;
    }
    TileLoopState& state = *shared_array<TileLoopState>(scheduler_at);
    NO_UNROLL
    for (bool is_first = true;; is_first = false) {
        if (warp_index() == 0) {
            TileLoopState next = {};
            if (!is_first) next.scheduler = state.scheduler;
            next.has_tile = next.scheduler.next(params.work, next.tile);
            __syncwarp();
            if (lane_index() == 0) state = next;
        }
        __syncthreads();
        if (!state.has_tile) return;
        compute(state.tile);
        combine_if_last<Config::threads / 32>(params.work.stream_k, params.results, state.tile, warp_index(), [] { __syncthreads(); });
        __syncthreads();
    }
}
