// The gradient of an additive mask. A block owns a tile of it, and computes dS again for all that the tile is broadcast to.
// That costs two products more, but it needs no atomics and no memory, and the main kernels know nothing of it.
#include "backward/sm80/tiles.cuh"
#include "flashcore/pdl.cuh"

constexpr int tile_rows = Config::tile_rows;
constexpr int tile_columns = Config::mask_columns;
using Operands = Tiles<tile_columns>;
using Totals = Operands::Scores;

// The totals take the operands' place at the end. Their rows are padded to spread a fragment over all banks.
constexpr int totals_stride = tile_columns + 4;
constexpr u32 totals_bytes = 4 * tile_rows * totals_stride;
constexpr u32 stats_at = Operands::end > totals_bytes ? Operands::end : totals_bytes;
static_assert(stats_at + RowStats::bytes == Config::shared_bytes);

// A block's tile of d_mask.
struct Corner {
    int place[4];

    // What it sums over along an axis, in pieces of `size` out of `extent`.
    Steps along(const Params& params, int axis, int extent, int size) const {
        const int pieces = ceil_div(extent, size);
        return params.mask_shape[axis] == 1 ? Steps{0, pieces} : Steps{place[axis] / size, min(place[axis] / size + 1, pieces)};
    }
};

INLINE inline void add_step(const Params& params, const Sequence& sequence, int first_key, const Step& step, Totals& totals) {
    const Window& window = params.work.window;
    const int last_position = min(step.first_position + tile_rows, sequence.queries) - 1;
    const Steps seen{window.first_key(sequence, step.first_position), window.end_key(sequence, last_position)};
    if (seen.within({first_key, first_key + tile_columns}).count() == 0) return;

    const int kv_head = params.work.heads_per_kv_head.divide(step.head);
    const Operands operands{params, sequence, kv_head, first_key, step, stats_at};
    operands.load(0);
    operands.for_each_square([&](const ScoreSquare& square, int i, int j) INLINE {
        UNROLL
        for (int at = 0; at < square.gradients.count; ++at) totals.squares[i][j].values[at] += square.gradients.values[at];
    });
    __syncthreads();
}

INLINE inline void store_totals(const Params& params, const Corner& corner, Totals& totals) {
    float* tile = shared_array<float>(0);
    totals.for_each([&](const Fragment<16>& square, int i, int j) INLINE {
        UNROLL
        for (int at = 0; at < square.count; ++at) {
            const int row = Totals::first_column(j) + square.first_column() + square.offset(at % 4);
            tile[row * totals_stride + Totals::first_row(i) + square.row(at / 4)] = square.in_row(at / 4, at % 4);
        }
    });
    __syncthreads();
    const int summed_rows = params.mask_shape[2] == 1 ? tile_rows : 1;
    const int summed_columns = params.mask_shape[3] == 1 ? tile_columns : 1;
    NO_UNROLL
    for (int at = threadIdx.x; at < tile_rows * tile_columns; at += Config::threads) {
        const int row = at / tile_columns;
        const int column = at % tile_columns;
        if (corner.place[2] + row >= params.mask_shape[2] || corner.place[3] + column >= params.mask_shape[3]) continue;
        float sum = 0.0f;
        for (int down = 0; down < summed_rows; ++down) {
            for (int across = 0; across < summed_columns; ++across) sum += tile[(row + down) * totals_stride + column + across];
        }
        *params.d_mask.at(corner.place[0], corner.place[1], corner.place[2] + row, corner.place[3] + column) = sum * params.value_factor();
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) mask_gradient(const __grid_constant__ Params params) {
    pdl_wait();
    constexpr int sizes[4] = {1, 1, tile_rows, tile_columns};
    Corner corner;
    u32 rest = blockIdx.x;
    UNROLL
    for (int axis = 3; axis >= 0; --axis) {
        const u32 pieces = ceil_div(params.mask_shape[axis], sizes[axis]);
        corner.place[axis] = rest % pieces * sizes[axis];
        rest /= pieces;
    }

    Totals totals;
    const Steps sequences = corner.along(params, 0, params.work.batch.sequences, 1);
    const Steps heads = corner.along(params, 1, params.heads(), 1);
    for (int index = sequences.first; index < sequences.end; ++index) {
        const Sequence sequence = params.work.batch.sequence(index);
        if (sequence.is_bad()) {
            totals.for_each([](Fragment<16>& square, int, int) INLINE { square.scale_rows({not_a_number(), not_a_number()}); });
            continue;
        }
        const Steps row_tiles = corner.along(params, 2, sequence.queries, tile_rows);
        const Steps column_tiles = corner.along(params, 3, sequence.mask_column(sequence.keys), tile_columns);
        for (int head = heads.first; head < heads.end; ++head) {
            for (int row_tile = row_tiles.first; row_tile < row_tiles.end; ++row_tile) {
                const Step step{row_tile * tile_rows, head, needs_all_masks | crosses_an_edge};
                NO_UNROLL
                for (int column_tile = column_tiles.first; column_tile < column_tiles.end; ++column_tile) {
                    add_step(params, sequence, column_tile * tile_columns - sequence.mask_column(0), step, totals);
                }
            }
        }
    }
    store_totals(params, corner, totals);
}
