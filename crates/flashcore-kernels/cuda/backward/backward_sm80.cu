// The backward pass on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address.
//
// The weights and dS go through shared memory, so that each product can be shared among the warps in its own best way.
// The next Q and d_out arrive during dQ, which needs neither, so one buffer of each is enough.
#include "attention/store_rows.cuh"
#include "backward/hidden_keys.cuh"
#include "backward/parts.cuh"
#include "backward/sm80/tiles.cuh"
#include "flashcore/pdl.cuh"

constexpr int tile_rows = Config::tile_rows;
constexpr int tile_keys = Config::tile_keys;
using Operands = Tiles<tile_keys>;

// One tile has a row for each key: its weights, and then its dS.
constexpr u32 scores_at = Operands::end;
constexpr u32 stats_at = scores_at + 4 * tile_rows * tile_keys;
constexpr u32 work_tile_at = stats_at + RowStats::bytes;
static_assert(work_tile_at + sizeof(WorkTile) == Config::shared_bytes);

using KeySums = Squares<tile_keys, Config::head_dim>;
using ValueSums = Squares<tile_keys, Config::value_dim>;
using QuerySums = Squares<Config::head_dim, tile_rows>;
static_assert(KeySums::values + ValueSums::values <= Config::place_values);

// Each of these trips to L2 holds a warp up, so two warps make them.
constexpr int awaiting_thread = 0;
constexpr int passing_thread = 32;

template <bool Transposed> inline SharedTile<tile_keys, Transposed> weights_tile() { return {shared_base() + scores_at}; }

template <bool Transposed> inline SharedTile<tile_keys, Transposed> gradients_tile() { return {shared_base() + scores_at, tile_rows / 16}; }

INLINE inline void share_scores(const Params& params, const WorkTile& work_tile, const Step& step) {
    const auto share = [](const ScoreSquare& square, int i, int j) INLINE {
        const auto store = [&](int column, const u32 (&pairs)[4]) INLINE {
            const u32 row = column / 64 * tile_keys + Operands::Scores::first_row(i);
            store_square(shared_base() + scores_at + 128 * row, column % 64 / 16, pairs);
        };
        u32 rounded[1][4];
        square.gradients.round_into<Element>(rounded);
        store(Operands::Scores::first_column(j), square.rounded_weights[0]);
        store(tile_rows + Operands::Scores::first_column(j), rounded[0]);
    };
    Operands::for_each_square(params, work_tile.sequence, work_tile.first_key(), step, stats_at, share);
}

// The block has the record to itself for its turn, so it needs no atomics.
INLINE inline void add_query_sums(float* sums, bool is_first) {
    // Earlier sums are fetched during the product, if there are registers for them.
    constexpr bool fetches_early = QuerySums::values <= 32;
    const auto for_each_four = [&](QuerySums& squares, auto visit) INLINE {
        squares.for_each([&](Fragment<16>& square, int i, int j) INLINE {
            if (QuerySums::first_row(i) >= Config::head_dim) return;
            float* place = sums + Sums::place(QuerySums::first_row(i) / 16, QuerySums::first_column(j) / 8, lane_index());
            visit(square.values, place);
            visit(square.values + 4, place + Sums::place(0, 1, 0));
        });
    };
    const auto add_earlier = [&](QuerySums& squares) INLINE {
        if (!is_first) for_each_four(squares, [](float* four, const float* place) INLINE { add_four(four, load_from_l2(place)); });
    };
    QuerySums earlier;
    QuerySums d_q;
    if (fetches_early && !is_first) {
        for_each_four(earlier, [](float* four, const float* place) INLINE { *reinterpret_cast<float4*>(four) = load_from_l2(place); });
    }
    d_q.add_product<tile_keys>(Operands::k<true>(), gradients_tile<true>());
    if (fetches_early) {
        d_q.for_each([&](Fragment<16>& square, int i, int j) INLINE {
            UNROLL
            for (int at = 0; at < square.count; ++at) square.values[at] += earlier.squares[i][j].values[at];
        });
    } else {
        add_earlier(d_q);
    }
    for_each_four(d_q, [](const float* four, float* place) INLINE { store_global(place, four[0], four[1], four[2], four[3]); });
}

