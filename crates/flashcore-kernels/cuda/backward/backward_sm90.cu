// Hopper's backward pass. Two warpgroups keep a tile of K and V with its dK and dV, one warp feeds them tiles of Q and
// d_out by TMA, and two more add their dQ to its f32 sums.
#include "backward/sm90/divided_keys.cuh"
#include "backward/sm90/divided_roles.cuh"
#include "backward/sm90/producer.cuh"
#include "backward/sm90/writer.cuh"
#include "flashcore/pdl.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads, 1) backward_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    const Shared shared;
    if (warp == summing_warps && elect_one()) {
        all.q.prefetch();
        all.k.prefetch();
        all.v.prefetch();
        all.d_out.prefetch();
        shared.init_barriers();
    }
    __syncthreads();
    pdl_wait();

    if (warp >= summing_warps) {
        release_registers<Config::producer_registers>();
        const u32 writer = warp - summing_warps - 1;
        if (warp == summing_warps) Producer(all, shared).produce();
        if (writer < writers && elect_one()) write_sums(all.common, shared, writer);
        return;
    }
    claim_registers<Config::consumer_registers>();
    if constexpr (divides_roles) {
        consume_divided_roles({all.common, shared, warp});
    } else {
        consume_divided_keys({all.common, shared, warp});
    }
}
