// How each of Hopper's kernels starts: its last warps produce, and the others consume.
#pragma once
#include "flashcore/pdl.cuh"
#include "forward/padding.cuh"
#include "forward/sm90/shared.cuh"

// Both take the shared memory, and the warp's number among their own.
template <class Produce, class Consume> INLINE inline void take_roles(const Sm90Params& all, Produce produce, Consume consume) {
    // A lone consumer has registers enough, and mostly a single warp for its producer.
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
    }
    sync_cluster<Config::cluster_blocks>();
    pdl_wait();

    if (warp >= consumer_warps) {
        if constexpr (moves_registers) release_registers<Config::producer_registers>();
        produce(shared, warp - consumer_warps);
    } else {
        if constexpr (moves_registers) claim_registers<Config::consumer_registers>();
        // They would otherwise wait for the first tile.
        fill_padding(all.common, warp, consumer_warps);
        consume(shared, warp);
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (Config::cluster_blocks > 1) sync_cluster<Config::cluster_blocks>();
}
