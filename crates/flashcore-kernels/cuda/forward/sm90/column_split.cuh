// What the latent and the wide kernel share. A 64x512 output fills two warpgroups' registers, so two consumers hold the same
// 64 rows, and each accumulates half of their columns. One of them **leads** a step: it computes the scores and the
// softmax, and leaves the weights and the new row maxima in shared memory for the other.
#pragma once
#include "forward/combine.cuh"
#include "forward/sm90/consumer.cuh"
#include "forward/team.cuh"

static_assert(tile_keys == 64 && Config::column_slices == 2);

// Named barriers: 0 is the block's, 1 is for both consumers, and then each has one of its own for clearing V.
constexpr int both_consumers_barrier = 1;
constexpr int first_clearing_barrier = 2;
constexpr int first_free_barrier = 4;

inline void sync_both_consumers() { named_barrier_sync<256>(both_consumers_barrier); }

// The warp's first row among those of its block.
inline int block_row_of(int warp) { return warp % 4 * 16; }

// The maxima of a thread's two rows, as `leader` left them.
inline float2& shared_row_maxes(int leader, int warp) {
    return shared_array<float2>(Config::row_maxes_at)[(leader * consumer_rows + block_row_of(warp)) / 2 + lane_index() / 4];
}

// The caller then tells the other consumer.
INLINE inline void share_weights(const Weights& weights, const Softmax& softmax, u32 address, int warp) {
    UNROLL
    for (int step = 0; step < tile_keys / 16; ++step) store_square(address + block_row_of(warp) * 128, step, weights[step]);
    if (Scores::first_column() == 0) shared_row_maxes(warp / 4, warp) = softmax.row_maxes();
    fence_async_proxy();
}

// The weights that `share_weights` left, for `start_output`.
INLINE inline auto in_shared_memory(u32 address) {
    return [weights = describe<Major::K>(address)](int step) INLINE { return weights + 32 * step; };
}

// Each consumer has summed the weights of the steps that it led. Afterwards both have the sums of all steps.
INLINE inline void add_up_row_sums(Softmax& softmax, const Pipelines& pipelines, int warp) {
    // One consumer may be a tile ahead of the other, so each stage of the tiles' pipeline has its own table.
    const int first_row = pipelines.tiles.at.stage * consumer_rows + block_row_of(warp);
    float* table = shared_array<float>(Config::row_sums_at) + first_row * Config::column_slices;
    add_up_team(softmax, table, warp / 4, [] { sync_both_consumers(); });
}

INLINE inline void store_own_columns(const Params& params, const Pipelines& pipelines, QueryRows& rows, Output& out, int warp) {
    float lse[2];
    rows.finish(params, lse);
    rows.softmax.rescale(out);
    if (pipelines.tile_is_spoiled()) spoil_rows(out, lse);
    store_slice<ColumnOrder::pairs>(params, *rows.tile, rows.first_row, warp / 4, out, lse);
    combine_if_last<consumer_warps>(params.work.stream_k, params.results, *rows.tile, warp, [] { sync_both_consumers(); });
}
