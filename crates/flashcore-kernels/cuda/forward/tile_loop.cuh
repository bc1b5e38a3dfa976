// Gives a block whose warps all compute its tiles, one after another.
#pragma once
#include "flashcore/shared_memory.cuh"
#include "schedule/tile_scheduler.cuh"

// A share has several tiles. One warp finds each, and the walk waits in shared memory, where it costs no registers.
struct Walk {
    Tile tile;
    TileScheduler scheduler;
    bool has_tile;
};
constexpr u32 scheduler_bytes = Config::split_kv ? 128 : 0;
static_assert(sizeof(Walk) <= 128);

template <class Compute> INLINE inline void for_each_tile(const Work& work, u32 scheduler_at, Compute compute) {
    if constexpr (!Config::split_kv) {
        Tile tile;
        if (TileScheduler().next(work, tile)) compute(tile);
        return;
    }
    Walk& walk = *shared_array<Walk>(scheduler_at);
    NO_UNROLL
    for (bool is_first = true;; is_first = false) {
        if (warp_index() == 0) {
            Walk next = {};
            if (!is_first) next.scheduler = walk.scheduler;
            next.has_tile = next.scheduler.next(work, next.tile);
            __syncwarp();
            if (lane_index() == 0) walk = next;
        }
        __syncthreads();
        if (!walk.has_tile) return;
        compute(walk.tile);
        __syncthreads();
    }
}
