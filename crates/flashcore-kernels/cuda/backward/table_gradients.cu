// The gradients of captured tables. A block takes one record's queries through their keys, and computes dS again, so the
// main kernels know nothing of it.
#include "backward/sm80/tiles.cuh"
#include "backward/table_sums.cuh"
#include "flashcore/early_start.cuh"

constexpr int tile_columns = Config::mask_columns;
using Operands = Tiles<tile_columns>;
static_assert(Operands::end + Facts::bytes == Config::shared_bytes && sizeof(Params) == Config::params_bytes);
static_assert(Config::tile_keys % tile_columns == 0);

extern "C" __global__ void __launch_bounds__(Config::threads) table_gradients(const __grid_constant__ Params params) {
    start_early();
    u32 slot = blockIdx.x;
    const int head = params.work.head_groups.take(slot);
    const Tile tile = params.work.tile_in_slot(slot, head);
    if (tile.is_empty()) return;
    const Sequence& sequence = tile.sequence;
    const HeadRules rules{params.scoring, sequence, head};
    const Step step{tile.first_position, head, needs_all_masks | crosses_an_edge};
    const u8* classes = params.work.classes ? params.work.classes + u64(tile.slot) * params.work.class_stride : nullptr;
    Operands::copy_queries(params, sequence, step, Operands::end);

    TableSums<Precision::approximate> sums;
    const int end_key = min(tile.steps.end * Config::tile_keys, sequence.keys);
    NO_UNROLL
    for (int first_key = tile.steps.first * Config::tile_keys; first_key < end_key; first_key += tile_columns) {
        if (classes && !(classes[first_key / Config::tile_keys] & visible)) continue;
        Operands::copy_keys(params, sequence, tile.kv_head, first_key);
        wait_for_copies();
        __syncthreads();
        const auto add_square = [&](const u32 (&)[4], const Fragment<16>& gradients, const Fragment<16>& dots, int i, int j) INLINE {
            UNROLL
            for (int at = 0; at < gradients.count; ++at) {
                const Key key{first_key + Operands::Scores::first_row(i) + gradients.row(at / 4), 0};
                const Query query{tile.first_position + Operands::Scores::first_column(j) + gradients.first_column(), gradients.offset(at % 4)};
                const float score = rules.before_rule<Precision::approximate>(dots.in_row(at / 4, at % 4), query, key).value;
                sums.add(params, rules.indices(query, key), score, gradients.in_row(at / 4, at % 4));
            }
        };
        Operands::for_each_square(params, sequence, first_key, step, Operands::end, add_square);
        sums.flush(params);
        __syncthreads();
    }
    wait_for_copies();
}
