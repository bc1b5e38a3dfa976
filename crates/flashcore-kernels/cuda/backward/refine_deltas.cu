// Sums each row's exact delta, for the gradients of a mask or a table. It runs after the main kernel. A block takes one record.
#include "backward/row_sums.cuh"
#include "backward/sm80/row_walk.cuh"
#include "flashcore/pdl.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads, 2) refine_deltas(const __grid_constant__ Params params) {
    pdl_wait();
    const RowWalk walk = RowWalk::of_record(params, blockIdx.x);
    if (walk.tile.is_empty()) return;
    const Sequence& sequence = walk.tile.sequence;
    RowWalk::ThreadSums<GradientSums> sums;
    walk.for_each_key_tile([&](const Operands& operands) INLINE {
        operands.for_each_square([&](const ScoreSquare& square, int, int j) INLINE {
            UNROLL
            for (int at = 0; at < square.gradients.count; ++at) {
                sums[j][at % 4].add({square.factors.in_row(at / 4, at % 4), square.gradients.in_row(at / 4, at % 4)});
            }
        });
    });
    walk.gather<GradientSums>(sums, [&](int position, GradientSums total) INLINE {
        StoredStats{params, sequence, walk.tile.first_head, position}.refine_delta(total);
    });
}
