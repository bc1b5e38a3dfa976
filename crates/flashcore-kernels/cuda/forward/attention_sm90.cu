// Hopper attention with 16-bit products, for heads of up to 256 columns. It follows FlashAttention-3 (Shah et al., 2024,
// arXiv 2407.08608). For each step j over a tile of keys, with the row maximum m, the row sum l and the output O:
//
//     S = Q K_j^T, with the score rules and masks     m' = max(m, rowmax(S))     P = exp(S - m')
//     l = exp(m - m') l + rowsum(P)                   O = exp(m - m') O + P V_j
//
// and at the end out = O / l and lse = m + log(l).
//
// Warp roles. One to three consumer warpgroups each compute 64 query rows. The producer's first warp runs the tile scheduler
// and loads Q, K and V by TMA. Its other warps, where the problem needs them, load V from small pages (`producer.cuh`), stage
// a dense mask (`staged_mask.cuh`), or widen an 8-bit cache (`widen.cuh`). What TMA cannot address, all four warps gather
// (`gather.cuh`).
//
// Pipeline. K and V each have two or three stages, with a full and an empty mbarrier for each. A consumer issues the next
// step's QK^T together with the last step's PV, and computes the softmax while PV runs. The consumers ping-pong, so that one's
// softmax also runs beside another's products:
//
//     consumer 0   | QK(j+1)  PV(j) | softmax(j+1)   | QK(j+2)  PV(j+1) | softmax(j+2)     |
//     consumer 1   | softmax(j)     | QK(j+1)  PV(j) | softmax(j+1)     | QK(j+2)  PV(j+1) |
//
// Widening takes much of shared memory's bandwidth, so the consumers then hold as much of Q in registers as they have room for.
//
// With `Config::overlap_tiles`, the next work tile's first QK^T goes with the last PV in the same way.
#include "forward/sm90/gather.cuh"
#include "forward/sm90/pingpong.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/sm90/staged_mask.cuh"
#include "forward/sm90/widen.cuh"

static_assert(!Config::overlap_tiles || (Config::query_stages == 2 && !Config::output_in_queries && !Config::has_masks && !Config::split_kv));
static_assert(!Config::overlap_tiles || Config::held_query_steps == 0);

constexpr int masking_warps = Config::stages_mask ? consumers : 0;

struct Shared : Pipelines {
    // The 8-bit K and V that wait to be widened.
    StagedPipeline<Config::loaded_stages> loaded{Config::loaded_at, Config::loaded_bytes, Config::loaded_barriers_at,
                                                 "pipeline of 8-bit values"};

    void init_barriers() const {
        if constexpr (Config::gathers) {
            init_with(2 * gathering_warps, gathering_warps, gathering_warps);
        } else if constexpr (Config::widens) {
            init_with(widening_warps, 1, widening_warps);
            loaded.barriers.init(widening_warps);
        } else {
            init_with(Config::loading_warps - 1 + masking_warps, 1, 1);
        }
        UNROLL
        for (int consumer = 0; consumer < masking_warps; ++consumer) mask_pipeline_of(consumer).barriers.init(4);
    }

    // The memory through which a warp writes its output. Its own rows of Q serve where there is no other room.
    u32 staging(int warp) const {
        return (Config::output_in_queries ? queries.stage() : shared_base() + Config::staging_at) + warp * staging_bytes;
    }

    auto value_clearer() const {
        return [this](int first, int end) INLINE { clear_values<Config::value_columns, 128 * consumers>(*this, first, end, all_consumers_barrier); };
    }

  private:
    // It takes the producer's warps that read the tiles, those that fill a stage of Q, and those that fill one of K or V.
    void init_with(u32 following_warps, u32 query_warps, u32 cache_warps) const {
        tiles.barriers.init(consumer_warps + following_warps);
        queries.barriers.init(consumer_warps, query_warps);
        keys.barriers.init(consumer_warps, cache_warps);
        values.barriers.init(consumer_warps, cache_warps);
    }
};

