// Attention for tiles of few rows, whose speed is that of reading the cache: decoding, and selected keys. It runs on
// `mma.sync` on every GPU. The equations are those of `attention_sm80.cu`; the query heads of one KV head share a tile (GQA),
// and long caches are split among blocks as in Flash-Decoding (Dao, Haziza, Massa and Sizov, 2023).
//
// Warps: a team of two or four shares 16 rows. For QK^T each takes a slice of the step's keys, and for PV a slice of V's
// columns; the row maxima and P go through shared memory in between. So no warp idles, a team reads each value from shared
// memory once, and V may be as wide as a latent cache's.
//
// Pipeline: all warps copy by `cp.async` into two to four stages of K and V, of which all but one are in flight.
//
// Operands: the cache lies in shared memory as it is stored. 8-bit values are widened in registers. With f32 queries, Q, P
// and an f16 or f32 cache are split into bf16 terms (`terms.cuh`).
#include "flashcore/pdl.cuh"
#include "flashcore/pipeline.cuh"
#include "forward/padding.cuh"
#include "forward/selected_scores.cuh"
#include "forward/decode/products.cuh"

inline int* slots_of(u32 stage) { return shared_array<int>(slots_at) + stage * tile_keys; }

// Runs `Config::stages - 1` steps ahead of the products.
class Loader {
    KeyRows<warps> rows;
    PipelineState<Config::stages> at;
    bool has_step;

  public:
    INLINE Loader(const Work& work, const Tile& tile) : rows(work, tile, warp_index()), has_step(rows.advance(work, tile)) {}

    // Each call makes one group of copies, which is empty after the last step.
    INLINE void start_step(const Params& params, const Tile& tile) {
        if (has_step) {
            const Batch& batch = params.work.batch;
            const u32 stage = shared_base() + at.stage * stage_bytes;
            rows.start_copy<KeyTile>(stage, batch, params.k, tile, 0, Config::head_dim);
            if (!Config::latent) rows.start_copy<ValueTile>(stage + values_in_stage, batch, params.v, tile, 0, Config::value_dim);
            if (Config::selects) rows.write_keys(slots_of(at.stage));
            at.advance();
            has_step = rows.advance(params.work, tile);
        }
        commit_copies();
    }

    // For the whole block, after its next barrier.
    INLINE void publish_faults() const {
        const bool is_spoiled = __any_sync(all_lanes, rows.is_spoiled);
        if (lane_index() == 0) shared_array<u32>(spoiled_at)[threadIdx.x / 32] = is_spoiled;
    }

    INLINE static bool any_is_spoiled() { return __any_sync(all_lanes, shared_array<u32>(spoiled_at)[lane_index() % warps]); }
};

INLINE inline void compute_tile(const Params& params, const Tile& tile) {
    const int slice = warp_index() % team_size;
    const int first_row = warp_index() / team_size * 16;
    const int first_key = slice * slice_keys;
    float* table = shared_array<float>(table_at) + first_row * team_size;
    const auto sync = [] { __syncthreads(); };

    Loader loader(params.work, tile);
    NO_UNROLL
    for (int ahead = 1; ahead < Config::stages; ++ahead) loader.start_step(params, tile);
    stage_queries(params, tile);
    Output out = {};
    Softmax softmax(params.scoring, tile, first_row);
    KeyTiles keys(params.work, tile);
    NO_UNROLL
    for (PipelineState<Config::stages> at; keys.advance(params.work, tile); at.advance()) {
        wait_for_groups<Config::stages - 2>();
        __syncthreads();
        loader.start_step(params, tile);

        const u32 stage = shared_base() + at.stage * stage_bytes;
        Scores scores = {};
        multiply_queries_by_keys(scores, first_row, stage, first_key);
        softmax.orient(scores);
        if constexpr (Config::selects) {
            apply_rules_to_selected(scores, params, tile, slots_of(at.stage) + first_key, first_row);
        } else {
            apply_rules(scores, params, tile, keys, first_row, first_key);
        }
        float row_maxes[2] = {softmax.new_max(scores, 0), softmax.new_max(scores, 1)};
        combine_across_team(row_maxes, table, slice, sync, [](float a, float b) { return fmaxf(a, b); });
        UNROLL
        for (int half = 0; half < 2; ++half) softmax.weigh(scores, half, row_maxes[half]);
        stage_weights(scores, first_row, first_key);
        softmax.rescale(out);
        __syncthreads();
        add_weighted_values(out, first_row, stage + values_in_stage, slice);
    }

    loader.publish_faults();
    add_up_team(softmax, table, slice, sync);
    float lse[2];
    softmax.finish(params.scoring, tile, first_row, lse);
    softmax.rescale(out);
    if (Loader::any_is_spoiled() || tile.sequence.is_bad()) spoil_rows(out, lse);
    store_slice<column_order>(params, tile, first_row, slice, out, lse);
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_decode(const __grid_constant__ Params params) {
    pdl_wait();
    fill_padding(params, warp_index(), warps);
    for_each_tile(params, scheduler_at, [&](const Tile& tile) INLINE { compute_tile(params, tile); });
}
