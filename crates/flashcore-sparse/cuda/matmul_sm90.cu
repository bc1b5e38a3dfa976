// Warp-specialised products on Hopper: out = epilogue(Σ left · rightᵀ), summed over a job's steps. A step is a stored
// block and the rows that it meets (SpMM), two stored blocks (SpGEMM), or all of k (SDDMM and the experts of an MoE).
//
// Warps: the last warp is the producer, which walks a job's steps and issues TMA. Gathered tokens need a whole producer
// warpgroup. The others are consumer warpgroups, which issue wgmma and run the epilogue. Cooperative consumers share each
// tile's rows. Ping-pong consumers have a tile each, so that one multiplies while the other stores.
//
// Pipeline: stages of 64 values of k, each with a full and an empty mbarrier. In a persistent launch the producer runs
// ahead into the next tile during the epilogue. The two blocks of a cluster multicast the side that they share.
//
// Quantized weights are side 0. Their codes go through the same stages, and consumers widen them into wgmma's A registers.
//
// It follows CUTLASS's cooperative, ping-pong and mixed-input kernels ("Efficient GEMM in CUDA"), and for experts
// MegaBlocks (Gale et al., 2023). Scaling partial sums in f32 is the promotion of the DeepSeek-V3 report.
#include "matmul_sm90/consumer.cuh"
#include "matmul_sm90/producer.cuh"

INLINE inline void initialise_barriers(const Sm90Params& all, const Stages& pipeline) {
    if (all.has_loads) {
        if (!Side<0>::gathered) all.factors[0].prefetch();
        if (!Side<1>::gathered) all.factors[1].prefetch();
    }
    pipeline.init(warps_of_a_tile, Config::gathered ? 1 + Gatherer::warps : 1);
    if (Config::pingpong) {
        pingpong_barrier(0).init(warps_of_a_tile);
        pingpong_barrier(1).init(warps_of_a_tile);
    }
    publish_barriers();
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS matmul_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    const Stages pipeline{shared_base() + Config::barriers_at, "pipeline of factors"};
    if (warp == consumer_warps && elect_one()) initialise_barriers(all, pipeline);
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
