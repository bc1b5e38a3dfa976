// Warp specialisation, as each of Hopper's kernels starts with it: the first warpgroups consume, and the last warps produce.
#pragma once
#include "flashcore/pdl.cuh"
#include "forward/padding.cuh"
#include "forward/sm90/pipelines.cuh"

// `produce` and `consume` take the kernel's `Shared`, and the warp's index among the warps of its role.
template <class Shared, class Produce, class Consume>
INLINE inline void specialise_warps(const Sm90Params& all, Produce produce, Consume consume) {
    // A block with one consumer has enough registers without `setmaxnreg`.
    constexpr bool moves_registers = Config::producer_registers != Config::consumer_registers;
    const int warp = warp_index();
    Shared shared;
    if (warp == consumer_warps && elect_one()) {
        if constexpr (!Config::gathers) {
            all.q.prefetch();
            all.k.prefetch();
            all.v.prefetch();
        }
        shared.init_barriers();
        publish_barriers();
    }
    sync_cluster<Config::cluster_blocks>();
    pdl_wait();

    if (warp >= consumer_warps) {
        if constexpr (moves_registers) release_registers<Config::producer_registers>();
        produce(shared, warp - consumer_warps);
    } else {
        if constexpr (moves_registers) claim_registers<Config::consumer_registers>();
        // The consumers have nothing else to do until the first tile arrives.
        fill_padding(all.common, warp, consumer_warps);
        consume(shared, warp);
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (Config::cluster_blocks > 1) sync_cluster<Config::cluster_blocks>();
}
