// What `refine_lse.cu` and `refine_deltas.cu` do, for the portable kernel. A warp takes one query.
#include "backward/owners.cuh"
#include "backward/pair.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads) refine_portable(const __grid_constant__ Params params) {
    const Batch& batch = params.work.batch;
    const u64 item = u64(blockIdx.x) * (Config::threads / 32) + warp_index();
    if (item >= all_query_rows(batch) * params.heads()) return;
    const int head = item % params.heads();
    const u32 row = item / params.heads();
    const Owner owner = owner_of_query(batch, row / batch.query_rows, row % batch.query_rows);
    if (owner.place < 0) return;
    const StoredStats stats{params, owner.sequence, head, owner.place};
    const int first_key = params.work.window.first_key(owner.sequence, owner.place);
    const int end_key = params.work.window.end_key(owner.sequence, owner.place);

    if (is_coarse(stats.lse())) {
        SoftmaxSums sums;
        NO_UNROLL
        for (int key = first_key; key < end_key; ++key) sums.add({Logit::of(params, owner.sequence, head, owner.place, key).value, 1.0f});
        if (lane_index() == 0) stats.refine_lse(sums);
        __syncwarp();
    }
    if (Config::refines_deltas) {
        GradientSums sums;
        NO_UNROLL
        for (int key = first_key; key < end_key; ++key) {
            const Pair pair = Pair::of(params, owner.sequence, head, owner.place, key);
            sums.add({pair.weight, pair.d_logit});
        }
        __syncwarp();
        if (lane_index() == 0) stats.refine_delta(sums);
    }
}
