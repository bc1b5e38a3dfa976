// A producer that gathers rows by `cp.async`, for what TMA cannot address: selected keys, pages of fewer than eight keys,
// and strides of zero.
//
// Two warps copy K, and the other two copy Q and V. Each thread widens in place any 8-bit values that it has copied, so the
// consumers find the same layout as TMA would leave, with zeros for keys that are not there.
//
// Two blocks that split a tile's rows need the same keys. As in FlashMLA's 8-bit decoding kernel, each then copies and widens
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
inline int own_share() { return sharing_blocks > 1 ? cluster_rank() : 0; }

// Hands a stage to the consumers, once this thread's copies into it have landed.
template <class Layout, class Stages> INLINE inline void publish_gathered(Stages& pipeline, int warp) {
    Layout::widen_own_pieces(pipeline.stage(), warp);
    fence_async_proxy();
    pipeline.publish();
}

// The same for a stage of which the other block's warps fill half.
template <class Layout, class Stages> INLINE inline void publish_to_both_blocks(Stages& pipeline, int warp) {
    static_assert(Layout::widens);
    const MBarrier full = pipeline.barriers.full(pipeline.at);
    const u32 other_full = address_in_block(full.address, own_share() ^ 1);
    Layout::widen_own_pieces(pipeline.stage(), warp * sharing_blocks + own_share(), [&](u32 address, uint4 piece) INLINE {
        store_shared_piece(address, piece);
        send_piece(address + (other_full - full.address), piece, other_full);
    });
    fence_async_proxy();
    __syncwarp();
    // Each warp expects as many bytes as it has sent.
    if (lane_index() == 0) full.arrive_expecting(Layout::bytes / (gathering_warps * sharing_blocks));
    pipeline.at.advance();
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

// Fills `pipeline` with all of a tile's steps. `start_copy(state)` starts the copies of the step that `rows` is at.
template <class Layout, class Stages, class StartCopy>
INLINE inline void gather_steps(const Work& work, const Tile& tile, GatheredRows& rows, Stages& pipeline, int warp, StartCopy start_copy) {
    auto ahead = pipeline.at;
    bool has_step = rows.advance(work, tile);
    if (!has_step) return;
    const auto start_step = [&]() INLINE {
        const bool starts = has_step;
        if (starts) {
            pipeline.barriers.wait_empty(ahead);
            start_copy(ahead);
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
        if constexpr (sharing_blocks > 1) {
            publish_to_both_blocks<Layout>(pipeline, warp);
        } else {
            publish_gathered<Layout>(pipeline, warp);
        }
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
    const int warp_in_pair = warp % gathering_warps;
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
        GatheredRows rows(work, *tile, warp_in_pair);
        if (warp < gathering_warps) {
            gather_steps<KeyLayout>(work, *tile, rows, pipelines.keys, warp_in_pair, [&](auto at) INLINE {
                rows.start_copy<KeyLayout>(pipelines.keys.stage(at), work.batch, params.k, *tile, 0, Config::head_dim, own_share());
                note_keys(rows, at.stage);
            });
        } else {
            gather_queries(params, pipelines, *tile, warp_in_pair);
            gather_steps<ValueLayout>(work, *tile, rows, pipelines.values, warp_in_pair, [&](auto at) INLINE {
                rows.start_copy<ValueLayout>(pipelines.values.stage(at), work.batch, values, *tile, FirstValueColumn, value_end,
                                             own_share());
                if (rows.is_spoiled) atomicOr(&pipelines.handover().is_spoiled, 1);
            });
        }
        pipelines.release_tile();
    }
}
