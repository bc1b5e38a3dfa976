// What consumers of 64 rows each do alike, whatever their products' type: they take tiles, and turns on the tensor cores.
#pragma once
#include "flashcore/wgmma.cuh"
#include "forward/combine.cuh"
#include "forward/sm90/shared.cuh"
#include "forward/softmax.cuh"

// Named barriers: 0 is the block's, then one for the consumers together and one for each consumer's turn.
constexpr int clearing_barrier = 1;
constexpr int first_turn_barrier = 2;

// Passes the tensor cores round the consumers.
struct PingPong {
    int consumer;
    // In a tile that leaves a consumer idle, the others do not wait for it.
    bool are_taken;

    void wait() const {
        if (Config::take_turns && are_taken) named_barrier_sync<256>(first_turn_barrier + consumer);
    }

    void pass() const {
        const int next = consumer + 1 == consumers ? 0 : consumer + 1;
        if (Config::take_turns && are_taken) named_barrier_arrive<256>(first_turn_barrier + next);
    }
};

// By all consumers: zeroes the rows from `first` to `end` of the next stage of V, as a weight of zero does not stop a NaN.
INLINE inline void clear_values(Shared& shared, int first, int end) {
    shared.values.wait_full(shared.value_at);
    NO_UNROLL
    for (u32 at = 128 * first + 16 * threadIdx.x; at < 128 * end; at += 16 * 128 * consumers) {
        UNROLL
        for (int chunk = 0; chunk < value_chunks; ++chunk) {
            store_shared_piece(shared.value(shared.value_at.stage) + chunk * key_chunk_bytes + at, {0, 0, 0, 0});
        }
    }
    fence_async_proxy();
    named_barrier_sync<128 * consumers>(clearing_barrier);
}

// Only a tile's first step can reach past the keys that its sequence sees, and only its last can start before them. Warps
// that transpose V see to both themselves.
INLINE inline void clear_values_past_end(const Work& work, Shared& shared, const Tile& tile, int first_key) {
    const int end = work.window.keys_seen(tile.sequence).end - first_key;
    if (loads_keys_past_end && !transposes_values && end < tile_keys) clear_values(shared, end, tile_keys);
}

INLINE inline void clear_values_before_first(const Work& work, Shared& shared, const Tile& tile, int first_key) {
    const int first = work.window.keys_seen(tile.sequence).first - first_key;
    if (loads_keys_before_first && !transposes_values && first > 0) clear_values(shared, 0, first);
}

// A consumer with no rows, as in a decoding sequence among long ones, leaves the tensor cores to the others.
INLINE inline void let_tile_pass(const Work& work, Shared& shared, const Tile& tile) {
    KeyTiles keys(work, tile);
    if (!keys.advance(work, tile)) return;
    shared.queries.wait_full(shared.query_at);
    shared.queries.release(shared.query_at);
    NO_UNROLL
    do {
        shared.keys.wait_full(shared.key_at);
        shared.keys.release(shared.key_at);
        clear_values_past_end(work, shared, tile, keys.first_key());
        clear_values_before_first(work, shared, tile, keys.first_key());
        shared.values.wait_full(shared.value_at);
        shared.values.release(shared.value_at);
    } while (keys.advance(work, tile));
}

// Starts QK^T for a consumer's rows, on the stages that its cursors are at.
INLINE inline void start_scores(Scores& scores, const Shared& shared, int consumer) {
    const auto q = describe<Major::K>(shared.query(shared.query_at.stage) + consumer * 64 * 128);
    const auto k = describe<Major::K>(shared.key(shared.key_at.stage));
    wgmma_fence();
    UNROLL
    for (int step = 0; 32 * step < Config::head_dim * sizeof(KeyFactor); ++step) {
        const u32 chunk = step / 4;
        const u32 within = step % 4 * 32;
        Wgmma<KeyFactor, tile_keys>::issue<Config::negative_scale ? -1 : 1>(
            scores.values, q + (chunk * query_chunk_bytes + within), k + (chunk * key_chunk_bytes + within), step > 0);
    }
    wgmma_commit();
}

template <auto ComputeTile> INLINE inline void consume(const Params& params, Shared& shared, int warp) {
    const int consumer = warp / 4;
    const PingPong all_turns{consumer, true};
    if (consumer == consumers - 1) all_turns.pass();
    NO_UNROLL
    while (const Tile* tile = shared.await_tile()) {
        const int rows = consumers > 1 ? uniform(tile->rows()) : Config::tile_rows;
        if (rows > 64 * consumer) {
            ComputeTile(params, shared, *tile, warp, {consumer, rows > 64 * (consumers - 1)});
        } else {
            let_tile_pass(params.work, shared, *tile);
        }
        combine_if_last<consumer_warps>(params.work.stream_k, params.results, *tile, warp, [] { named_barrier_sync<128 * consumers>(clearing_barrier); });
        shared.release_tile();
    }
    if (consumer == 0) all_turns.wait();
}
