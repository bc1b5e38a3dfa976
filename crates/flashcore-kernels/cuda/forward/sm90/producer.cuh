// The producer's TMA warps. The first runs the tile scheduler, and loads Q and K. V is loaded by the same warp, or by a
// second one where a step takes many copies (`Config::loading_warps`).
#pragma once
#include "forward/sm90/pipelines.cuh"
#include "schedule/key_tiles.cuh"
#include "schedule/tile_scheduler.cuh"

// Q is read once. K and V are read by each row tile of their head, or once if there is only one.
constexpr Eviction query_eviction = Config::cache_hints ? Eviction::first : Eviction::normal;
constexpr Eviction key_eviction = Config::cache_hints && Config::keys_are_reused ? Eviction::last : query_eviction;

// A TMA box never crosses the end of a page. The two blocks of a cluster each load half of the boxes, and multicast them.
constexpr int boxes = tile_keys / Config::box_keys;
constexpr int own_boxes = boxes / Config::cluster_blocks;
static_assert(boxes <= 32);

// Where one step's keys lie.
struct KeyBoxes {
    int first_key = 0;
    // In a paged cache, lane i holds the page of box i. The pages are read together, before any wait for a stage.
    int page = 0;

    KeyBoxes() = default;

    INLINE KeyBoxes(const Work& work, const Sequence& sequence, int first_key) : first_key(first_key) {
        const KeyRange seen = work.window.keys_seen(sequence);
        const int key = min(first_key + min(lane_index(), boxes - 1) * Config::box_keys, seen.end - 1);
        // A box that no query sees may have no page, so it takes the page of the nearest key that is seen.
        if (is_paged) page = work.batch.page(sequence, Config::window_left ? max(key, seen.first) : key);
    }
};

// Fills the next stage of `pipeline` with `Chunks` chunks of a step's rows, from `first_column` on.
template <int Chunks, class Stages>
INLINE inline void load_step(const TensorMap& map, Stages& pipeline, int first_column, const Tile& tile, const KeyBoxes& step) {
    constexpr u32 box_bytes = Chunks * Config::box_keys * 128;
    const Sequence& sequence = tile.sequence;
    // Pages past the sequence's end are not loaded. The consumers mask what is left of K there, and clear V.
    const int used_boxes = is_paged ? min(boxes, int(ceil_div(sequence.keys - step.first_key, Config::box_keys))) : boxes;
    const int first_box = Config::cluster_blocks > 1 ? cluster_rank() * own_boxes : 0;
    const u32 stage = pipeline.stage();
    const MBarrier done = pipeline.barriers.full(pipeline.at);
    const auto load_box = [&](int box, int row, int outer) INLINE {
        UNROLL
        for (int chunk = 0; chunk < Chunks; ++chunk) {
            const u32 to = stage + chunk * key_chunk_bytes + box * Config::box_keys * 128;
            const int column = first_column + chunk_columns<CacheElement> * chunk;
            map.load<Config::cluster_blocks>(to, done, column, row, tile.kv_head, outer, key_eviction);
        }
    };
    pipeline.barriers.fill(pipeline.at, used_boxes * box_bytes, [&](u32, MBarrier) INLINE {
        if (!is_paged) load_box(first_box, sequence.key_start + step.first_key + first_box * Config::box_keys, sequence.key_batch());
    });
    // Each lane copies the box whose page it holds. A page outside the cache reads as zeros.
    const int box = lane_index();
    if (is_paged && first_box <= box && box < min(first_box + own_boxes, used_boxes)) {
        load_box(box, u32(step.first_key + box * Config::box_keys) % page_keys, step.page);
    }
}

INLINE inline void load_queries(const Sm90Params& all, Pipelines& pipelines, const Tile& tile) {
    constexpr int chunks = chunks_of<QueryElement>(Config::head_dim);
    // Where each consumer has a box of its own, one without rows needs none.
    const int count = block_rows > consumer_rows && all.query_box_rows == consumer_rows ? max(1, int(ceil_div(tile.rows(), consumer_rows))) : 1;
    const u32 stage = pipelines.queries.stage();
    pipelines.queries.barriers.fill(pipelines.queries.at, count * chunks * all.query_box_rows * 128, [&](u32, MBarrier done) INLINE {
        UNROLL
        for (int box = 0; box < block_rows / consumer_rows && box < count; ++box) {
            const int row = first_row_of_block() + box * consumer_rows;
            UNROLL
            for (int chunk = 0; chunk < chunks; ++chunk) {
                const u32 to = stage + chunk * query_chunk_bytes + box * consumer_rows * 128;
                all.q.load(to, done, chunk_columns<QueryElement> * chunk, tile.head(row), tile.sequence.query_start + tile.position(row),
                           tile.sequence.query_batch(), query_eviction);
            }
        }
    });
}

