// Takes a call's tiles as attention would, and only counts them. It is how the audit sees the real schedule.
#include "schedule/key_tiles.cuh"
#include "schedule/tile_scheduler.cuh"

// `TracedItem` in `schedule/trace.rs`. They start as zeros.
struct TracedItem {
    u32 block, tiles, steps;
    // The same two, with each counted once for each 64 rows that the tile has.
    u32 warpgroup_tiles, warpgroup_steps;
    // The tiles that came from stream-K, their steps, and the splits among them whose rows fill a tile.
    u32 stream_k_tiles, stream_k_steps, full_splits;
};

struct TraceParams {
    Work work;
    TracedItem* items;
};

extern "C" __global__ void __launch_bounds__(Config::threads) trace_schedule(const __grid_constant__ TraceParams params) {
    TileScheduler scheduler;
    Tile tile;
    while (scheduler.next(params.work, tile)) {
        u32 steps = tile.steps.count();
        if constexpr (Config::has_masks) {
            steps = 0;
            for (KeyTiles keys(params.work, tile); keys.advance(params.work, tile);) ++steps;
        }
        if (threadIdx.x > 0) continue;
        TracedItem& item = params.items[scheduler.item];
        const bool uses_stream_k = params.work.uses_stream_k(tile.sequence);
        const u32 warpgroups = ceil_div(tile.rows(), 64);
        item.block = blockIdx.x;
        item.tiles += 1;
        item.steps += steps;
        item.warpgroup_tiles += warpgroups;
        item.warpgroup_steps += warpgroups * steps;
        item.stream_k_tiles += uses_stream_k && tile.is_first_split();
        item.stream_k_steps += uses_stream_k ? steps : 0;
        item.full_splits += tile.is_split() && tile.rows() == tile_positions * Config::packed_heads;
    }
}
