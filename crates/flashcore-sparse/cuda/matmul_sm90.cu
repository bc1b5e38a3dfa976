// Hopper products: a producer loads a job's blocks and the rows that they meet, and consumer warpgroups multiply them.
// The producer runs ahead into the next tile while they store the last. Consumers that take turns hide the store as
// well, since one multiplies its tile while the other stores.
#include "matmul_sm90/consumer.cuh"
#include "matmul_sm90/producer.cuh"

INLINE inline void set_up(const Sm90Params& all, const Stages& pipeline) {
    if (all.has_loads) {
        if (!Config::gathered) all.factors[0].prefetch();
        all.factors[1].prefetch();
    }
    UNROLL
    for (u32 stage = 0; stage < Config::stages; ++stage) {
        pipeline.full({stage}).init(Config::gathered ? 1 + Gatherer::warps : 1);
        pipeline.empty({stage}).init(cluster_blocks * warps_of_a_tile);
    }
    if (Config::takes_turns) {
        turn_of(0).init(warps_of_a_tile);
        turn_of(1).init(warps_of_a_tile);
    }
    publish_barriers();
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS matmul_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    const Stages pipeline{shared_base() + barriers_at, "pipeline of factors"};
    if (warp == consumer_warps && elect_one()) set_up(all, pipeline);
    sync_cluster<cluster_blocks>();
    pdl_wait();

    if (warp < consumer_warps) {
        if (Config::trades_registers) claim_registers<Config::consumer_registers>();
        Consumer consumer{all, pipeline, warp};
        for_each_tile(all.common, [&](const Tile& tile) INLINE { consumer.take(tile); });
        consumer.finish();
    } else {
        if (Config::trades_registers) release_registers<Config::producer_registers>();
        if constexpr (Config::gathered) {
            Gatherer gatherer{all, pipeline};
            for_each_tile(all.common, [&](const Tile& tile) INLINE { gatherer.produce(tile, threadIdx.x % 128); });
            gatherer.finish();
        } else if (warp == consumer_warps) {
            StageCursor at;
            for_each_tile(all.common, [&](const Tile& tile) INLINE { produce(all, pipeline, at, tile); });
        }
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (cluster_blocks > 1) sync_cluster<cluster_blocks>();
}
