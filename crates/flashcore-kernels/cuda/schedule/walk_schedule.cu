// Takes a call's tiles as attention would, and only counts them. It is how the audit sees the real schedule.
#include "schedule/key_tiles.cuh"
#include "schedule/tile_scheduler.cuh"

// `Unit` in `gpu/walk.rs`. They start as zeros.
struct Unit {
    u32 block, tiles, steps;
    // The tiles that came from the stream, their steps, and the parts among them whose rows fill a tile.
    u32 streamed_tiles, streamed_steps, full_parts;
};

struct WalkParams {
    Work work;
    Unit* units;
};

extern "C" __global__ void __launch_bounds__(Config::threads) walk_schedule(const __grid_constant__ WalkParams params) {
    TileScheduler scheduler;
    Tile tile;
    while (scheduler.next(params.work, tile)) {
        u32 steps = tile.steps.count();
        if constexpr (Config::has_masks) {
            steps = 0;
            for (KeyTiles keys(params.work, tile); keys.advance(params.work, tile);) ++steps;
        }
        if (threadIdx.x > 0) continue;
        Unit& unit = params.units[scheduler.unit];
        const bool is_streamed = params.work.is_streamed(tile.sequence);
        unit.block = blockIdx.x;
        unit.tiles += 1;
        unit.steps += steps;
        unit.streamed_tiles += is_streamed && tile.is_first_split();
        unit.streamed_steps += is_streamed ? steps : 0;
        unit.full_parts += tile.is_split() && tile.rows() == tile_positions * Config::packed_heads;
    }
}
