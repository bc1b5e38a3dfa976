// A warpgroup that computes 64 query rows of each tile.
//
// It starts the next step's QK^T and the last step's PV together, and computes the new softmax while PV runs. With
// several consumers, each waits its turn to start those products, so one's softmax hides behind another's.
#pragma once
#include "forward/dropper.cuh"
#include "forward/sm90/pingpong.cuh"

INLINE inline void compute_tile(const Params& params, Shared& shared, const Tile& tile, int warp, const PingPong& turns) {
    const int first_row = 16 * warp;
    Scores scores;
    Output out = {};
    u32 weights[tile_keys / 16][4];
    float lse[2];
    Softmax softmax(params.scoring, tile, first_row);
    const Dropper dropper(params.scoring, tile, first_row);
    KeyTiles keys(params.work, tile);

    const auto scores_to_weights = [&]() INLINE {
        pin(scores.values);
        shared.keys.release(shared.key_at);
        softmax.orient(scores);
        apply_rules(scores, params, tile, keys, first_row);
        softmax.update(scores);
        dropper.drop(scores, params.scoring, tile, keys.first_key());
    };
    const auto round_weights = [&]() INLINE {
        scores.round_into<ValueFactor>(weights);
        pin(weights);
        pin(out.values);
    };
    const auto start_output = [&]() INLINE {
        const auto v = describe<Major::MN>(shared.value(shared.value_at.stage), key_chunk_bytes);
        shared.values.wait_full(shared.value_at);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 16; ++step) {
            Wgmma<ValueFactor, Config::value_columns>::issue(out.values, weights[step], v + step * 16 * 128, true);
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
        start_scores(scores, shared, turns.consumer);
        wgmma_wait<0>();
        scores_to_weights();
        clear_values_past_end(params.work, shared, tile, keys.first_key());
        round_weights();
        NO_UNROLL
        for (bool more = !Config::single_pass && await_next_keys(); more;) {
            turns.wait();
            if constexpr (Config::overlap_softmax) {
                start_scores(scores, shared, turns.consumer);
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
                start_scores(scores, shared, turns.consumer);  // Already fenced.
                turns.pass();
                wgmma_wait<0>();
                scores_to_weights();
                more = await_next_keys();
            }
            softmax.rescale(out);
            round_weights();
        }
        shared.queries.release(shared.query_at);
        clear_values_before_first(params.work, shared, tile, keys.last_first_key());
        start_output();
        softmax.finish(params.scoring, tile, first_row, lse);
        finish_output();
        softmax.rescale(out);
    } else {
        softmax.finish(params.scoring, tile, first_row, lse);
    }
    if (shared.tile_is_spoiled()) spoil_rows(out, lse);
    store_rows(params, tile, first_row, out, lse, shared.staging(warp));
}
