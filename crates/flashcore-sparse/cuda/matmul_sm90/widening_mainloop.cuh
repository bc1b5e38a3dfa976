// The mainloop of `matmul_sm90.cu` for quantized weights, which are wgmma's A operand and come from registers.
//
// A stage's products form an even number of wgmma groups, which alternate between two sets of A registers. So a consumer
// widens one group's weights while the last group runs. Where the scales apply to partial sums, it then waits for that
// group and adds its sums to the totals, while the other consumer has the tensor cores.
#pragma once
#include "matmul/widener.cuh"
#include "matmul_sm90/layout.cuh"

template <int Fragments, int Count>
INLINE inline void widening_mainloop(float (&sums)[Fragments][Count], const Params& params, const Stages& pipeline,
                                     StageCursor& at, const Tile& tile, int first_line) {
    constexpr int most_steps = scales_partial_sums ? scale_steps : 4;
    constexpr int group_steps = most_steps < 2 * Fragments ? most_steps : 2 * Fragments;
    constexpr int fragment_groups = 4 / group_steps;
    constexpr int groups = Fragments * fragment_groups;

    const int stages = kept(stage_count(tile));
    if (stages == 0) return;
    Widener<Fragments> weights(params, tile, first_line);
    u32 widened[2][group_steps][4] = {};
    float partial[Count] = {};
    float2 partial_scales = {};
    const auto finish_partial = [&](int fragment) INLINE {
        wgmma_wait<0>();
        pin(partial);
        add_scaled(sums[fragment], partial, partial_scales);
        pin(sums[fragment]);
    };
    // A stage is released one group late, so that the tensor cores always have the next products queued.
    StageCursor in_use = at;
    const auto release = [&]() INLINE {
        // One lane releases what all have read.
        __syncwarp();
        pipeline.release(in_use);
    };

    pin_all(sums);
    NO_UNROLL
    for (int stage = 0; stage < stages; ++stage) {
        const u32 base = shared_base() + at.stage * stage_bytes;
        const auto right = Boxes<1>::describe_stage(base, 0);
        weights.start_stage(stage);
        pipeline.wait_full(at);
        UNROLL
        for (int group = 0; group < groups; ++group) {
            const int fragment = group / fragment_groups;
            const int first_step = group % fragment_groups * group_steps;
            auto& left = widened[group % 2];
            weights.load(left, base, fragment, first_step);
            pin(left);
            const bool starts_partial = scales_partial_sums && first_step % scale_steps == 0;
            if (starts_partial) {
                const float2 scales = weights.scales_of_sums(fragment, first_step);
                // Its branch keeps ptxas from hoisting the wait for the last group above the widening.
                pipeline.wait_full(at);  // Spare wait: the stage is already full.
                finish_partial((group + groups - 1) % groups / fragment_groups);
                partial_scales = scales;
            }
            wgmma_fence();
            UNROLL
            for (int step = 0; step < group_steps; ++step) {
                Wgmma<Element, 2 * Count>::issue(scales_partial_sums ? partial : sums[fragment], left[step],
                                                 right + Boxes<1>::step_offset(first_step + step),
                                                 step > 0 || !starts_partial);
            }
            wgmma_commit();
            if (!starts_partial) wgmma_wait<1>();
            // Up to here the last group was reading its registers.
            pin(widened[1 - group % 2]);
            if (group == 0 && stage > 0) release();
        }
        at.advance();
    }
    if (scales_partial_sums) {
        finish_partial(Fragments - 1);
    } else {
        wgmma_wait<0>();
    }
    pin(widened[1]);
    pin_all(sums);
    release();
}
