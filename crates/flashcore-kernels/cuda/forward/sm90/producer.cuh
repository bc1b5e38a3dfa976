// The one warp that finds a block's tiles and feeds their Q, K and V by TMA.
#pragma once
#include "forward/sm90/shared.cuh"
#include "schedule/key_tiles.cuh"
#include "schedule/tile_scheduler.cuh"

// Q is read once. K and V are read by each tile of their head, or once if there is only one.
constexpr Eviction query_eviction = Config::cache_hints ? Eviction::first : Eviction::normal;
constexpr Eviction key_eviction = Config::cache_hints && Config::keys_are_reused ? Eviction::last : query_eviction;

// The two blocks of a cluster have neighbouring rows of one KV head, and each loads half of K and V for both.
constexpr int boxes = tile_keys / Config::box_keys;
constexpr int own_boxes = boxes / Config::cluster_blocks;
static_assert(boxes <= 32);

// Where one step's keys lie.
struct KeyPlaces {
    int first_key;
    // In a paged cache, each lane has the page of one box. They are read together, and before any wait for a stage.
    int page;

    INLINE KeyPlaces(const Work& work, const Sequence& sequence, int first_key) : first_key(first_key), page(0) {
        const KeyRange seen = work.window.keys_seen(sequence);
        const int key = min(first_key + min(lane_index(), boxes - 1) * Config::box_keys, seen.end - 1);
        // A box that no query sees may have no page, and takes that of the nearest which does.
        if (is_paged) page = work.batch.page(sequence, Config::window_left ? max(key, seen.first) : key);
    }
};

// Fills the stage of `pipeline` that lies at `stage` with `Chunks` chunks from `first_column` on.
template <int Chunks>
INLINE inline void load_step(const TensorMap& map, const Shared::CachePipeline& pipeline, PipelineState<Config::stages>& at, u32 stage,
                             int first_column, const Tile& tile, const KeyPlaces& places) {
    constexpr u32 box_bytes = Chunks * Config::box_keys * 128;
    const Sequence& sequence = tile.sequence;
    // Pages past the sequence's end are not loaded. Consumers mask what is left of K there, and clear V.
    const int used_boxes = is_paged ? min(boxes, int(ceil_div(sequence.keys - places.first_key, Config::box_keys))) : boxes;
    const int first_box = Config::cluster_blocks > 1 ? cluster_rank() * own_boxes : 0;
    const int own_used_boxes = is_paged ? min(own_boxes, used_boxes - first_box) : own_boxes;
    const MBarrier done = pipeline.full(at);
    pipeline.fill(at, used_boxes * box_bytes, [](u32, MBarrier) {});
#pragma unroll(is_paged ? 1 : own_boxes)
    for (int box = 0; box < own_used_boxes; ++box) {
        const int offset = (first_box + box) * Config::box_keys;
        const int key = places.first_key + offset;
        // A page outside the cache reads as zeros. Only whole pages are ever skipped here.
        const int outer = is_paged ? __shfl_sync(all_lanes, places.page, first_box + box) : sequence.key_batch();
        const int row = is_paged ? key % page_keys : sequence.key_start + key;
        if (!elect_one()) continue;
        UNROLL
        for (int chunk = 0; chunk < Chunks; ++chunk) {
            const u32 to = stage + chunk * key_chunk_bytes + offset * 128;
            map.load<Config::cluster_blocks>(to, done, first_column + chunk_columns * chunk, row, tile.kv_head, outer, key_eviction);
        }
    }
}

INLINE inline void load_queries(const Sm90Params& all, Shared& shared, const Tile& tile) {
    const int first_row = first_row_of_block();
    shared.queries.fill(shared.query_at, head_chunks * all.query_box_rows * 128, [&](u32 stage, MBarrier done) INLINE {
        UNROLL
        for (int chunk = 0; chunk < head_chunks; ++chunk) {
            all.q.load(shared.query(stage) + chunk * query_chunk_bytes, done, chunk_columns * chunk, tile.head(first_row),
                       tile.sequence.query_start + tile.position(first_row), tile.sequence.query_batch(), query_eviction);
        }
    });
}

INLINE inline void load_tile(const Sm90Params& all, Shared& shared, const Tile& tile) {
    const Work& work = all.common.work;
    KeyTiles keys(work, tile);
    if (!keys.advance(work, tile)) return;
    KeyPlaces next(work, tile.sequence, keys.first_key());
    const auto load_next_keys = [&]() INLINE {
        load_step<key_chunks>(all.k, shared.keys, shared.key_at, shared.key(shared.key_at.stage), 0, tile, next);
    };
    load_queries(all, shared, tile);
    load_next_keys();
    // K runs one step ahead of V, as the consumers do. The two parts of a latent key go together.
    NO_UNROLL
    for (bool more = true; more;) {
        const KeyPlaces current = next;
        more = !Config::single_pass && keys.advance(work, tile);
        if (more) {
            next = KeyPlaces(work, tile.sequence, keys.first_key());
            if (!Config::latent) load_next_keys();
        }
        if (is_paged && !__all_sync(all_lanes, work.batch.has_page(current.page)) && elect_one()) {
            work.batch.report(tile.sequence.index, Culprit::page_table);
            shared.handover().is_spoiled = true;
        }
        const u32 stage = shared.loaded_value(shared.value_at.stage);
        load_step<value_chunks>(all.v, shared.loaded_values(), shared.value_at, stage, first_value_column, tile, current);
        if (Config::latent && more) load_next_keys();
    }
}

INLINE inline void hand_over(Shared& shared, const Tile& tile) {
    shared.tiles.wait_empty(shared.tile_at);
    if (elect_one()) {
        shared.handover() = {tile, tile.sequence.is_bad()};
        shared.tiles.full(shared.tile_at).arrive();
    }
}

INLINE inline void produce(const Sm90Params& all, Shared& shared) {
    TileScheduler scheduler;
    Tile tile;
    NO_UNROLL
    while (scheduler.next(all.common.work, tile)) {
        hand_over(shared, tile);
        load_tile(all, shared, tile);
        shared.tile_at.advance();
    }
    Tile end = {};
    end.sequence.index = -1;
    hand_over(shared, end);
}
