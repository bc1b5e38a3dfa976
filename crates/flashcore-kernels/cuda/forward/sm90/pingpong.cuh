// Ping-pong scheduling, for consumers that each have their own 64 rows. They issue their products in turn, so that one
// consumer's softmax runs while another has the tensor cores (FlashAttention-3, section 3.1).
#pragma once
#include "forward/combine.cuh"
#include "forward/sm90/consumer.cuh"
#include "forward/sm90/unseen_keys.cuh"

// Named barriers: 0 is the block's, 1 is for all consumers, and then each consumer has one at which it waits for its turn.
constexpr int all_consumers_barrier = 1;
constexpr int first_ping_pong_barrier = 2;

struct PingPong {
    int consumer;
    // In a tile that leaves a consumer without rows, the others do not wait for their turns.
    bool is_active;

    INLINE static int rows_of(const Tile& tile) { return consumers > 1 ? uniform(tile.rows()) : Config::tile_rows; }

    INLINE static PingPong in(const Tile& tile, int consumer) { return {consumer, rows_of(tile) > consumer_rows * (consumers - 1)}; }

    void wait() const {
        if (Config::ping_pong && is_active) named_barrier_sync<256>(first_ping_pong_barrier + consumer);
    }

    void pass() const {
        const int next = consumer + 1 == consumers ? 0 : consumer + 1;
        if (Config::ping_pong && is_active) named_barrier_arrive<256>(first_ping_pong_barrier + next);
    }
};

INLINE inline bool has_rows(const Tile& tile, int consumer) { return PingPong::rows_of(tile) > consumer_rows * consumer; }

// Starts S = QK^T for a consumer's rows, on the stages that it is at.
template <int HeldSteps = 0>
INLINE inline void start_scores(Scores& scores, const Pipelines& pipelines, int consumer, const HeldQueries<HeldSteps>& held = {}) {
    const u32 queries = pipelines.queries.stage() + consumer * consumer_rows * 128;
    issue_scores(scores, queries, pipelines.keys.stage(), 0, chunks_of<KeyFactor>(Config::head_dim), held);
    wgmma_commit();
}

// A consumer with no rows, as in a decoding sequence among long prompts, only keeps the pipelines moving.
template <class Shared> INLINE inline void let_tile_pass(const Work& work, Shared& shared, const Tile& tile) {
    shared.queries.wait_full();  // Spare wait: in tiles that have steps, the waits below keep this warp from running ahead.
    shared.queries.release();
    NO_UNROLL
    for (KeyTiles keys(work, tile); keys.advance(work, tile);) {
        shared.keys.wait_full();  // Spare wait: where one warp loads all three, the waits for Q and V imply this one.
        shared.keys.release();
        clear_past_end(work, tile, keys.first_key(), shared.value_clearer());
        clear_before_first(work, tile, keys.first_key(), shared.value_clearer());
        shared.values.wait_full();
        shared.values.release();
    }
}

// Calls `compute` with each tile in which this warp's consumer has rows.
template <class Shared, class Compute> INLINE inline void consume_in_turn(const Params& params, Shared& shared, int warp, Compute compute) {
    const PingPong ping_pong{warp / 4, true};
    if (ping_pong.consumer == consumers - 1) ping_pong.pass();
    shared.follow_tiles([&](const Tile& tile) INLINE {
        if (has_rows(tile, ping_pong.consumer)) {
            compute(tile);
        } else {
            let_tile_pass(params.work, shared, tile);
        }
        const auto sync = [] { named_barrier_sync<128 * consumers>(all_consumers_barrier); };
        combine_if_last<consumer_warps>(params.work.stream_k, params.results, tile, warp, sync);
    });
    if (ping_pong.consumer == 0) ping_pong.wait();
}
