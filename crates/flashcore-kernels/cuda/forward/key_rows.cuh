// Finds, step by step, the rows of the cache that one warp copies: in place, through pages of any size, or selected.
//
// Each lane has a row of its own. Tables are read a step before their entries are needed, so no copy waits for one.
#pragma once
#include "forward/params.cuh"
#include "forward/row_tile.cuh"
#include "schedule/key_tiles.cuh"

// A slot with no key, or with one that the tile does not see.
constexpr int no_key = -1;

template <int Warps> class KeyRows {
    static constexpr int rows = Config::tile_keys / Warps;
    static constexpr int rows_of_lane = ceil_div(rows, 32);

    KeyTiles steps;
    int warp;
    int keys[rows_of_lane], pages[rows_of_lane];
    // What `key_indices` holds for the step after.
    int next_entries[rows_of_lane];

    int place_in_step(int at) const { return warp * rows + min(32 * at + lane_index(), rows - 1); }

    INLINE void read_entries(const Work& work, const Tile& tile, int first_slot) {
        const Sequence& sequence = tile.sequence;
        const int* entries = work.selection.indices.row(sequence.query_batch(), 0, sequence.query_start + tile.first_position);
        UNROLL
        for (int at = 0; at < rows_of_lane; ++at) {
            const int slot = first_slot + place_in_step(at);
            next_entries[at] = u32(slot) < work.selection.slots ? entries[slot * work.selection.indices.column_stride] : no_key;
        }
    }

    // All rows of such a tile have one position, so what its window hides is never loaded.
    INLINE int selected_key(const Work& work, const Tile& tile, int entry) {
        const Sequence& sequence = tile.sequence;
        const bool fits = no_key <= entry && entry < sequence.mask_column(sequence.keys);
        is_spoiled |= !work.batch.expect(fits, sequence.index, Culprit::key_indices);
        const int key = max(entry, no_key) - sequence.mask_column(0);
        const bool is_seen = work.window.first_key(sequence, tile.first_position) <= key &&
                             key < work.window.end_key(sequence, tile.first_position);
        return is_seen ? key : no_key;
    }

    INLINE const CacheElement* own_row(const Batch& batch, const Operand<const CacheElement>& cache, const Tile& tile, int at) {
        if (keys[at] == no_key) return nullptr;
        if constexpr (!is_paged) return batch.key_row(cache, tile.sequence, tile.kv_head, keys[at]);
        if (batch.expect(batch.has_page(pages[at]), tile.sequence.index, Culprit::page_table)) {
            return cache.row(pages[at], tile.kv_head, tile.sequence.row_in_page(keys[at]));
        }
        is_spoiled = true;
        return nullptr;
    }

  public:
    // Whether this lane has met a page or an index out of range. It has reported that, and copied zeros.
    bool is_spoiled = false;

    INLINE KeyRows(const Work& work, const Tile& tile, int warp) : steps(work, tile), warp(warp) {
        if constexpr (Config::selects) read_entries(work, tile, (tile.steps.end - 1) * Config::tile_keys);
    }

    // Moves to the next step, if there is one.
    INLINE bool advance(const Work& work, const Tile& tile) {
        if (!steps.advance(work, tile)) return false;
        UNROLL
        for (int at = 0; at < rows_of_lane; ++at) {
            const int place = steps.first_key() + place_in_step(at);
            const bool is_seen = work.window.keys_seen(tile.sequence).has(place);
            keys[at] = Config::selects ? selected_key(work, tile, next_entries[at]) : is_seen ? place : no_key;
            if (is_paged && keys[at] != no_key) pages[at] = work.batch.page(tile.sequence, keys[at]);
        }
        if constexpr (Config::selects) read_entries(work, tile, steps.first_key() - Config::tile_keys);
        return true;
    }

    // This step's rows from `first_column` on, as a `RowTile` asks for them. If that gives each warp fewer rows than this one
    // has found, they are the `share`th run of them.
    template <class Layout>
    INLINE auto finder(const Batch& batch, const Operand<const CacheElement>& cache, const Tile& tile, int first_column, u32 share) {
        static_assert(rows == Layout::rows_of_warp || rows_of_lane == 1);
        u64 own_rows[rows_of_lane];
        UNROLL
        for (int at = 0; at < rows_of_lane; ++at) {
            const CacheElement* row = own_row(batch, cache, tile, at);
            own_rows[at] = u64(row ? row + first_column : nullptr);
        }
        return [own_rows, share](int first_row, int row) INLINE {
            const int lane = (share * Layout::rows_of_warp + row) % 32;
            return reinterpret_cast<const CacheElement*>(__shfl_sync(all_lanes, own_rows[first_row / 32], lane));
        };
    }

    // Starts to copy this step's columns from `first_column` to `end_column` into a `RowTile`.
    template <class Layout>
    INLINE void start_copy(u32 to, const Batch& batch, const Operand<const CacheElement>& cache, const Tile& tile,
                           int first_column, int end_column) {
        Layout::start_copy(to, warp, end_column - first_column, finder<Layout>(batch, cache, tile, first_column, 0));
    }

    // Starts to bring `Columns` columns of this step's rows, from `first_column` on, into L2.
    template <int Columns>
    INLINE void prefetch(const Batch& batch, const Operand<const CacheElement>& cache, const Tile& tile, int first_column) {
        constexpr int line_columns = 128 / sizeof(CacheElement);
        UNROLL
        for (int at = 0; at < rows_of_lane; ++at) {
            const CacheElement* row = own_row(batch, cache, tile, at);
            UNROLL
            for (int column = 0; column < Columns; column += line_columns) {
                if (row) asm volatile("prefetch.global.L2 [%0];" :: "l"(row + first_column + column));
            }
        }
    }

    // Tells those who apply the rules which key each of this step's slots holds.
    INLINE void write_keys(int* of_slots) const {
        UNROLL
        for (int at = 0; at < rows_of_lane; ++at) {
            if (32 * at + lane_index() < rows) of_slots[place_in_step(at)] = keys[at];
        }
    }
};
