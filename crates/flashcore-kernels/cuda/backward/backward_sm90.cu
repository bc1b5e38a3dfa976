// Hopper's backward pass, after FlashAttention-3 (Shah et al., arXiv 2407.08608), with a deterministic dQ.
//
// A block keeps a tile of K and V, and takes a step for each tile of queries of each head that sees it. With delta = dO . O:
//
//   S^T  = K Q^T      P^T  = exp(scale * S^T - lse)     dV += P^T dO
//   dP^T = V dO^T     dS^T = P^T * (dP^T - delta)       dK += dS^T Q      dQ^T += K^T dS^T
//
// Computing the transposes leaves P^T and dS^T in registers, as the A operands of dV and dK.
//
// The warps are specialised:
//
//   0-7    Two consumer warpgroups. Each has 64 of 128 keys (`divided_keys.cuh`), or for wide heads one has dV and the other dK
//          (`divided_roles.cuh`). They exchange dS through shared memory, and each computes half of dQ.
//   8      The producer takes work tiles from the list of `planner.cuh`, and issues TMA.
//   9, 10  A writer thread in each adds every other step's dQ to its f32 sums by a bulk reduction. A semaphore for each tile of
//          dQ keeps the key tiles' additions in a fixed order.
//
// The pipeline is
//
//   producer --- K and V (1 stage), Q with lse and delta (2), dO (1 or 2) ---> consumers --- dQ (1 or 2) ---> writers.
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
