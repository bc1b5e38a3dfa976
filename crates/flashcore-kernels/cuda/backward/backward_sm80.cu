// The backward pass on `mma.sync`, after FlashAttention-2 (Dao, arXiv 2307.08691). It serves Ampere, Ada and the GPUs after
// Hopper, and on Hopper f32, heads wider than 256 and whatever TMA cannot address. A block keeps dK and dV of one tile of
// keys in registers, and for each tile of queries that sees it does
//
//     S^T = K Q^T           P^T = exp(S^T - lse), after the score rules and the masks
//     dP^T = V d_out^T      dS^T = P^T * (dP^T - delta)
//     dV += P^T d_out       dK += dS^T Q       dQ^T += K^T dS^T
//
// dQ is summed in f32 in the workspace. A semaphore for each tile of queries orders the additions, so it is deterministic.
//
// Warps: there is no warp specialisation, and all eight copy and compute. P and dS go through shared memory, so that each
// product can be divided among the warps in its own best way.
//
// Pipeline: the next Q and d_out arrive by `cp.async` during dQ, which needs neither, so one buffer of each is enough. A
// head too wide for shared memory goes through it in panels of columns: up for the first two products, and down for the others.
//
// Operands: f32 values, and then P and dS too, are split into three bf16 terms (`terms.cuh`).
#include "attention/store_rows.cuh"
#include "backward/parts.cuh"
#include "backward/sm80/tiles.cuh"
#include "flashcore/pdl.cuh"

constexpr int tile_rows = Config::tile_rows;
constexpr int tile_keys = Config::tile_keys;
using Operands = Tiles<tile_keys>;

// One tile has a row for each key: its weights, and then its dS.
constexpr u32 scores_at = Operands::end;
constexpr u32 scores_term_bytes = 2 * tile_rows * tile_keys * sizeof(Factor);
constexpr u32 stats_at = scores_at + terms * scores_term_bytes;
constexpr u32 work_tile_at = stats_at + RowStats::bytes;
static_assert(work_tile_at + sizeof(WorkTile) == Config::shared_bytes);

// Where registers are short, a panel's dQ is computed in several passes of whole chunks of columns.
constexpr int pass_columns = Config::dq_passes == 1 ? head_panel : 64 * ceil_div(head_panel, 64) / Config::dq_passes;
static_assert(Config::dq_passes == 1 || pass_columns % 64 == 0);

using KeySums = Squares<tile_keys, head_panel>;
using ValueSums = Squares<tile_keys, value_panel>;
using QuerySums = Squares<pass_columns, tile_rows, HeadAxis::rows>;
static_assert(panels * (KeySums::values + ValueSums::values) <= Config::place_values);

// Each of these trips to L2 holds a warp up, so two warps make them.
constexpr int waiting_thread = 0;
constexpr int releasing_thread = 32;

template <Transpose Order> inline SharedTile<tile_keys, Order> weights_tile() { return {shared_base() + scores_at, scores_term_bytes}; }

template <Transpose Order> inline SharedTile<tile_keys, Order> gradients_tile() {
    return {shared_base() + scores_at, scores_term_bytes, tile_rows / 16};
}

// Computes P^T and dS^T, and leaves them in shared memory.
INLINE inline void share_scores(const Operands& operands) {
    operands.for_each_square([](const ScoreSquare& square, int i, int j) INLINE {
        const auto store = [&](int column, const u32 (&pairs)[terms][4]) INLINE {
            const u32 row = column / 64 * tile_keys + Operands::Scores::first_row(i);
            UNROLL
            for (int term = 0; term < terms; ++term) {
                store_square(shared_base() + scores_at + term * scores_term_bytes + 128 * row, column % 64 / 16, pairs[term]);
            }
        };
        u32 gradients[terms][4];
        split_values<Factor>(square.gradients.values, gradients);
        store(Operands::Scores::first_column(j), square.rounded_weights);
        store(tile_rows + Operands::Scores::first_column(j), gradients);
    });
}

