// Walks each unit's steps with no products behind them, and notes what the schedule audit needs. A block is one warp.
#include "backward/steps.cuh"

struct WalkParams {
    Params common;
    // For each unit: where its steps start, how many there are, and its tile's parts.
    uint4* units;
    // Each is a record and a turn. The first counts those that follow.
    uint2* steps;
};

extern "C" __global__ void __launch_bounds__(32) walk_units(const __grid_constant__ WalkParams all) {
    const Params& params = all.common;
    if (blockIdx.x >= *params.units.count) return;
    const Unit& unit = params.units.list[blockIdx.x];
    const u32 first = 1 + uniform(lane_index() == 0 ? atomicAdd(&all.steps->x, unit.heads * unit.row_tiles.count()) : 0);
    u32 count = 0;
    for (StepWalk walk; walk.has_next(params, unit); ++count) {
        const Step step = walk.take();
        if (lane_index() == 0) all.steps[first + count] = {step.record(params, unit), step.turn};
    }
    if (lane_index() == 0) all.units[blockIdx.x] = {first, count, u32(unit.parts), 0};
}