// Visits a tile's operands in the order in which the consumers free their stages: K runs one step ahead of V, and Q follows
// the first K. A tile with no steps still has its Q.
template <class OnQueries, class OnKeys, class OnValues>
INLINE inline void in_load_order(const Work& work, const Tile& tile, OnQueries on_queries, OnKeys on_keys, OnValues on_values) {
    KeyTiles keys(work, tile);
    KeyBoxes last;
    NO_UNROLL
    for (bool is_first = true, more = true; more; is_first = false) {
        more = (is_first || !Config::single_pass) && keys.advance(work, tile);
        KeyBoxes next;
        if (more) {
            next = KeyBoxes(work, tile.sequence, keys.first_key());
            on_keys(tile, next);
        }
        if (is_first) {
            on_queries();
        } else {
            on_values(tile, last);
        }
        last = next;
    }
}

INLINE inline void hand_over(Pipelines& pipelines, const Tile& tile) {
    pipelines.tiles.wait_empty();
    if (elect_one()) {
        pipelines.handover() = {tile, tile.sequence.is_bad()};
        pipelines.tiles.barriers.full(pipelines.tiles.at).arrive();
    }
}

// The work of the producer's first `Config::loading_warps` warps. `load_keys` and `load_values` take a tile and the
// `KeyBoxes` of one of its steps.
template <class LoadKeys, class LoadValues>
INLINE inline void load_tiles(const Sm90Params& all, Pipelines& pipelines, int warp, LoadKeys load_keys, LoadValues load_values) {
    const Work& work = all.common.work;
    const auto check_and_load_values = [&](const Tile& tile, const KeyBoxes& step) INLINE {
        if (is_paged && !__all_sync(all_lanes, work.batch.has_page(step.page)) && elect_one()) {
            work.batch.report(tile.sequence.index, Culprit::page_table);
            pipelines.handover().is_spoiled = true;
        }
        load_values(tile, step);
    };
    const auto skip = [](const auto&...) {};
    if (Config::loading_warps == 2 && warp == 1) {
        return pipelines.follow_tiles([&](const Tile& tile) INLINE { in_load_order(work, tile, skip, skip, check_and_load_values); });
    }
    TileScheduler scheduler;
    Tile tile;
    const auto load_own_queries = [&]() INLINE { load_queries(all, pipelines, tile); };
    NO_UNROLL
    while (scheduler.next(work, tile)) {
        hand_over(pipelines, tile);
        if constexpr (Config::loading_warps == 2) {
            in_load_order(work, tile, load_own_queries, load_keys, skip);
        } else {
            in_load_order(work, tile, load_own_queries, load_keys, check_and_load_values);
        }
        pipelines.tiles.at.advance();
    }
    Tile end = {};
    end.sequence.index = -1;
    hand_over(pipelines, end);
}

// The same, where a stage of `keys` takes the first `KeyColumns` of a step's keys, and a stage of `values` takes
// `ValueColumns` of the other map from `FirstValueColumn` on.
template <int KeyColumns, int FirstValueColumn, int ValueColumns, class KeyStages, class ValueStages>
INLINE inline void load_whole_steps(const Sm90Params& all, Pipelines& pipelines, int warp, KeyStages& keys, ValueStages& values) {
    const auto load_keys = [&](const Tile& tile, const KeyBoxes& step) INLINE {
        load_step<chunks_of<CacheElement>(KeyColumns)>(all.k, keys, 0, tile, step);
    };
    const auto load_values = [&](const Tile& tile, const KeyBoxes& step) INLINE {
        load_step<chunks_of<CacheElement>(ValueColumns)>(all.v, values, FirstValueColumn, tile, step);
    };
    load_tiles(all, pipelines, warp, load_keys, load_values);
}
