// Hopper attention on a latent cache, whose values are the first columns of its keys. Each key is loaded once.
//
// The output of 64 rows fills two warpgroups, so each accumulates half of its columns. They take turns to **lead** a
// step: to compute its scores and its weights, which the other then finds in shared memory. A softmax so runs beside the
// other warpgroup's products.
//
// Two stages are all that fit, so each is freed in two parts. The pipeline of keys holds the first warpgroup's columns, and
// the pipeline of values all later ones. Their last chunk is no part of a value, and takes the weights.
#include "flashcore/wgmma.cuh"
#include "forward/combine.cuh"
#include "forward/selected_scores.cuh"
#include "forward/sm90/gatherer.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/team.cuh"

static_assert(tile_keys == 64 && Config::stages == 2 && team_size == 2);

// Named barriers: 0 is the block's, then one for each leader's weights, one for both, and one for each alone.
constexpr int first_weights_barrier = 1;
constexpr int team_barrier = 3;
constexpr int first_clearing_barrier = 4;

using Stage = PipelineState<Config::stages>;

// One warp's work on a tile.
class Member {
    const Params& params;
    Shared& shared;
    const Tile& tile;
    // Its warpgroup, and its first row in the block and in the tile.
    const int member, block_row, first_row;
    Scores scores;
    Output out = {};
    u32 weights[tile_keys / 16][4];
    Softmax softmax;
    KeyTiles keys;

    u32 chunk_address(u32 stage, int chunk) const {
        if (chunk < key_chunks) return shared.key(stage) + chunk * key_chunk_bytes;
        return shared.value(stage) + (chunk - key_chunks) * key_chunk_bytes;
    }

    u32 weights_address(u32 stage) const { return shared.value(stage) + value_bytes - key_chunk_bytes; }

    float2& row_maxes_of(int leader) const { return shared.row_maxes()[32 * leader + block_row / 2 + lane_index() / 4]; }

    // By a step's leader: zeroes the values of its keys from `first` to `end`, as a weight of zero does not stop a NaN.
    INLINE void clear_keys(Stage at, int first, int end) const {
        shared.keys.wait_full(at);
        shared.values.wait_full(at);
        NO_UNROLL
        for (u32 offset = 128 * first + 16 * (threadIdx.x % 128); offset < 128 * end; offset += 16 * 128) {
            UNROLL
            for (int chunk = 0; chunk < 2 * key_chunks; ++chunk) store_shared_piece(chunk_address(at.stage, chunk) + offset, {});
        }
        fence_async_proxy();
        named_barrier_sync<128>(first_clearing_barrier + member);
    }

    KeyRange seen_in_step() const { return params.work.window.keys_seen(tile.sequence).from(keys.first_key()); }

    // Only the tile's first step can reach past the keys that its sequence sees, and only its last can start before them.
    INLINE void clear_keys_past_end() const {
        if (loads_keys_past_end && seen_in_step().end < tile_keys) clear_keys(shared.key_at, seen_in_step().end, tile_keys);
    }

    INLINE void clear_keys_before_first(Stage at) const {
        if (loads_keys_before_first && seen_in_step().first > 0) clear_keys(at, 0, seen_in_step().first);
    }

    // It starts on the first part of the keys while the second is still arriving.
    INLINE void start_scores(Stage at) {
        const auto q = describe<Major::K>(shared.query(0));
        const auto first_part = describe<Major::K>(shared.key(at.stage));
        const auto second_part = describe<Major::K>(shared.value(at.stage));
        shared.keys.wait_full(at);
        wgmma_fence();
        UNROLL
        for (int step = 0; 16 * step < Config::head_dim; ++step) {
            const int chunk = step / 4;
            const u32 within = step % 4 * 32;
            if (step == 4 * key_chunks) {
                shared.values.wait_full(at);
                // The wait is a branch, after which ptxas wants this.
                wgmma_fence();  // Already fenced.
            }
            const auto k = chunk < key_chunks ? first_part + chunk * key_chunk_bytes : second_part + (chunk - key_chunks) * key_chunk_bytes;
            Wgmma<KeyFactor, tile_keys>::issue<Config::negative_scale ? -1 : 1>(
                scores.values, q + (chunk * query_chunk_bytes + within), k + within, step > 0);
        }
        wgmma_commit();
    }

    // PingPong finished scores into weights, and hands those over with the rows' new row maxima.
    INLINE void lead(Stage at) {
        pin(scores.values);
        softmax.orient(scores);
        if constexpr (Config::selects) {
            apply_rules_to_selected(scores, params, tile, shared.slots(at.stage), first_row);
        } else {
            apply_rules(scores, params, tile, keys, first_row);
        }
        softmax.update(scores);
        scores.round_into<ValueFactor>(weights);
        UNROLL
        for (int step = 0; step < tile_keys / 16; ++step) store_square(weights_address(at.stage) + block_row * 128, step, weights[step]);
        if (Scores::first_column() == 0) row_maxes_of(member) = softmax.row_maxes();
        fence_async_proxy();
        named_barrier_arrive<256>(first_weights_barrier + member);
    }