// One warp's work on a tile, and on the tiles that it overlaps with that one.
class Consumer {
    const Params& params;
    Shared& shared;
    MaskPipeline& mask_pipeline;
    const int warp;
    QueryRows rows;
    StagedMask mask;
    PingPong ping_pong;
    HeldQueries<Config::held_query_steps> held_queries;
    Weights weights;
    // Whether the tile has a step after the one that `weights` belong to. Its K has then arrived.
    bool has_next_step;

    INLINE void scores_to_weights(Scores& scores) {
        pin(scores.values);
        shared.keys.release();
        if constexpr (Config::stages_mask) {
            rows.update(scores, params, [&]() INLINE { mask.apply_rules(scores, params, rows, mask_pipeline); });
        } else {
            rows.update(scores, params);
        }
    }

    INLINE void await_next_step() { has_next_step = !Config::single_pass && rows.await_next_keys(params, shared); }

    INLINE void round_weights(const Scores& scores) {
        scores.round_into<ValueFactor>(weights);
        pin(weights);
    }

    INLINE void start_own_scores(Scores& scores) { start_scores(scores, shared, ping_pong.consumer, held_queries); }

    INLINE void start_own_output(Output& out) {
        shared.values.wait_full();
        start_output(out, shared.values.stage(), in_registers(weights));
    }

    INLINE void finish_output(Output& out) {
        wgmma_wait<0>();
        pin(out.values);
        shared.values.release();
    }

    // Computes the weights of the tile's first step, if it has one.
    INLINE bool start_tile() {
        shared.queries.wait_full();
        held_queries.load(shared.queries.stage(), warp);
        if (!rows.await_next_keys(params, shared)) return false;
        Scores scores;
        start_own_scores(scores);
        wgmma_wait<0>();
        scores_to_weights(scores);
        clear_past_end(params.work, *rows.tile, rows.keys.first_key(), shared.value_clearer());
        round_weights(scores);
        await_next_step();
        return true;
    }

    // Takes all further steps, but for the last one's PV.
    INLINE void run_main_loop(Scores& scores, Output& out) {
        pin(out.values);
        NO_UNROLL
        while (has_next_step) {
            ping_pong.wait();
            if constexpr (Config::overlap_softmax) {
                start_own_scores(scores);
                start_own_output(out);  // Already fenced.
                ping_pong.pass();
                wgmma_wait<1>();
                scores_to_weights(scores);
                pin(scores.values);
                // The branch in here also keeps ptxas from hoisting the wait for PV above the softmax.
                await_next_step();
                finish_output(out);
            } else {
                // The weights and the scores are never live together, which leaves registers for a wider tile.
                start_own_output(out);
                finish_output(out);
                start_own_scores(scores);  // Already fenced.
                ping_pong.pass();
                wgmma_wait<0>();
                scores_to_weights(scores);
                await_next_step();
            }
            rows.softmax.rescale(out);
            round_weights(scores);
            pin(out.values);
        }
    }

    // Returns the block's next tile if this consumer has scores to compute in it. Its Q and its first K have then arrived.
    INLINE const Tile* await_tile_to_overlap() const {
        const Tile* next = shared.await_tile(shared.tiles.next());
        if (!next || !has_rows(*next, ping_pong.consumer) || uniform(next->steps.count()) == 0) return nullptr;
        shared.queries.wait_full();
        shared.keys.wait_full();
        return next;
    }

    // Finishes the tile's last PV. Meanwhile it calls `finish_softmax`, and computes the first weights of `next`.
    template <class FinishSoftmax>
    INLINE void overlap_with(const Tile& next, Scores& scores, Output& out, FinishSoftmax finish_softmax) {
        start_own_scores(scores);
        start_own_output(out);  // Already fenced.
        ping_pong.pass();
        finish_softmax();
        rows = QueryRows(params, next, 16 * warp);
        ping_pong = PingPong::in(next, ping_pong.consumer);
        rows.advance(params);
        const int first_key = rows.keys.first_key();
        wgmma_wait<1>();
        scores_to_weights(scores);
        pin(scores.values);
        await_next_step();
        finish_output(out);
        clear_past_end(params.work, next, first_key, shared.value_clearer());
        round_weights(scores);
    }

