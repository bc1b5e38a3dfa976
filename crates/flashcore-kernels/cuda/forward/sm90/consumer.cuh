// What the consumers of all of Hopper's kernels share: the state of a warp's rows, and the two products of a step.
#pragma once
#include "flashcore/mma.cuh"
#include "flashcore/wgmma.cuh"
#include "forward/dropper.cuh"
#include "forward/sm90/pipelines.cuh"
#include "forward/softmax.cuh"

// A step's weights P, rounded to 16 bits, as the A operand of PV.
using Weights = u32[tile_keys / 16][4];

// A warp's 16 query rows of one work tile, and how far they have come through its keys.
struct QueryRows {
    const Tile* tile;
    int first_row;
    Softmax softmax;
    Dropper dropper;
    KeyTiles keys;

    INLINE QueryRows(const Params& params, const Tile& tile, int first_row)
        : tile(&tile), first_row(first_row), softmax(params.scoring, tile, first_row), dropper(params.scoring, tile, first_row),
          keys(params.work, tile) {}

    INLINE bool advance(const Params& params) { return keys.advance(params.work, *tile); }

    // Moves to the next step, if there is one, and waits for its stage of K.
    INLINE bool await_next_keys(const Params& params, const Pipelines& pipelines) {
        const bool more = advance(params);
        if (more) pipelines.keys.wait_full();
        return more;
    }

    // Turns a step's finished dot products into weights. `apply()` applies the rules to them.
    template <class ApplyRules> INLINE void update(Scores& scores, const Params& params, ApplyRules apply) {
        softmax.orient(scores);
        apply();
        softmax.update(scores);
        dropper.drop(scores, params.scoring, *tile, keys.first_key());
    }

    INLINE void update(Scores& scores, const Params& params) {
        update(scores, params, [&]() INLINE { apply_rules(scores, params, *tile, keys, first_row); });
    }

    INLINE void finish(const Params& params, float (&lse)[2]) { softmax.finish(params.scoring, *tile, first_row, lse); }
};

// The first `Steps` k-steps of a warp's rows of Q. `wgmma` takes those from registers, and so leaves shared memory's bandwidth
// to other warps.
template <int Steps> struct HeldQueries {
    u32 steps[Steps > 0 ? Steps : 1][4];

    INLINE void load(u32 queries, int warp) {
        if constexpr (Steps > 0) {
            const u32 lane_address = queries + swizzled(16 * warp + lane_index() % 16, lane_index() / 16);
            UNROLL
            for (int step = 0; step < Steps; ++step) load_matrices(steps[step], fragment_address<block_rows>(lane_address, 0, step));
            pin(steps);
            // One lane will free the stage that all lanes have read.
            __syncwarp();
        }
    }
};

// Issues the part of QK^T that covers the chunks from `first_chunk` to `end_chunk` of the head. `queries` is the address of
// the consumer's rows in Q's chunk 0, and `keys` is the address of K's chunk `first_chunk`.
template <int HeldSteps = 0>
INLINE inline void issue_scores(Scores& scores, u32 queries, u32 keys, int first_chunk, int end_chunk,
                                const HeldQueries<HeldSteps>& held = {}) {
    // Each `wgmma` takes 32 bytes of every row.
    constexpr int head_steps = ceil_div(Config::head_dim * sizeof(KeyFactor), 32);
    const auto k = describe<Major::K>(keys);
    // If Q's descriptor never changes, ptxas rebuilds it word by word for each `wgmma`. Derived from K's, it takes one addition.
    static_assert(Config::query_at < Config::key_at && Config::query_at < Config::value_at);
    const auto q = Config::query_stages == 1 || consumers == 1 ? k - (keys - queries) : describe<Major::K>(queries);
    // A wait for a stage is a branch, after which ptxas wants a fence even if no register has changed.
    wgmma_fence();
    UNROLL
    for (int step = 4 * first_chunk; step < 4 * end_chunk && step < head_steps; ++step) {
        const u32 chunk = step / 4;
        const u32 within = step % 4 * 32;
        const auto multiply = [&](const auto& left) INLINE {
            const auto right = k + ((chunk - first_chunk) * key_chunk_bytes + within);
            Wgmma<KeyFactor, tile_keys>::issue<Config::negative_scale ? -1 : 1>(scores.values, left, right, step > 0);
        };
        if (step < HeldSteps) {
            multiply(held.steps[step]);
        } else {
            multiply(q + (chunk * query_chunk_bytes + within));
        }
    }
}

// Starts O += PV in 16 bits, on the columns of V at `values`. `weights_of(step)` gives the weights of 16 keys, as registers
// or as a descriptor. A single pass has no earlier output to add to.
template <class WeightsOf> INLINE inline void start_output(Output& out, u32 values, WeightsOf weights_of) {
    const auto v = describe<Major::MN>(values, key_chunk_bytes);
    wgmma_fence();
    UNROLL
    for (int step = 0; step < tile_keys / 16; ++step) {
        Wgmma<ValueFactor, 2 * Output::count>::issue(out.values, weights_of(step), v + step * 16 * 128, step > 0 || !Config::single_pass);
    }
    wgmma_commit();
}

INLINE inline auto in_registers(const Weights& weights) {
    return [&](int step) INLINE -> const u32(&)[4] { return weights[step]; };
}
