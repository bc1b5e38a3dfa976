// Hopper attention on 16-bit products: a producer feeds tiles of Q, K and V to warpgroups of 64 query rows each.
#include "forward/sm90/consumer.cuh"
#include "forward/sm90/gatherer.cuh"
#include "forward/sm90/roles.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90(const __grid_constant__ Sm90Params all) {
    const auto consumer = [&](Shared& shared, int warp) INLINE { consume<compute_tile>(all.common, shared, warp); };
    take_roles(all, [&](Shared& shared, int warp) INLINE { gather_or_load(all, shared, warp); }, consumer);
}