    // Finishes the tile whose first step `start_tile` or `overlap_with` has taken. Returns whether it has started another.
    INLINE bool finish_tile(bool has_steps) {
        const Tile& tile = *rows.tile;
        Scores scores;
        Output out;
        if (!Config::single_pass) out = {};
        float lse[2], normalisers[2];
        const auto finish_softmax = [&]() INLINE {
            rows.finish(params, lse);
            rows.softmax.copy_corrections(normalisers);
        };
        const Tile* next = nullptr;
        if (has_steps && !Config::single_pass) run_main_loop(scores, out);
        if (!Config::output_in_queries) shared.queries.release();
        if (has_steps) {
            clear_before_first(params.work, tile, rows.keys.last_first_key(), shared.value_clearer());
            // Every consumer takes this turn, whether or not it has work in the next tile.
            if constexpr (Config::overlap_tiles) {
                next = await_tile_to_overlap();
                ping_pong.wait();
            }
            if (next) {
                overlap_with(*next, scores, out, finish_softmax);
            } else {
                start_own_output(out);
                if (Config::overlap_tiles) ping_pong.pass();
                finish_softmax();
                finish_output(out);
            }
            out.scale_rows(normalisers);
        } else {
            out = {};
            finish_softmax();
        }
        if (shared.tile_is_spoiled()) spoil_rows(out, lse);
        store_rows(params, tile, 16 * warp, out, lse, shared.staging(warp));
        if constexpr (Config::output_in_queries) {
            // The next Q comes by TMA, which must not overtake these accesses.
            fence_async_proxy();
            __syncwarp();  // Spare barrier: the accesses are ordered already, but this puts each lane's fence first too.
            shared.queries.release();
        }
        return next;
    }

  public:
    INLINE Consumer(const Params& params, Shared& shared, MaskPipeline& mask_pipeline, const Tile& tile, int warp)
        : params(params), shared(shared), mask_pipeline(mask_pipeline), warp(warp), rows(params, tile, 16 * warp),
          mask(params, tile, warp), ping_pong(PingPong::in(tile, warp / 4)) {}

    // The caller releases the last tile.
    INLINE void run() {
        const bool has_steps = start_tile();
        NO_UNROLL
        while (finish_tile(has_steps)) {
            shared.release_tile();  // Spare barrier: without `lse`, the stores have just synchronised the warp.
        }
    }
};

INLINE inline void produce(const Sm90Params& all, Shared& shared, int warp) {
    const Params& params = all.common;
    if constexpr (Config::gathers) {
        gather_tiles<Config::head_dim, 0, Config::value_columns>(params, shared, warp, params.v, Config::value_dim, [](const auto&...) {});
    } else if constexpr (Config::widens) {
        if (warp > 0) return widen_tiles(params.work, shared, shared.loaded, warp - 1);
        load_whole_steps<Config::head_dim, 0, Config::value_columns>(all, shared, warp, shared.loaded, shared.loaded);
    } else if (warp < Config::loading_warps) {
        load_whole_steps<Config::head_dim, 0, Config::value_columns>(all, shared, warp, shared.keys, shared.values);
    } else if (Config::stages_mask && warp < Config::loading_warps + masking_warps) {
        const int consumer = warp - Config::loading_warps;
        MaskPipeline pipeline = mask_pipeline_of(consumer);
        shared.follow_tiles([&](const Tile& tile) INLINE {
            if (has_rows(tile, consumer)) stage_mask(params, pipeline, tile, consumer);
        });
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90(const __grid_constant__ Sm90Params all) {
    const auto consume = [&](Shared& shared, int warp) INLINE {
        MaskPipeline mask_pipeline = mask_pipeline_of(warp / 4);
        const auto compute = [&](const Tile& tile) INLINE { Consumer(all.common, shared, mask_pipeline, tile, warp).run(); };
        consume_in_turn(all.common, shared, warp, compute);
    };
    specialise_warps<Shared>(all, [&](Shared& shared, int warp) INLINE { produce(all, shared, warp); }, consume);
}