// Adds one pass of a panel to a record's dQ. The block holds the record's semaphore, so it needs no atomics.
INLINE inline void add_query_sums(float* sums, bool is_first, int panel, int pass) {
    const int first_column = panel * head_panel + pass * pass_columns;
    const auto for_each_four = [&](QuerySums& squares, auto visit) INLINE {
        squares.for_each([&](Fragment<16>& square, int i, int j) INLINE {
            const int column = first_column + QuerySums::first_row(i);
            if (column >= Config::head_dim) return;
            float* place = sums + Sums::place(column / 16, QuerySums::first_column(j) / 8, lane_index());
            visit(square.values, place);
            visit(square.values + 4, place + Sums::place(0, 1, 0));
        });
    };
    // Earlier sums are fetched during the product, if there are registers for them.
    constexpr bool fetches_early = QuerySums::values <= (terms == 1 ? 32 : 16);
    QuerySums earlier;
    if (fetches_early && !is_first) {
        for_each_four(earlier, [](float* four, const float* place) INLINE { *reinterpret_cast<float4*>(four) = load_from_l2(place); });
    }
    auto keys = Operands::k<Transpose::yes>();
    keys.address += pass * (pass_columns / 64) * tile_keys * 128;
    QuerySums d_q;
    d_q.add_product<tile_keys>(keys, gradients_tile<Transpose::yes>());
    if (fetches_early) {
        d_q.for_each([&](Fragment<16>& square, int i, int j) INLINE {
            UNROLL
            for (int at = 0; at < square.count; ++at) square.values[at] += earlier.squares[i][j].values[at];
        });
    } else if (!is_first) {
        for_each_four(d_q, [](float* four, const float* place) INLINE { add_four(four, load_from_l2(place)); });
    }
    for_each_four(d_q, [](const float* four, float* place) INLINE { store_global(place, four[0], four[1], four[2], four[3]); });
}

// A warp's share of dK and dV.
struct KeyGradients {
    KeySums d_k[panels];
    ValueSums d_v[panels];

    INLINE void add_products(int panel) {
        // Registers cannot be indexed at run time.
        UNROLL
        for (int at = 0; at < panels; ++at) {
            if (at != panel) continue;
            d_v[at].add_product<tile_rows>(weights_tile<Transpose::no>(), Operands::d_out<Transpose::yes>());
            d_k[at].add_product<tile_rows>(gradients_tile<Transpose::no>(), Operands::q<Transpose::yes>());
        }
    }
};

INLINE inline void take_steps(const Params& params, const WorkTile& work_tile, KeyGradients& gradients) {
    StepWalk walk;
    if (!walk.has_next(params, work_tile)) return;
    Step step = walk.take();
    const auto operands = [&]() INLINE -> Operands { return {params, work_tile.sequence, work_tile.kv_head, work_tile.first_key(), step, stats_at}; };
    operands().load(0);
    NO_UNROLL
    for (bool more = true; more;) {
        share_scores(operands());
        __syncthreads();
        u32 accumulator;
        NO_UNROLL
        for (int panel = panels - 1; panel >= 0; --panel) {
            gradients.add_products(panel);
            const Addition addition = params.addition(step.record(params, work_tile), step.dq_order);
            accumulator = addition.accumulator;
            const bool is_first = addition.order == 0;
            if (panel == panels - 1 && threadIdx.x == waiting_thread && !is_first) semaphore_wait(params.dq_semaphores + accumulator, addition.order);
            __syncthreads();

            // After this step's first panel comes the next step's, whose K is the same.
            const bool ends_step = panel == 0;
            if (ends_step) more = walk.has_next(params, work_tile);
            if (ends_step && more) {
                step = walk.take();
                operands().start_queries(0);
                operands().start_stats();
                if (panels > 1) operands().start_values(0);
            }
            if (more && !ends_step) operands().start_queries(max(panel - 1, 0));
            NO_UNROLL
            for (int pass = 0; pass < Config::dq_passes; ++pass) add_query_sums(params.sums_of(accumulator), is_first, panel, pass);
            if (!ends_step) {
                __syncthreads();
                operands().start_keys(panel - 1);
            }

            wait_for_copies();
            if (more) Operands::finish_queries();
            if (!ends_step) Operands::finish_keys();
            if (panels > 1 && ends_step && more) Operands::finish_values();
            __syncthreads();
        }
        if (threadIdx.x == releasing_thread) semaphore_release(params.dq_semaphores + accumulator);
        __syncwarp();  // Spare barrier: it only gathers the warp for the products.
    }
}

