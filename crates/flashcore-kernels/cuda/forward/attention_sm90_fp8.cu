// Hopper attention with both products in E4M3. It follows FlashAttention-3's FP8 kernel (Shah et al., 2024, arXiv 2407.08608,
// section 3.3), with two-level accumulation added. For each step j over a tile of keys:
//
//     S = Q K_j^T                         P = round_to_e4m3(2^8 exp(S - m')), where m' is the step's own row maximum
//     B = P V_j, on the tensor cores      O = exp(m - m') O + B, in f32 registers
//
// The tensor cores keep only 14 bits of an 8-bit product's running sum, so over a long context that sum would lose its later
// keys. Each step's B therefore starts from zero, and joins O in the multiply-add that rescales O anyway.
//
// Warp roles. Two consumer warpgroups each compute 64 query rows. The producer's first warp runs the tile scheduler and loads
// Q, K and V by TMA, and its other three warps transpose V (`transpose.cuh`).
//
// Pipeline. K, the loaded V and the transposed V each have two or three stages. The consumers ping-pong, and each overlaps its
// softmax with PV, as in `attention_sm90.cu`. To save registers for a longer step, B may take the columns in two bands:
//
//     tensor cores   | B(j), band 0 | QK(j+1)      | B(j), band 1 |
//     consumer       |              | O += band 0  | softmax(j+1) | O += band 1
#include "forward/sm90/pingpong.cuh"
#include "forward/sm90/producer.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/sm90/transpose.cuh"

constexpr int band_columns = Config::band_columns;
constexpr int bands = Config::value_columns / band_columns;
static_assert(bands <= 2 || !Config::overlap_softmax);

struct Shared : Pipelines {
    // V as TMA loads it. The pipeline of values holds it transposed.
    StagedPipeline<Config::loaded_stages> loaded{Config::loaded_at, Config::loaded_bytes, Config::loaded_barriers_at,
                                                 "pipeline of loaded values"};

    void init_barriers() const {
        tiles.barriers.init(consumer_warps + transposing_warps);
        queries.barriers.init(consumer_warps);
        keys.barriers.init(consumer_warps);
        loaded.barriers.init(transposing_warps);
        values.barriers.init(consumer_warps, transposing_warps);
    }

    // The transposing warps have cleared the unseen keys already.
    auto value_clearer() const {
        return [](int, int) {};
    }
};

// The A operand of PV, with the keys in the order of `transpose.cuh`.
INLINE inline void round_weights(const Scores& scores, u32 (&weights)[tile_keys / 32][4]) {
    UNROLL
    for (int word = 0; word < tile_keys / 8; ++word) {
        const auto own = [&](int at) INLINE { return scores.in_row(word % 2, word / 2 * 4 + at); };
        weights[word / 4][word % 4] = pack_four<e4m3>(own(0), own(1), own(2), own(3));
    }
    pin(weights);
}

INLINE inline void compute_tile(const Params& params, Shared& shared, const Tile& tile, int warp) {
    const PingPong ping_pong = PingPong::in(tile, warp / 4);
    QueryRows rows(params, tile, 16 * warp);
    Scores scores;
    Output out = {};
    Fragment<band_columns> band;
    u32 weights[tile_keys / 32][4];
    // What the output is multiplied by before the step that `weights` belong to joins it.
    float corrections[2];

    const auto scores_to_weights = [&]() INLINE {
        pin(scores.values);
        shared.keys.release();
        rows.update(scores, params);
    };
    const auto keep_weights = [&]() INLINE {
        round_weights(scores, weights);
        rows.softmax.copy_corrections(corrections);
    };
    const auto start_band = [&](int number) INLINE {
        const auto v = describe<Major::K>(shared.values.stage() + number * band_columns * 128);
        if (number == 0) shared.values.wait_full();
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 32; ++step) {
            const u32 offset = step / 4 * Config::value_columns * 128 + step % 4 * 32;
            Wgmma<e4m3, band_columns>::issue(band.values, weights[step], v + offset, step > 0);
        }
        wgmma_commit();
    };
    // The band's product must have been waited for.
    const auto add_band = [&](int number) INLINE {
        pin(band.values);
        if (number == bands - 1) shared.values.release();
        UNROLL
        for (int at = 0; at < band.count; ++at) {
            float& sum = out.values[number * band.count + at];
            sum = fmaf(sum, corrections[at / 2 % 2], band.values[at]);
        }
        pin(out.values);
    };
    const auto add_all_bands = [&]() INLINE {
        UNROLL
        for (int number = 0; number < bands; ++number) {
            start_band(number);
            wgmma_wait<0>();
            add_band(number);
        }
    };

    shared.queries.wait_full();
    const bool has_steps = rows.await_next_keys(params, shared);
    if (has_steps) {
        start_scores(scores, shared, ping_pong.consumer);
        wgmma_wait<0>();
        scores_to_weights();
        keep_weights();
        NO_UNROLL
        for (bool more = rows.await_next_keys(params, shared); more;) {
            ping_pong.wait();
            if constexpr (Config::overlap_softmax) {
                if (bands == 2) start_band(0);
                start_scores(scores, shared, ping_pong.consumer);  // Already fenced.
                if constexpr (bands == 2) {
                    wgmma_wait<1>();
                    add_band(0);
                }
                start_band(bands - 1);  // Already fenced.
                ping_pong.pass();
                wgmma_wait<1>();
                scores_to_weights();
                pin(scores.values);
                more = rows.await_next_keys(params, shared);
                wgmma_wait<0>();
                add_band(bands - 1);
            } else {
                add_all_bands();
                start_scores(scores, shared, ping_pong.consumer);  // Already fenced.
                ping_pong.pass();
                wgmma_wait<0>();
                scores_to_weights();
                more = rows.await_next_keys(params, shared);
            }
            keep_weights();
        }
    }
    shared.queries.release();
    if (has_steps) add_all_bands();
    float lse[2];
    rows.finish(params, lse);
    rows.softmax.rescale(out);
    if (shared.tile_is_spoiled()) spoil_rows(out, lse);
    store_rows(params, tile, rows.first_row, out, lse, shared_base() + Config::staging_at + warp * staging_bytes);
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_sm90_fp8(const __grid_constant__ Sm90Params all) {
    const auto produce = [&](Shared& shared, int warp) INLINE {
        if (warp > 0) return transpose_tiles(all.common.work, shared, shared.loaded, warp - 1);
        load_whole_steps<Config::head_dim, 0, Config::value_columns>(all, shared, warp, shared.keys, shared.loaded);
    };
    const auto consume = [&](Shared& shared, int warp) INLINE {
        consume_in_turn(all.common, shared, warp, [&](const Tile& tile) INLINE { compute_tile(all.common, shared, tile, warp); });
    };
    specialise_warps<Shared>(all, produce, consume);
}
