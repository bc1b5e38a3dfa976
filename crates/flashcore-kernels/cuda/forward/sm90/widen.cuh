// Three warps that widen an 8-bit cache for 16-bit products. TMA loads K and V as they are into a pipeline of their own, so
// later steps' copies are in flight while a step is widened.
#pragma once
#include "forward/row_tile.cuh"
#include "forward/sm90/producer.cuh"

constexpr int widening_warps = 3;

// Widens the next stage of `loaded` into the next stage of `widened`. The warps take groups of eight rows in turn, and
// each eight lanes take the same piece of those rows, which the swizzle spreads over all banks.
template <class Factor, int Columns, class Loaded, class Widened>
INLINE inline void widen_stage(Loaded& loaded, Widened& widened, int warp) {
    constexpr int chunks = chunks_of<Factor>(Columns);
    constexpr int row_groups = tile_keys / 8;
    constexpr int passes = ceil_div(row_groups, widening_warps);
    constexpr u32 pass_bytes = widening_warps * 8 * 128;
    const u32 row = 8 * warp + lane_index() % 8;
    const u32 from = loaded.stage() + swizzled(row, lane_index() / 8);
    const u32 to = widened.stage() + swizzled(row, lane_index() / 8 * 2);
    const auto has_pass = [&](int pass) { return (pass + 1) * widening_warps <= row_groups || pass * widening_warps + warp < row_groups; };
    // Each pass's loads are issued before the conversions of the pass before, which hides their latency.
    uint4 pieces[2][chunks];
    const auto load_pass = [&](int pass) INLINE {
        UNROLL
        for (int chunk = 0; chunk < chunks; ++chunk) {
            pieces[pass % 2][chunk] = load_shared_piece((from ^ chunk % 2 * 64) + chunk / 2 * key_chunk_bytes + pass * pass_bytes);
        }
    };
    loaded.wait_full();
    load_pass(0);
    widened.wait_empty();
    UNROLL
    for (int pass = 0; pass < passes; ++pass) {
        if (pass + 1 < passes && has_pass(pass + 1)) load_pass(pass + 1);
        if (!has_pass(pass)) break;
        UNROLL
        for (int chunk = 0; chunk < chunks; ++chunk) {
            const uint4 piece = pieces[pass % 2][chunk];
            const u32 offset = chunk * key_chunk_bytes + pass * pass_bytes;
            store_widened<Factor, CacheElement>(to + offset, piece.x, piece.y);
            store_widened<Factor, CacheElement>((to ^ 16) + offset, piece.z, piece.w);
        }
    }
    fence_async_proxy();
    widened.publish();
    loaded.release();
}

template <class Loaded> INLINE inline void widen_tiles(const Work& work, Pipelines& pipelines, Loaded& loaded, int warp) {
    const auto widen_keys = [&](const auto&...) INLINE { widen_stage<KeyFactor, Config::head_dim>(loaded, pipelines.keys, warp); };
    // The groups of rows do not divide evenly, so the warps take V's in the other order.
    const auto widen_values = [&](const auto&...) INLINE {
        widen_stage<ValueFactor, Config::value_columns>(loaded, pipelines.values, widening_warps - 1 - warp);
    };
    pipelines.follow_tiles([&](const Tile& tile) INLINE { in_load_order(work, tile, [] {}, widen_keys, widen_values); });
}
