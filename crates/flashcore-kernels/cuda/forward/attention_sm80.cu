// The forward pass on `mma.sync`, after FlashAttention-2 (Dao, arXiv 2307.08691). It serves Ampere, Ada and the GPUs after
// Hopper, and on Hopper f32 and whatever TMA cannot address. For each tile of keys, a block's tile of queries does
//
//     S = Q K^T                 then the scale, the score rules and the masks
//     m' = max(m, rowmax(S))    P = exp(S - m')
//     l = exp(m - m') l + rowsum(P)
//     O = exp(m - m') O + P V   and at the end O / l
//
// Warps: there is no warp specialisation. All copy, and each computes 16 or 32 rows. Where O is too wide for one warp's
// registers, two or four warps share their rows. Each then takes a share of QK^T's k-steps and a slice of O's columns, and
// they add up their partial scores through shared memory.
//
// Pipeline: V arrives by `cp.async` during QK^T and the next K during PV, so one buffer of each is enough, and mostly two
// blocks fit an SM. A head too wide for shared memory goes through it in panels of columns.
//
// Operands: 16-bit values are multiplied as they are. 8-bit values are widened where they land, unless both Q and the cache
// are E4M3 and the GPU has 8-bit tensor cores. f32 values are split where they land into three bf16 terms (`terms.cuh`).
#include "flashcore/pdl.cuh"
#include "forward/dropper.cuh"
#include "forward/padding.cuh"
#include "forward/sm80/loads.cuh"
#include "forward/sm80/products.cuh"

// Whether the rules need what other warps leave in shared memory, and so come after the step's second barrier.
constexpr bool rules_come_late = team_size > 1 || Config::selects;

INLINE inline void compute_tile(const Params& params, const Tile& tile) {
    const int warp = warp_index();
    const int first_row = 16 * row_groups * (warp / team_size);
    const int slice = warp % team_size;
    const WarpProducts products(first_row, slice);
    int* selected_keys = shared_array<int>(selected_keys_at);

    Output out[row_groups] = {};
    Softmax softmax[2] = {Softmax(params.scoring, tile, first_row), Softmax(params.scoring, tile, first_row + 16)};
    const Dropper droppers[2] = {{params.scoring, tile, first_row}, {params.scoring, tile, first_row + 16}};
    const auto apply_all_rules = [&](Scores (&scores)[row_groups], const KeyTiles& step) INLINE {
        // The compiler would otherwise keep the bounds of all four rows in registers for the whole loop, and spill them.
        int row = first_row;
        if constexpr (row_groups > 1 && Config::window_right) asm volatile("" : "+r"(row));
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            softmax[group].orient(scores[group]);
            if constexpr (Config::selects) {
                apply_rules_to_selected(scores[group], params, tile, selected_keys, row + 16 * group);
            } else {
                apply_rules<EntryLoads::sectors>(scores[group], params, tile, step, row + 16 * group);
            }
        }
    };

    KeyTiles keys(params.work, tile);
    const bool is_sound = expect_lookups_in_range(params.work, tile);
    bool more = is_sound && keys.advance(params.work, tile);
    if (more) start_tile_loads(params, tile, keys.first_key());
    NO_UNROLL
    while (more) {
        const KeyTiles step = keys;
        finish_panel_load();
        __syncthreads();
        start_cache_load<ValueLoad>(params, params.v, tile, step.first_key(), tile.slice * Config::value_columns, Config::value_dim);
        if (Config::selects && threadIdx.x < tile_keys) selected_keys[threadIdx.x] = SelectedKeys{params.work, tile}.key(step.first_key() + threadIdx.x);

        Scores scores[row_groups] = {};
        NO_UNROLL
        for (int panel = 0; panel < panels; ++panel) {
            if (panel > 0) {
                __syncthreads();
                start_panel_load(params, tile, step.first_key(), panel);
                finish_panel_load();
                __syncthreads();
            }
            products.add_dot_products(scores);
        }
        if constexpr (team_size > 1) store_partial_scores(scores, warp);
        if constexpr (!rules_come_late) apply_all_rules(scores, step);

        wait_for_copies();
        ValueLoad::finish();
        __syncthreads();
        more = keys.advance(params.work, tile);
        if (more) start_panel_load(params, tile, keys.first_key(), 0);
        if constexpr (team_size > 1) add_partial_scores(scores, warp);
        if constexpr (rules_come_late) apply_all_rules(scores, step);
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            softmax[group].update(scores[group]);
            droppers[group].drop(scores[group], params.scoring, tile, step.first_key());
            softmax[group].rescale(out[group]);
        }
        products.add_weighted_values(out, scores);
    }

    UNROLL
    for (int group = 0; group < row_groups; ++group) {
        float lse[2];
        softmax[group].finish(params.scoring, tile, first_row + 16 * group, lse);
        softmax[group].rescale(out[group]);
        if (!is_sound) spoil_rows(out[group], lse);
        if constexpr (team_size == 1 && terms == 1 && !multiplies_bytes) {
            // The warp's own rows of Q are no longer needed, and serve as its staging memory.
            store_rows(params, tile, first_row + 16 * group, out[group], lse, shared_base() + queries_at + first_row * 128);
        } else {
            store_slice<column_order>(params, tile, first_row + 16 * group, slice, out[group], lse);
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_sm80(const __grid_constant__ Params params) {
    pdl_wait();
    fill_padding(params, warp_index(), warps);
    for_each_tile(params, scheduler_at, [&](const Tile& tile) INLINE { compute_tile(params, tile); });
}
