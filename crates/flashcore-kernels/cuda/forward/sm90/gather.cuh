// A producer that gathers rows by `cp.async`, for what TMA cannot address: selected keys, pages of fewer than eight keys,
// and strides of zero.
//
// Two warps copy K, and the other two copy Q and V. Each thread widens in place any 8-bit values that it has copied, so the
// consumers find the same layout as TMA would leave, with zeros for keys that are not there.
//
// Two blocks that split a tile's rows need the same keys. As in FlashMLA's 8-bit decoding kernel, each then loads and widens
// half of a step, and sends the result to the other through distributed shared memory.
#pragma once
#include "forward/key_rows.cuh"
#include "forward/sm90/producer.cuh"

// The warps that fill one stage.
constexpr int gathering_warps = 2;
using GatheredRows = KeyRows<gathering_warps>;

// With a stage to spare, the next step's copies start before this step's values are widened.
constexpr bool copies_ahead = Config::key_stages > 2;

// Each block still looks up all of a step's keys, so that it finds a bad page or index by itself.
constexpr int sharing_blocks = Config::blocks_per_tile;

// Hands a stage to the consumers, once this thread's copies into it have landed.
template <class Layout, class Stages> INLINE inline void publish_gathered(Stages& pipeline, int warp) {
    Layout::widen_own_pieces(pipeline.stage(), warp);
    fence_async_proxy();
    pipeline.publish();
}

INLINE inline void gather_queries(const Params& params, Pipelines& pipelines, const Tile& tile, int warp) {
    using Layout = RowTile<QueryElement, KeyFactor, block_rows, Config::head_dim, gathering_warps>;
    const Sequence& sequence = tile.sequence;
    pipelines.queries.wait_empty();
    Layout::start_copy(pipelines.queries.stage(), warp, Config::head_dim, [&](int, int row_of_warp) INLINE {
        const int row = first_row_of_block() + warp * Layout::rows_of_warp + row_of_warp;
        const QueryElement* from = params.q.row(sequence.query_batch(), tile.head(row), sequence.query_start + tile.position(row));
        return row < tile.rows() ? from : nullptr;
    });
    wait_for_copies();
    publish_gathered<Layout>(pipelines.queries, warp);
}

// The columns of a cache that one pipeline takes.
struct CacheColumns {
    const Operand<const CacheElement>& cache;
    int first, end;
};

// Fills `pipeline` with all of a tile's steps. It calls `note(stage)` once a step has its stage, while `rows` is at that step.
template <class Layout, class Stages, class Note>
INLINE inline void copy_steps(const Work& work, const Tile& tile, GatheredRows& rows, CacheColumns from, Stages& pipeline, int warp, Note note) {
    auto ahead = pipeline.at;
    bool has_step = rows.advance(work, tile);
    if (!has_step) return;
    const auto start_step = [&]() INLINE {
        const bool starts = has_step;
        if (starts) {
            pipeline.barriers.wait_empty(ahead);
            rows.start_copy<Layout>(pipeline.stage(ahead), work.batch, from.cache, tile, from.first, from.end);
            note(ahead.stage);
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
        // With no stage for them yet, the next step's rows at least leave device memory meanwhile.
        if (!copies_ahead && has_step) rows.prefetch<Layout::columns>(work.batch, from.cache, tile, from.first);
        publish_gathered<Layout>(pipeline, warp);
    }
}

// The same for stages of which the other block's warps fill half. Half a step fits the registers, so it arrives there while
// the consumers still hold its stage, and passes through shared memory only once it is wide.
template <class Layout, class Stages, class Note>
INLINE inline void share_steps(const Work& work, const Tile& tile, GatheredRows& rows, CacheColumns from, Stages& pipeline, int warp, Note note) {
    const u32 share = cluster_rank();
    NO_UNROLL
    for (bool has_step = rows.advance(work, tile); has_step; pipeline.at.advance()) {
        typename Layout::Pieces pieces;
        pieces.load(from.end - from.first, rows.finder<Layout>(work.batch, from.cache, tile, from.first, share));
        pipeline.wait_empty();
        note(pipeline.at.stage);
        has_step = rows.advance(work, tile);
        const MBarrier full = pipeline.barriers.full(pipeline.at);
        const u32 other_full = address_in_block(full.address, share ^ 1);
        pieces.widen_into(pipeline.stage(), warp * sharing_blocks + share, [&](u32 base, u32 offset, uint4 piece) INLINE {
            store_shared_piece(base + offset, piece);
            send_piece(base + (other_full - full.address) + offset, piece, other_full);
        });
        fence_async_proxy();
        __syncwarp();
        // Each warp expects as many bytes as it has sent.
        if (lane_index() == 0) full.arrive_expecting(Layout::bytes / (gathering_warps * sharing_blocks));
    }
}

template <class Layout, class... Arguments> INLINE inline void gather_steps(Arguments&&... arguments) {
    if constexpr (sharing_blocks > 1) {
        share_steps<Layout>(arguments...);
    } else {
        copy_steps<Layout>(arguments...);
    }
}

// The work of the producer's four warps, of which the first also runs the tile scheduler. A stage of keys takes the first
// `KeyColumns` of K. A stage of values takes `ValueColumns` of `values` from `FirstValueColumn` on, with zeros from
// `value_end` on. `note_keys(rows, stage)` is told of each step of K.
template <int KeyColumns, int FirstValueColumn, int ValueColumns, class NoteKeys>
INLINE inline void gather_tiles(const Params& params, Pipelines& pipelines, int warp, const Operand<const CacheElement>& values,
                                int value_end, NoteKeys note_keys) {
    using KeyLayout = RowTile<CacheElement, KeyFactor, tile_keys, KeyColumns, gathering_warps * sharing_blocks>;
    using ValueLayout = RowTile<CacheElement, ValueFactor, tile_keys, ValueColumns, gathering_warps * sharing_blocks>;
    const Work& work = params.work;
    // Each pair has a loop of its own, so the second has no registers taken by the scheduler.
    if (warp >= gathering_warps) {
        const int warp_in_pair = warp - gathering_warps;
        return pipelines.follow_tiles([&](const Tile& tile) INLINE {  // Spare barrier: publishing Q or a step has just had one.
            GatheredRows rows(work, tile, warp_in_pair);
            gather_queries(params, pipelines, tile, warp_in_pair);
            const CacheColumns from{values, FirstValueColumn, value_end};
            gather_steps<ValueLayout>(work, tile, rows, from, pipelines.values, warp_in_pair, [&](u32) INLINE {
                if (rows.is_spoiled) atomicOr(&pipelines.handover().is_spoiled, 1);
            });
        });
    }
    TileScheduler scheduler;
    NO_UNROLL
    while (true) {
        if (warp == 0) {
            Tile next;
            if (!scheduler.next(work, next)) next.sequence.index = -1;
            hand_over(pipelines, next);
        }
        const Tile* tile = pipelines.await_tile(pipelines.tiles.at);
        if (!tile) return;
        GatheredRows rows(work, *tile, warp);
        const CacheColumns from{params.k, 0, Config::head_dim};
        gather_steps<KeyLayout>(work, *tile, rows, from, pipelines.keys, warp, [&](u32 stage) INLINE { note_keys(rows, stage); });
        pipelines.release_tile();
    }
}
