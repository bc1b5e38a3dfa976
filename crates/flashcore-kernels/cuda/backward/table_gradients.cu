// The gradients of captured tables. A block takes one record's queries through their keys, and computes dS again, so the
// main kernels know nothing of it.
#include "backward/sm80/row_walk.cuh"
#include "backward/table_sums.cuh"
#include "flashcore/pdl.cuh"

extern "C" __global__ void __launch_bounds__(Config::threads) table_gradients(const __grid_constant__ Params params) {
    pdl_wait();
    const RowWalk walk = RowWalk::of_record(params, blockIdx.x);
    const Tile& tile = walk.tile;
    if (tile.is_empty()) return;
    const HeadRules rules{params.scoring, tile.sequence, tile.first_head};

    TableSums<precision> sums;
    walk.for_each_key_tile([&](const Operands& operands) INLINE {
        operands.for_each_square([&](const ScoreSquare& square, int i, int j) INLINE {
            const Fragment<16>& gradients = square.gradients;
            UNROLL
            for (int at = 0; at < gradients.count; ++at) {
                const Key key{operands.first_key + Operands::Scores::first_row(i) + gradients.row(at / 4), 0};
                const Query query{tile.first_position + Operands::Scores::first_column(j) + gradients.first_column(), gradients.offset(at % 4)};
                const float score = rules.before_rule<precision>(square.dots.in_row(at / 4, at % 4), query, key).value;
                sums.add(params, rules.indices(query, key), score, gradients.in_row(at / 4, at % 4));
            }
        });
        sums.flush(params);
    });
}
