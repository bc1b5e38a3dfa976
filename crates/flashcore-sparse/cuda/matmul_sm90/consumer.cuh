// Multiplies the stages of `matmul_sm90.cu`, and stores the tiles.
#pragma once
#include "matmul/warp_sums.cuh"
#include "matmul_sm90/widening_mainloop.cuh"

struct Consumer {
    // Each warp has this many accumulator fragments of 16 rows.
    static constexpr int fragments = Config::tile_rows / (16 * warps_of_a_tile);
    using Sums = float[fragments][Config::tile_columns / 2];

    const Sm90Params& all;
    const Stages& pipeline;
    int warp;
    StageCursor at;
    // The tiles that its block has had, and the staging buffer that is next.
    u32 tiles = 0;
    u32 buffer = 0;

    INLINE void take(const Tile& tile) {
        const bool is_own_tile = !Config::pingpong || tiles % 2 == warp / 4;
        if (is_own_tile) {
            Sums sums = {};
            const int first_row = 16 * (warp % warps_of_a_tile);
            if constexpr (Config::quantized) {
                widening_mainloop(sums, all.common, pipeline, at, tile, first_row);
            } else {
                mainloop(sums, tile);
            }
            finish_fragments(all.common, tile, sums, first_row, 16 * warps_of_a_tile, 0, [&](auto& rows) INLINE { store(rows); });
        } else {
            const u32 stages_on = at.stage + stage_count(tile);
            at = {stages_on % Config::stages, at.parity ^ stages_on / Config::stages % 2};
        }
        ++tiles;
    }

    INLINE void finish() {
        if (Config::staging_buffers > 0 && lane_index() == 0) wait_for_stores<0>();
    }

  private:
    // Both operands come from shared memory.
    INLINE void mainloop(Sums& sums, const Tile& tile) {
        // A stage is released one stage late, so that the tensor cores always have the next products queued.
        StageCursor in_use = at;
        bool has_started = false;
        const auto multiply = [&](auto depth, int terms_left) INLINE {
            const u32 stage = shared_base() + at.stage * stage_bytes;
            const auto left = Boxes<0>::describe_stage(stage, warp % warps_of_a_tile / 4 * 64);
            const auto right = Boxes<1>::describe_stage(stage, 0);
            pipeline.wait_full(at);
            if (Config::inner_groups && terms_left < 64) clear_next_group(stage, terms_left);
            wgmma_fence();
            UNROLL
            for (int step = 0; step < depth.value / 16; ++step) {
                UNROLL
                for (int fragment = 0; fragment < fragments; ++fragment) {
                    const auto rows = left + (128 * box_depth * fragment + Boxes<0>::step_offset(step));
                    const auto columns = right + Boxes<1>::step_offset(step);
                    Wgmma<Element, Config::tile_columns>::issue(sums[fragment], rows, columns, true);
                }
            }
            wgmma_commit();
            at.advance();
            wgmma_wait<1>();
            if (has_started) pipeline.release(in_use);
            has_started = true;
        };
        pin_all(sums);
        // The block's first tile waits for the phase before the barrier's first, which counts as complete.
        if (Config::pingpong) pingpong_barrier(warp / 4).wait((tiles - 1) / 2 % 2, "ping-pong", "the other is done");
        NO_UNROLL
        for (int first = 0; first < tile.steps(); first += stage_steps) {
            NO_UNROLL
            for (int box = 0; box < whole_boxes(tile); ++box) multiply(Constant<64>(), tile.inner - 64 * box);
            if constexpr (tail_depth > 0) multiply(Constant<tail_depth>(), 64);  // Already fenced.
        }
        if (Config::pingpong && lane_index() == 0) pingpong_barrier(1 - warp / 4).arrive();
        wgmma_wait<0>();
        pin_all(sums);
        if (has_started) pipeline.release(in_use);
    }

    // TMA clips at the end of k and not of a group, so a group's last stage holds the start of the next. Both sides are
    // cleared, since either may hold NaN. They have a row for each k.
    INLINE void clear_next_group(u32 stage, int terms) const {
        constexpr int threads = 32 * warps_of_a_tile;
        NO_UNROLL
        for (int piece = 8 * terms + threadIdx.x % threads; piece < 8 * 64; piece += threads) {
            UNROLL
            for (u32 chunk = 0; chunk < stage_bytes; chunk += 64 * 128) {
                store_shared_piece(stage + chunk + 16 * piece, {});
            }
        }
        fence_async_proxy();
        named_barrier_sync<threads>(1 + warp / warps_of_a_tile);
    }

    template <class Rows> INLINE void store(Rows& rows) {
        if constexpr (Config::staging_buffers > 0) {
            if (all.out_has_map && map_ends_with(rows)) return store_by_tma(rows);
        }
        rows.store();
    }

    static constexpr int box_columns = 128 / sizeof(Output);

    // Whether TMA would write nothing outside the tile. It stops at the edge of the tensor, which is not that of a
    // sampled matrix or of a group, and it writes whole pieces of 16 bytes even where a row ends inside one.
    template <class Rows> INLINE static bool map_ends_with(const Rows& rows) {
        const int columns = min(rows.tile.size[1], Side<1>::outputs);
        const bool has_all_rows = rows.first_row + 16 <= rows.tile.size[0];
        const int unit = Config::sampled ? box_columns : 16 / sizeof(Output);
        return columns % unit == 0 && (has_all_rows || !(Config::sampled || Config::row_groups));
    }

    // With two buffers, TMA reads one while the warp writes the other.
    template <class Rows> INLINE void store_by_tma(const Rows& rows) {
        constexpr int buffers = Config::staging_buffers > 0 ? Config::staging_buffers : 1;
        const Tile& tile = rows.tile;
        UNROLL
        for (int chunk = 0; chunk < Side<1>::outputs / box_columns; ++chunk) {
            if (chunk * box_columns >= tile.size[1]) break;
            const u32 staging = shared_base() + Config::staging_at + (warp * buffers + buffer) * line_staging_bytes;
            buffer = (buffer + 1) % buffers;
            if (lane_index() == 0) wait_for_stores<buffers - 1>();
            __syncwarp();
            stage_rows<Output>(staging, rows.sums, chunk);
            fence_async_proxy();
            __syncwarp();
            if (lane_index() == 0) {
                const int column = tile.output_corner(1) + chunk * box_columns;
                const int row = tile.output_corner(0) + rows.first_row;
                all.out.store(staging, column, row, tile.job.plane, tile.batch * all.out_is_batched);
            }
        }
    }
};
