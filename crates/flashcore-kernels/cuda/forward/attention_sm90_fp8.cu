// Hopper attention with both products in 8 bits. One warp loads by TMA, and three transpose V.
//
// Tensor cores add such products with 14 bits, so over a long context a running sum would lose its later keys. Here each
// step's PV starts from nothing, and joins the output in real f32 arithmetic: in the multiply-add that rescales the
// output anyway.
#include "forward/sm90/producer.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/sm90/transposer.cuh"
#include "forward/sm90/pingpong.cuh"

// Where registers are short, PV takes the columns a band at a time.
constexpr int band_columns = Config::band_columns;
constexpr int bands = Config::value_columns / band_columns;
static_assert(bands == 1 || !Config::overlap_softmax);

// The A operand of PV, with the keys in the order of `transposer.cuh`.
INLINE inline void round_weights(const Scores& scores, u32 (&weights)[tile_keys / 32][4]) {
    UNROLL
    for (int word = 0; word < tile_keys / 8; ++word) {
        const auto own = [&](int at) INLINE { return scores.in_row(word % 2, word / 2 * 4 + at); };
        weights[word / 4][word % 4] = pack_four<e4m3>(own(0), own(1), own(2), own(3));
    }
    pin(weights);
}

INLINE inline void compute_tile(const Params& params, Shared& shared, const Tile& tile, int warp, const PingPong& turns) {
    const int first_row = 16 * warp;
    Scores scores;
    Output out = {};
    Fragment<band_columns> band;
    u32 weights[tile_keys / 32][4];
    // What the output is multiplied by before the step that `weights` belong to joins it.
    float corrections[2];
    float lse[2];
    Softmax softmax(params.scoring, tile, first_row);
    KeyTiles keys(params.work, tile);

    const auto scores_to_weights = [&]() INLINE {
        pin(scores.values);
        shared.keys.release(shared.key_at);
        softmax.orient(scores);
        apply_rules(scores, params, tile, keys, first_row);
        softmax.update(scores);
    };
    const auto keep_weights = [&]() INLINE {
        round_weights(scores, weights);
        softmax.copy_corrections(corrections);
    };
    const auto start_band = [&](int number) INLINE {
        const auto v = describe<Major::K>(shared.value(shared.value_at.stage) + number * band_columns * 128);
        if (number == 0) shared.values.wait_full(shared.value_at);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 32; ++step) {
            const u32 offset = step / 4 * Config::value_columns * 128 + step % 4 * 32;
            Wgmma<e4m3, band_columns>::issue(band.values, weights[step], v + offset, step > 0);
        }
        wgmma_commit();
    };
    const auto finish_band = [&](int number) INLINE {
        wgmma_wait<0>();
        pin(band.values);
        if (number == bands - 1) shared.values.release(shared.value_at);
        UNROLL
        for (int at = 0; at < band.count; ++at) {
            float& sum = out.values[number * band.count + at];
            sum = fmaf(sum, corrections[at / 2 % 2], band.values[at]);
        }
    };
    const auto add_all_bands = [&]() INLINE {
        UNROLL
        for (int number = 0; number < bands; ++number) {
            start_band(number);
            finish_band(number);
        }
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
        keep_weights();
        NO_UNROLL
        for (bool more = await_next_keys(); more;) {
            turns.wait();
            if constexpr (Config::overlap_softmax) {
                start_scores(scores, shared, turns.consumer);
                start_band(0);  // Already fenced.
                turns.pass();
                wgmma_wait<1>();
                scores_to_weights();
                pin(scores.values);
                more = await_next_keys();
                finish_band(0);
            } else {
                add_all_bands();
                start_scores(scores, shared, turns.consumer);  // Already fenced.
                turns.pass();
                wgmma_wait<0>();
                scores_to_weights();
                more = await_next_keys();
            }
            keep_weights();
        }
        shared.queries.release(shared.query_at);
        add_all_bands();
    }
    softmax.finish(params.scoring, tile, first_row, lse);
    softmax.rescale(out);
    if (shared.tile_is_spoiled()) spoil_rows(out, lse);
    store_rows(params, tile, first_row, out, lse, shared.staging(warp));
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_sm90_fp8(const __grid_constant__ Sm90Params all) {
    const auto producer = [&](Shared& shared, int warp) INLINE {
        if (warp == 0) {
            produce(all, shared);
        } else {
            transpose_values(all.common.work, shared, warp - 1);
        }
    };
    take_roles(all, producer, [&](Shared& shared, int warp) INLINE { consume<compute_tile>(all.common, shared, warp); });
}
