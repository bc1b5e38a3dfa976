// A warpgroup that computes 64 query rows of each tile.
//
// It starts the next step's QK^T and the last step's PV together, and computes the new softmax while PV runs. With
// several consumers, each waits its turn to start those products, so one's softmax hides behind another's.
#pragma once
#include "flashcore/wgmma.cuh"
#include "forward/dropper.cuh"
#include "forward/sm90/shared.cuh"
#include "forward/softmax.cuh"

// Named barriers: 0 is the block's, then one for the consumers together and one for each consumer's turn.
constexpr int tail_barrier = 1;
constexpr int first_turn_barrier = 2;

// Passes the tensor cores round the consumers.
struct Turns {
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

// TMA clips at the tensor's edge, not the sequence's, and a weight of zero does not stop a NaN in V.
INLINE inline void clear_values_past_end(Shared& shared, int valid_keys) {
    if (!keys_are_ragged || valid_keys >= tile_keys) return;
    shared.values.wait_full(shared.value_at);
    NO_UNROLL
    for (u32 at = 128 * valid_keys + 16 * threadIdx.x; at < key_chunk_bytes; at += 16 * 128 * consumers) {
        UNROLL
        for (int chunk = 0; chunk < value_chunks; ++chunk) {
            store_shared_piece(shared.value(shared.value_at.stage) + chunk * key_chunk_bytes + at, {0, 0, 0, 0});
        }
    }
    fence_async_proxy();
    named_barrier_sync<128 * consumers>(tail_barrier);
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
        clear_values_past_end(shared, tile.sequence.keys - keys.first_key());
        shared.values.wait_full(shared.value_at);
        shared.values.release(shared.value_at);
    } while (keys.advance(work, tile));
}

INLINE inline void compute_tile(const Params& params, Shared& shared, const Tile& tile, int warp, const Turns& turns) {
    const int first_row = 16 * warp;
    Scores scores;
    Output out = {};
    u32 weights[tile_keys / 16][4];
    float lse[2];
    Softmax softmax(params.scoring);
    const Dropper dropper(params.scoring, tile, first_row);
    KeyTiles keys(params.work, tile);

    const auto start_scores = [&]() INLINE {
        const auto q = describe<Major::K>(shared.query(shared.query_at.stage) + turns.consumer * 64 * 128);
        const auto k = describe<Major::K>(shared.key(shared.key_at.stage));
        wgmma_fence();
        UNROLL
        for (int step = 0; 16 * step < Config::head_dim; ++step) {
            const u32 chunk = step / 4;
            const u32 within = step % 4 * 32;
            Wgmma<Element, tile_keys>::issue<Config::negative_scale ? -1 : 1>(
                scores.values, q + (chunk * query_chunk_bytes + within), k + (chunk * key_chunk_bytes + within), step > 0);
        }
        wgmma_commit();
    };
    const auto scores_to_weights = [&]() INLINE {
        pin(scores.values);
        shared.keys.release(shared.key_at);
        apply_rules(scores, params, tile, keys, first_row);
        softmax.absorb(scores);
        dropper.drop(scores, params.scoring, tile, keys.first_key());
    };
    const auto round_weights = [&]() INLINE {
        scores.round_into<Element>(weights);
        pin(weights);
        pin(out.values);
    };
    const auto start_output = [&]() INLINE {
        const auto v = describe<Major::MN>(shared.value(shared.value_at.stage), key_chunk_bytes);
        shared.values.wait_full(shared.value_at);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 16; ++step) {
            Wgmma<Element, Config::value_columns>::issue(out.values, weights[step], v + step * 16 * 128, true);
        }
        wgmma_commit();
    };
    const auto finish_output = [&]() INLINE {
        wgmma_wait<0>();
        pin(out.values);
        shared.values.release(shared.value_at);
    };
    const auto await_next_keys = [&]() INLINE {
        const bool more = keys.advance(params.work, tile);
        if (more) shared.keys.wait_full(shared.key_at);
        return more;
    };

    if (await_next_keys()) {
        shared.queries.wait_full(shared.query_at);
        start_scores();
        wgmma_wait<0>();
        scores_to_weights();
        clear_values_past_end(shared, tile.sequence.keys - keys.first_key());
        round_weights();
        NO_UNROLL
        for (bool more = !Config::single_pass && await_next_keys(); more;) {
            turns.wait();
            if constexpr (Config::overlap_softmax) {
                start_scores();
                start_output();  // Already fenced.
                turns.pass();
                wgmma_wait<1>();
                scores_to_weights();
                pin(scores.values);
                // The branch in here also keeps ptxas from hoisting the wait for PV above the softmax.
                more = await_next_keys();
                finish_output();
            } else {
                // The weights are dead before the scores are born, which leaves registers for a wider tile.
                start_output();
                finish_output();
                start_scores();  // Already fenced.
                turns.pass();
                wgmma_wait<0>();
                scores_to_weights();
                more = await_next_keys();
            }
            softmax.rescale(out);
            round_weights();
        }
        shared.queries.release(shared.query_at);
        start_output();
        softmax.finish(params.scoring, tile, first_row, lse);
        finish_output();
        softmax.rescale(out);
        if (is_paged && shared.handover().has_stray_page) spoil_rows(tile, out, lse);
    } else {
        softmax.finish(params.scoring, tile, first_row, lse);
    }
    store_rows(params, tile, first_row, out, lse, shared.staging(warp));
}

INLINE inline void consume(const Params& params, Shared& shared, int warp) {
    const int consumer = warp / 4;
    const Turns all_turns{consumer, true};
    if (consumer == consumers - 1) all_turns.pass();
    NO_UNROLL
    while (true) {
        shared.tiles.wait_full(shared.tile_at);
        const Tile& tile = shared.handover().tile;
        if (uniform(tile.sequence.index) < 0) break;
        const int rows = consumers > 1 ? uniform(tile.rows()) : Config::tile_rows;
        if (rows > 64 * consumer) {
            compute_tile(params, shared, tile, warp, {consumer, rows > 64 * (consumers - 1)});
        } else {
            let_tile_pass(params.work, shared, tile);
        }
        __syncwarp();
        shared.tiles.release(shared.tile_at);
    }
    if (consumer == 0) all_turns.wait();
}
