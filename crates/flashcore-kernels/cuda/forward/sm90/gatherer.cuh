// The producer for what TMA cannot feed: values of 8 bits that are to be widened, selected keys, and small pages.
//
// Two warps copy K, and the other two Q and V. Each thread widens in place what it has copied, so the consumers find
// the same tiles as TMA would leave them, with zeros for keys that are not there.
#pragma once
#include "forward/key_rows.cuh"
#include "forward/sm90/producer.cuh"

// With a stage to spare, the next step's copies start before this one's are widened.
constexpr bool copies_ahead = Config::stages > 2;

// Hands a stage to the consumers, once this thread's copies into it have landed.
template <class Layout, class Stages, class Place> INLINE inline void publish(const Stages& pipeline, Place& at, u32 stage, int member) {
    Layout::widen_own_pieces(stage, member);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) pipeline.full(at).arrive();
    at.advance();
}

INLINE inline void gather_queries(const Params& params, Shared& shared, const Tile& tile, int member) {
    using Layout = RowTile<QueryElement, KeyFactor, block_rows, Config::head_dim, gathering_warps>;
    const u32 stage = shared.query(shared.query_at.stage);
    const Sequence& sequence = tile.sequence;
    shared.queries.wait_empty(shared.query_at);
    Layout::start_copy(stage, member, Config::head_dim, [&](int, int row_of_warp) INLINE {
        const int row = member * Layout::rows_of_warp + row_of_warp;
        const QueryElement* from = params.q.row(sequence.query_batch(), tile.head(row), sequence.query_start + tile.position(row));
        return row < tile.rows() ? from : nullptr;
    });
    wait_for_copies();
    publish<Layout>(shared.queries, shared.query_at, stage, member);
}

// Feeds a pipeline with all of a tile's steps, of which `rows` is at the first. `start_copy(stage)` starts one.
template <class Layout, class Stages, class StageAt, class StartCopy>
INLINE inline void feed(const Work& work, const Tile& tile, KeyRows<gathering_warps>& rows, const Stages& pipeline,
                        PipelineState<Config::stages>& at, int member, StageAt stage_at, StartCopy start_copy) {
    PipelineState<Config::stages> ahead = at;
    bool has_step = true;
    const auto start_step = [&]() INLINE {
        const bool starts = has_step;
        if (starts) {
            pipeline.wait_empty(ahead);
            start_copy(ahead.stage);
            ahead.advance();
            has_step = rows.advance(work, tile);
        }
        commit_copies();
        return starts;
    };
    if (copies_ahead) start_step();
    NO_UNROLL
    for (bool more = true; more;) {
        const bool has_started = start_step();
        more = copies_ahead ? has_started : has_step;
        wait_for_groups<copies_ahead>();
        publish<Layout>(pipeline, at, stage_at(at.stage), member);
    }
}

INLINE inline void gather_keys(const Params& params, Shared& shared, const Tile& tile, int member) {
    using Layout = RowTile<CacheElement, KeyFactor, tile_keys, 64 * key_chunks, gathering_warps>;
    KeyRows<gathering_warps> rows(params.work, tile, member);
    if (!rows.advance(params.work, tile)) return;
    const auto stage_at = [&](u32 stage) INLINE { return shared.key(stage); };
    feed<Layout>(params.work, tile, rows, shared.keys, shared.key_at, member, stage_at, [&](u32 stage) INLINE {
        rows.start_copy<Layout>(shared.key(stage), params.work.batch, params.k, tile, 0, Config::head_dim);
        if (Config::selects) rows.write_keys(shared.slots(stage));
    });
}

INLINE inline void gather_values(const Params& params, Shared& shared, const Tile& tile, int member) {
    using Layout = RowTile<CacheElement, ValueFactor, tile_keys, 64 * value_chunks, gathering_warps>;
    KeyRows<gathering_warps> rows(params.work, tile, member);
    if (!rows.advance(params.work, tile)) return;
    gather_queries(params, shared, tile, member);
    const auto stage_at = [&](u32 stage) INLINE { return shared.value(stage); };
    feed<Layout>(params.work, tile, rows, shared.values, shared.value_at, member, stage_at, [&](u32 stage) INLINE {
        constexpr int end_column = Config::latent ? Config::head_dim : Config::value_dim;
        rows.start_copy<Layout>(shared.value(stage), params.work.batch, Config::latent ? params.k : params.v, tile,
                                first_value_column, end_column);
        if (rows.is_spoiled) atomicOr(&shared.handover().is_spoiled, 1);
    });
}

// `warp` counts within the producer's warpgroup. The first also finds the tiles.
INLINE inline void gather(const Params& params, Shared& shared, int warp) {
    TileScheduler scheduler;
    NO_UNROLL
    while (true) {
        if (warp == 0) {
            Tile next;
            if (!scheduler.next(params.work, next)) next.sequence.index = -1;
            hand_over(shared, next);
        }
        const Tile* tile = shared.await_tile();
        if (!tile) return;
        if (warp < gathering_warps) {
            gather_keys(params, shared, *tile, warp);
        } else {
            gather_values(params, shared, *tile, warp - gathering_warps);
        }
        shared.release_tile();
    }
}

// The producer of a kernel with 16-bit products.
INLINE inline void gather_or_load(const Sm90Params& all, Shared& shared, int warp) {
    if constexpr (Config::gathers) {
        gather(all.common, shared, warp);
    } else if (warp == 0) {
        produce(all, shared);
    }
}