// Four lanes' pairs of f32 fill a sector, so they need no staging.
template <class RowAt> INLINE inline void store_pairs(const Fragment<16>& square, int rows, int columns, RowAt row_at) {
    UNROLL
    for (int at = 0; at < square.count; at += 2) {
        const int row = square.row(at / 2 % 2);
        const int column = square.first_column() + square.offset(at / 4 * 2);
        if (row < rows && column < columns) store_global(row_at(row) + column, square.values[at], square.values[at + 1]);
    }
}

// Writes the columns from `first_column` on of a gradient that has `Columns`.
template <int Columns, class PanelSums>
INLINE inline void store_sums(const Params& params, const WorkTile& work_tile, const Operand<Element>& gradient, PanelSums& sums,
                              int first_column, float factor) {
    sums.for_each([&](Fragment<16>& square, int i, int j) INLINE {
        const int key = work_tile.first_key() + sums.first_row(i);
        const int rows = work_tile.sequence.keys - key;
        const int column = first_column + sums.first_column(j);
        Element* first = key_row(gradient, work_tile.sequence, work_tile.kv_head, key) + column * gradient.column_stride;
        const auto row_at = [&](int row) { return first + row * gradient.row_stride; };
        square.scale_rows({factor, factor});
        if (Columns % 8 != 0 || !params.gradients_are_aligned) {
            store_elements(square, rows, Columns - column, row_at, gradient.column_stride);
        } else if constexpr (is_same<Element, float>) {
            store_pairs(square, rows, Columns - column, row_at);
        } else {
            store_lines(square, rows, min(16, Columns - column), row_at, shared_base() + threadIdx.x / 32 * line_staging_bytes);
        }
    });
}
static_assert(warps * line_staging_bytes <= stats_at);

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm) backward_sm80(const __grid_constant__ Params params) {
    pdl_wait();
    // From the tile counter and not the block's index, since the hardware promises no order in which blocks start.
    WorkTile& work_tile = *shared_array<WorkTile>(work_tile_at);
    if (threadIdx.x == 0) {
        const u32 index = atomicAdd(params.work_list.tile_counter, 1);
        work_tile.sequence.index = -1;
        if (index < *params.work_list.count) work_tile = params.work_list.list[index];
    }
    __syncthreads();
    if (work_tile.sequence.index < 0) return;

    KeyGradients gradients;
    take_steps(params, work_tile, gradients);
    const auto for_each_fragment = [&](auto visit) INLINE {
        UNROLL
        for (int panel = 0; panel < panels; ++panel) {
            gradients.d_k[panel].for_each([&](Fragment<16>& square, int, int) INLINE { visit(square); });
            gradients.d_v[panel].for_each([&](Fragment<16>& square, int, int) INLINE { visit(square); });
        }
    };
    if (!PartsOfWarp(params.work_list, work_tile, threadIdx.x / 32).gather(for_each_fragment)) return;
    UNROLL
    for (int panel = 0; panel < panels; ++panel) {
        store_sums<Config::head_dim>(params, work_tile, params.d_k, gradients.d_k[panel], panel * head_panel, params.key_factor());
        store_sums<Config::value_dim>(params, work_tile, params.d_v, gradients.d_v[panel], panel * value_panel, params.value_factor());
    }
}
