// Sums the softmax again for the rows whose log-sum-exp is too coarse. Most calls have none, so a few blocks look at all
// records. The scores come from tensor cores, and so have the bits that they will have in the main kernel.
#include "backward/row_sums.cuh"
#include "backward/sm80/row_walk.cuh"
#include "flashcore/pdl.cuh"

INLINE inline void refine_record(const Params& params, u32 record) {
    const RowWalk walk = RowWalk::of_record(params, record);
    const Sequence& sequence = walk.tile.sequence;
    RowWalk::ThreadSums<SoftmaxSums> sums;
    walk.for_each_key_tile([&](const Operands& operands) INLINE {
        operands.dot_products().for_each([&](Fragment<16>& square, int i, int j) INLINE {
            operands.rules_of_square(i, j).apply_rules(square);
            UNROLL
            for (int at = 0; at < square.count; ++at) sums[j][at % 4].add({square.in_row(at / 4, at % 4), 1.0f});
        });
    });
    walk.gather<SoftmaxSums>(sums, [&](int position, SoftmaxSums total) INLINE {
        const StoredStats stats{params, sequence, walk.tile.first_head, position};
        if (is_coarse(stats.lse())) stats.refine_lse(total);
    });
}

extern "C" __global__ void __launch_bounds__(Config::threads, 2) refine_lse(const __grid_constant__ Params params) {
    pdl_wait();
    const u32 records = params.heads() * params.work.total_row_tiles.value;
    NO_UNROLL
    for (u64 first = blockIdx.x; first < records; first += 32 * gridDim.x) {
        const u64 own = first + lane_index() * gridDim.x;
        NO_UNROLL
        for (u32 lanes = __ballot_sync(all_lanes, own < records && params.coarse_marks[own]); lanes != 0; lanes &= lanes - 1) {
            refine_record(params, first + lowest_lane(lanes) * gridDim.x);
        }
    }
}
