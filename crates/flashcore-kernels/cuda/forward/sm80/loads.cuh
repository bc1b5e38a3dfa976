// Brings the tiles of Q, K and V into the shared memory of `attention_sm80.cu`. All of a block's threads take part.
#pragma once
#include "forward/row_tile.cuh"
#include "forward/sm80/layout.cuh"
#include "forward/sm80/selection.cuh"

// Adds to an `OperandTile` the asynchronous copy of 8-bit values, which are widened where they land.
template <class Stored, class Factor, int Rows, int Columns, u32 Offset> struct TileLoad {
    static constexpr bool widens_in_place = Config::aligned && terms == 1 && sizeof(Stored) < sizeof(Factor);
    using Plain = OperandTile<Stored, Factor, terms, Rows, Columns>;
    using Widened = RowTile<Stored, Factor, Rows, Columns, warps>;

    template <class RowAt> INLINE static void start(int valid_columns, i64 column_stride, RowAt row_at) {
        if constexpr (widens_in_place) {
            const int warp = threadIdx.x / 32;
            Widened::start_copy(shared_base() + Offset, warp, valid_columns, [&](int, int row_of_warp) INLINE {
                const SourceRow<Stored> source = row_at(warp * (Rows / warps) + row_of_warp, 0);
                return source.is_valid ? source.start : nullptr;
            });
        } else {
            Plain::start_copy(shared_base() + Offset, valid_columns, column_stride, row_at);
        }
    }

    // It follows the thread's wait for its copies.
    INLINE static void finish() {
        if constexpr (widens_in_place) {
            Widened::widen_own_pieces(shared_base() + Offset, threadIdx.x / 32);
        } else {
            Plain::finish_copy(shared_base() + Offset);
        }
    }
};

using QueryLoad = TileLoad<QueryElement, KeyFactor, Config::tile_rows, panel_columns, queries_at>;
using KeyLoad = TileLoad<CacheElement, KeyFactor, tile_keys, panel_columns, keys_at>;
using ValueLoad = TileLoad<CacheElement, ValueFactor, tile_keys, Config::value_columns, values_at>;

// Hides that a pointer is a sum. The compiler would otherwise keep each of its terms in registers throughout a main loop.
template <class T> inline T* as_one_value(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

// Starts to copy a step's rows of K or V, which have `columns` columns, from `first_column` on.
template <class Load>
INLINE inline void start_cache_load(const Params& params, const Operand<const CacheElement>& cache, const Tile& tile, int first_key,
                                    int first_column, int columns) {
    const Batch& batch = params.work.batch;
    const KeyRange valid_rows = params.work.window.keys_seen(tile.sequence).from(first_key);
    constexpr bool is_gathered = is_paged || Config::selects;
    const CacheElement* first = is_gathered ? nullptr : as_one_value(batch.key_row(cache, tile.sequence, tile.kv_head, 0)) + first_key * cache.row_stride;
    Load::start(columns - first_column, cache.column_stride, [&](int base, int offset) INLINE -> SourceRow<CacheElement> {
        const int row = base + offset;
        const i64 skipped = first_column * cache.column_stride;
        if constexpr (Config::selects) {
            const int key = SelectedKeys{params.work, tile}.key(first_key + row);
            if (key == no_key) return {nullptr, false};
            return {batch.key_row(cache, tile.sequence, tile.kv_head, key) + skipped, true};
        } else {
            // The range moves and not the row, which would take a register for each offset.
            const bool is_valid = valid_rows.from(offset).has(base);
            const int key = first_key + (is_valid ? row : 0);
            const CacheElement* from = is_paged ? batch.key_row(cache, tile.sequence, tile.kv_head, key) : first + row * cache.row_stride;
            return {from + skipped, is_valid};
        }
    });
}

INLINE inline void start_query_load(const Params& params, const Tile& tile, int panel) {
    const int first_column = panel * panel_columns;
    QueryLoad::start(Config::head_dim - first_column, params.q.column_stride, [&](int base, int offset) INLINE -> SourceRow<QueryElement> {
        const int row = base + offset;
        const int query = tile.sequence.query_start + tile.position(row);
        return {params.q.at(tile.sequence.query_batch(), tile.head(row), query, first_column), row < tile.rows()};
    });
}

// Starts to copy a panel of a step's keys, and the same panel of Q unless Q stays.
INLINE inline void start_panel_load(const Params& params, const Tile& tile, int first_key, int panel) {
    if constexpr (panels > 1) start_query_load(params, tile, panel);
    start_cache_load<KeyLoad>(params, params.k, tile, first_key, panel * panel_columns, Config::head_dim);
}

// The panel is ready after the block's next barrier.
INLINE inline void finish_panel_load() {
    wait_for_copies();
    if constexpr (panels > 1) QueryLoad::finish();
    KeyLoad::finish();
}

// Starts the first step's loads.
INLINE inline void start_tile_loads(const Params& params, const Tile& tile, int first_key) {
    if constexpr (panels == 1) start_query_load(params, tile, 0);
    start_panel_load(params, tile, first_key, 0);
    if constexpr (panels == 1 && !is_same<QueryElement, KeyFactor>) {
        wait_for_copies();
        QueryLoad::finish();
    }
}

// Whether all that the tile will look up is in range; it reports what is not. The whole warp takes part.
INLINE inline bool expect_lookups_in_range(const Work& work, const Tile& tile) {
    if (tile.sequence.is_bad()) return false;
    if constexpr (Config::selects) return SelectedKeys{work, tile}.expect_in_range();
    const KeyRange seen = work.window.keys_seen(tile.sequence);
    return work.batch.expect_pages(tile.sequence, max(tile.steps.first * tile_keys, seen.first), min(tile.steps.end * tile_keys, seen.end));
}
