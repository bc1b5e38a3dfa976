// Hopper attention: one warp feeds tiles of Q, K and V by TMA to warpgroups of 64 query rows each.
#include "flashcore/early_start.cuh"
#include "forward/sm90/consumer.cuh"
#include "forward/sm90/producer.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    Shared shared;
    if (warp == consumer_warps && elect_one()) {
        all.q.prefetch();
        all.k.prefetch();
        all.v.prefetch();
        shared.init_barriers();
    }
    sync_cluster<Config::cluster_blocks>();
    start_early();

    // A lone consumer has registers enough, so its producer is one warp and not a warpgroup.
    if (warp >= consumer_warps) {
        if (consumers > 1) release_registers<Config::producer_registers>();
        if (warp == consumer_warps) produce(all, shared);
    } else {
        if (consumers > 1) claim_registers<Config::consumer_registers>();
        consume(all.common, shared, warp);
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (Config::cluster_blocks > 1) sync_cluster<Config::cluster_blocks>();
}