    INLINE void await_other_weights() {
        named_barrier_sync<256>(first_weights_barrier + 1 - member);
        softmax.follow(row_maxes_of(1 - member));
    }

    // `operand(step)` gives the weights of 16 keys.
    template <class Weights> INLINE void start_output(Weights operand) {
        const u32 stage = shared.key_at.stage;
        const auto v = describe<Major::MN>(member == 0 ? shared.key(stage) : shared.value(stage), key_chunk_bytes);
        softmax.rescale(out);
        pin(out.values);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 16; ++step) {
            Wgmma<ValueFactor, slice_columns>::issue(out.values, operand(step), v + step * 16 * 128, true);
        }
        wgmma_commit();
    }

    INLINE void start_output_with_own_weights() {
        pin(weights);
        start_output([&](int step) INLINE -> const u32(&)[4] { return weights[step]; });
    }

    INLINE void start_output_with_other_weights() {
        const auto other = describe<Major::K>(weights_address(shared.key_at.stage));
        start_output([&](int step) INLINE { return other + 32 * step; });
    }

    // Both pipelines are always at the same place. The second warpgroup is done with the first part before the first is.
    INLINE void finish_output() {
        wgmma_wait<0>();
        pin(out.values);
        Stage in_keys = shared.key_at;
        if (member == 0) shared.keys.release(in_keys);
        shared.values.release(shared.key_at);
    }

    INLINE void lead_even_steps() {
        clear_keys_past_end();
        NO_UNROLL
        do {
            clear_keys_before_first(shared.key_at);
            start_scores(shared.key_at);
            wgmma_wait<0>();
            lead(shared.key_at);
            // One lane will free the slots that all have read.
            if (Config::selects) __syncwarp();
            start_output_with_own_weights();
            finish_output();
            if (!keys.advance(params.work, tile)) return;
            await_other_weights();
            start_output_with_other_weights();
            finish_output();
        } while (keys.advance(params.work, tile));
    }

    // Its scores start while the first warpgroup is at its softmax, and its softmax runs beside both PVs of that step.
    INLINE void lead_odd_steps() {
        NO_UNROLL
        while (keys.advance(params.work, tile)) {
            Stage own = shared.key_at;
            own.advance();
            clear_keys_before_first(own);
            start_scores(own);
            await_other_weights();
            wgmma_wait<1>();  // Spare wait: without it ptxas takes the output to be in flight, and waits for the scores too.
            pin(out.values);
            start_output_with_other_weights();
            wgmma_wait<1>();
            lead(own);
            finish_output();
            start_output_with_own_weights();
            finish_output();
            if (!keys.advance(params.work, tile)) return;
        }
        await_other_weights();
        start_output_with_other_weights();
        finish_output();
    }

  public:
    INLINE Member(const Params& params, Shared& shared, const Tile& tile, int warp)
        : params(params), shared(shared), tile(tile), member(warp / 4), block_row(warp % 4 * 16),
          first_row(first_row_of_block() + block_row), softmax(params.scoring, tile, first_row), keys(params.work, tile) {}

    INLINE void compute() {
        if (keys.advance(params.work, tile)) {
            shared.queries.wait_full(shared.query_at);
            if (member == 0) {
                lead_even_steps();
            } else {
                lead_odd_steps();
            }
            shared.queries.release(shared.query_at);
            add_up_team(softmax, shared.sums() + block_row * team_size, member, [] { named_barrier_sync<256>(team_barrier); });
        }
        float lse[2];
        softmax.finish(params.scoring, tile, first_row, lse);
        softmax.rescale(out);
        if (shared.tile_is_spoiled()) spoil_rows(out, lse);
        store_slice<ColumnOrder::pairs>(params, tile, first_row, member, out, lse);
    }
};

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90_latent(const __grid_constant__ Sm90Params all) {
    const auto consumer = [&](Shared& shared, int warp) INLINE {
        NO_UNROLL
        while (const Tile* tile = shared.await_tile()) {
            Member(all.common, shared, *tile, warp).compute();
            combine_if_last<consumer_warps>(all.common.work.stream_k, all.common.results, *tile, warp, [] { named_barrier_sync<256>(team_barrier); });
            shared.release_tile();
        }
    };
    take_roles(all, [&](Shared& shared, int warp) INLINE { gather_or_load(all, shared, warp); }, consumer);
}