INLINE inline void take_steps(const Params& params, const WorkTile& work_tile, KeySums& d_k, ValueSums& d_v) {
    StepWalk walk;
    if (!walk.has_next(params, work_tile)) return;
    Step step = walk.take();
    Operands::copy_keys(params, work_tile.sequence, work_tile.kv_head, work_tile.first_key());
    Operands::copy_queries(params, work_tile.sequence, step, stats_at);
    wait_for_copies();
    if (Config::has_masks) make_keys_finite<Config::threads>(shared_base());
    __syncthreads();
    NO_UNROLL
    for (bool more = true; more;) {
        share_scores(params, work_tile, step);
        __syncthreads();
        d_v.add_product<tile_rows>(weights_tile<false>(), Operands::d_out<true>());
        d_k.add_product<tile_rows>(gradients_tile<false>(), Operands::q<true>());

        const u32 record = step.record(params, work_tile);
        const bool is_first = step.dq_order == 0;
        if (threadIdx.x == awaiting_thread && !is_first) semaphore_wait(params.dq_semaphores + record, step.dq_order);
        __syncthreads();
        more = walk.has_next(params, work_tile);
        if (more) {
            step = walk.take();
            Operands::copy_queries(params, work_tile.sequence, step, stats_at);
        }
        add_query_sums(params.sums_of(record), is_first);
        wait_for_copies();
        __syncthreads();
        if (threadIdx.x == passing_thread) semaphore_release(params.dq_semaphores + record);
        __syncwarp();  // Spare barrier: it only gathers the warp for the products.
    }
}

template <int Columns>
INLINE inline void store_sums(const Params& params, const WorkTile& work_tile, const Operand<Element>& gradient, Squares<tile_keys, Columns>& sums,
                              float factor) {
    sums.for_each([&](Fragment<16>& square, int i, int j) INLINE {
        const int key = work_tile.first_key() + sums.first_row(i);
        const int column = sums.first_column(j);
        Element* first = key_row(gradient, work_tile.sequence, work_tile.kv_head, key) + column * gradient.column_stride;
        const auto row_at = [&](int row) { return first + row * gradient.row_stride; };
        square.scale_rows({factor, factor});
        if (Columns % 8 == 0 && params.gradients_are_aligned) {
            store_lines(square, work_tile.sequence.keys - key, min(16, Columns - column), row_at, shared_base() + threadIdx.x / 32 * line_staging_bytes);
        } else {
            store_elements(square, work_tile.sequence.keys - key, Columns - column, row_at, gradient.column_stride);
        }
    });
}
static_assert(warps * line_staging_bytes <= stats_at);

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm) backward_sm80(const __grid_constant__ Params params) {
    pdl_wait();
    // By ticket and not by the block's index, since the hardware promises no order in which blocks start.
    WorkTile& work_tile = *shared_array<WorkTile>(work_tile_at);
    if (threadIdx.x == 0) {
        const u32 ticket = atomicAdd(params.work_list.tile_counter, 1);
        work_tile.sequence.index = -1;
        if (ticket < *params.work_list.count) work_tile = params.work_list.list[ticket];
    }
    __syncthreads();
    if (work_tile.sequence.index < 0) return;

    KeySums d_k;
    ValueSums d_v;
    take_steps(params, work_tile, d_k, d_v);
    const auto for_each_fragment = [&](auto visit) INLINE {
        d_k.for_each([&](Fragment<16>& square, int, int) INLINE { visit(square); });
        d_v.for_each([&](Fragment<16>& square, int, int) INLINE { visit(square); });
    };
    if (!PartsOfWarp(params.work_list, work_tile, threadIdx.x / 32).gather(for_each_fragment)) return;
    store_sums(params, work_tile, params.d_k, d_k, params.key_factor());
    store_sums(params, work_tile, params.d_v, d_v, params.value_factor());
}
