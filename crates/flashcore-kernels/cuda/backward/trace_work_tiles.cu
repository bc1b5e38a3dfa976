// Walks each work tile's steps with no products behind them, and notes what the schedule audit needs. A block is one warp.
#include "backward/steps.cuh"

struct TraceParams {
    Params common;
    // For each work tile: where its steps start, how many there are, and its key tile's splits.
    uint4* work_tiles;
    // Each is an `Addition`. The first counts those that follow.
    uint2* steps;
};

extern "C" __global__ void __launch_bounds__(32) trace_work_tiles(const __grid_constant__ TraceParams all) {
    const Params& params = all.common;
    if (blockIdx.x >= *params.work_list.count) return;
    const WorkTile& work_tile = params.work_list.list[blockIdx.x];
    const u32 most = (params.work.heads_per_kv_head.value * work_tile.row_tiles.count() + work_tile.splits - 1 - work_tile.split) / work_tile.splits;
    const u32 first = 1 + uniform(lane_index() == 0 ? atomicAdd(&all.steps->x, most) : 0);
    u32 count = 0;
    for (StepWalk walk; walk.has_next(params, work_tile); ++count) {
        const Step step = walk.take();
        const Addition addition = params.addition(step.record(params, work_tile), step.dq_order);
        if (lane_index() == 0) all.steps[first + count] = {addition.accumulator, addition.order};
    }
    if (lane_index() == 0) all.work_tiles[blockIdx.x] = {first, count, u32(work_tile.splits), 0};
}
