// Fills the stages of `matmul_sm90.cu`.
#pragma once
#include "matmul/copier.cuh"
#include "matmul_sm90/layout.cuh"

// One warp walks a job's stored blocks, and points TMA at them and at the rows that they meet.
INLINE inline void produce(const Sm90Params& all, const Stages& pipeline, StageCursor& at, const Tile& tile) {
    // A coordinate outside both tensors, which gives zeros.
    constexpr int nowhere = 1 << 30;
    // Each lane fetches one step, so that the latency is paid once in 32.
    Step fetched;
    NO_UNROLL
    for (int first = 0; first < tile.steps(); first += stage_steps) {
        if (first % 32 == 0) {
            fetched = load_step(all.common, tile.job.first_step + min(first + lane_index(), tile.steps() - 1));
        }
        Step steps[stage_steps];
        UNROLL
        for (int slot = 0; slot < stage_steps; ++slot) {
            steps[slot].index[0] = __shfl_sync(all_lanes, fetched.index[0], first + slot);
            steps[slot].index[1] = __shfl_sync(all_lanes, fetched.index[1], first + slot);
        }
        const auto fill = [&](int k, bool tail) INLINE {
            const u32 bytes = Boxes<0>::loaded_bytes(tail) + Boxes<1>::loaded_bytes(tail);
            pipeline.fill(at, bytes, [&](u32 stage, MBarrier done) INLINE {
                UNROLL
                for (int slot = 0; slot < stage_steps; ++slot) {
                    const int from = slot == 0 || first + slot < tile.steps() ? k : nowhere;
                    const u32 base = shared_base() + stage * stage_bytes;
                    const Step step = steps[slot];
                    Boxes<0>::load(all, tile, base + slot * Boxes<0>::slot_bytes, done, step.index[0], from, tail);
                    Boxes<1>::load(all, tile, base + slot * Boxes<1>::slot_bytes, done, step.index[1], from, tail);
                }
            });
        };
        NO_UNROLL
        for (int box = 0; box < whole_boxes(tile); ++box) fill(box * box_depth, false);
        if (tail_depth > 0) fill(Config::depth - tail_depth, true);
    }
}

// TMA cannot gather, so a whole warpgroup copies the tokens by cp.async, and its first warp has TMA load the weights.
struct Gatherer {
    static constexpr int warps = 4;
    // A warp arrives at a stage's full barrier this many stages late, so that it need not wait for its copies. The
    // consumers hold two stages, so a longer lag would deadlock.
    static constexpr int lag = Config::stages - 2 < 4 ? Config::stages - 2 : 4;

    const Sm90Params& all;
    const Stages& pipeline;
    StageCursor at;
    StageCursor published;
    int unpublished = 0;

    INLINE void produce(const Tile& tile, int thread) {
        Tokens tokens(all.common, tile, thread);
        const bool loads_weights = uniform(thread) == 0;
        if (tokens.has_whole_pieces(tile.inner)) {
            fill_stages<Pieces::whole>(tile, tokens, loads_weights);
        } else {
            fill_stages<Pieces::ragged>(tile, tokens, loads_weights);
        }
    }

    INLINE void finish() {
        wait_for_groups<0>();
        NO_UNROLL
        while (unpublished > 0) publish();
    }

  private:
    using Tokens = Copier<token_side, 32 * warps>;

    template <Pieces Kind> INLINE void fill_stages(const Tile& tile, Tokens& tokens, bool loads_weights) {
        const int stages = stage_count(tile);
        NO_UNROLL
        for (int stage = 0; stage < stages; ++stage) {
            const u32 base = shared_base() + at.stage * stage_bytes;
            pipeline.wait_empty(at);
            if (loads_weights && elect_one()) {
                pipeline.full(at).arrive_expecting(Boxes<weight_side>::loaded_bytes(false));
                Boxes<weight_side>::load(all, tile, base, pipeline.full(at), 0, 64 * stage, false);
            }
            tokens.copy_stage<Kind>(stage, tile.inner, base + Boxes<token_side>::at);
            commit_copies();
            at.advance();
            if (++unpublished > lag) {
                wait_for_groups<lag>();
                publish();
            }
        }
    }

    INLINE void publish() {
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) pipeline.full(published).arrive();
        published.advance();
        --unpublished;
    }
};
