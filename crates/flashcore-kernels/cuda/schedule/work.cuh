// The work of one call, as each of its launches is told. `schedule/work.rs` has the same layout.
//
// Each sequence's queries are cut into row tiles. A row tile has one work tile for each **head tile**, which is a group of
// packed heads and a slice of V's columns. The scheduler numbers its **work items**: first the tiles that keep all their
// keys, and then the stream-K ranges.
#pragma once
#include "schedule/partials.cuh"
#include "schedule/tile.cuh"

// Tiles go longest first (LPT), so that short ones even out the end. But tiles that read the same keys should run at about
// the same time, while those are in L2. So, as in FlashAttention-3's scheduler, head tiles go in groups whose keys fit L2,
// and each group is in LPT order on its own. A group that is not full comes first, where it does least harm.
template <class Divisor> struct L2Swizzle {
    // The head tiles of the first group and of each other, and then their work tiles.
    Divisor first_size, size;
    u32 first_tiles;
    Divisor tiles;

    // Gives a work tile's head tile and group, and returns the rank of its row tile, the longest being 0.
    u32 locate(u32 index, u32& head_tile, u32& group) const {
        if (index < first_tiles) {
            group = 0;
            head_tile = first_size.take(index);
            return index;
        }
        group = index - first_tiles;
        u32 rank = tiles.take(group);
        head_tile = (first_tiles ? first_size.value : 0) + group * size.value + size.take(rank);
        group += first_tiles != 0;
        return rank;
    }
};

enum class Rows { all, first_half, second_half };

// The run of tiles that are each divided between two work items by their rows. That evens out a call of few waves, and
// unlike a split of the keys it leaves nothing to combine. `strategy.rs` or `order_tiles.cu` chooses them.
struct Halving {
    u32 first, count;

    // Turns the index of a work item into that of its tile.
    Rows locate(u32& index) const {
        if (index < first) return Rows::all;
        const u32 among_halves = index - first;
        if (among_halves >= 2 * count) {
            index -= count;
            return Rows::all;
        }
        index = first + among_halves / 2;
        return among_halves % 2 == 0 ? Rows::first_half : Rows::second_half;
    }
};

// The first blocks of a static causal schedule may form a band that takes so many waves of the longest tiles, and no others.
// `zigzag.rs` chooses it.
struct FirstBand {
    u32 blocks, waves;
};

// What `order_tiles.cu` leaves where only the device knows the tiles' lengths. It sorts the row tiles in chunks.
struct LptOrder {
    struct alignas(16) Chunk {
        u32 row_tiles, swizzle_size;
        Halving halving;
    };

    struct alignas(16) Entry {
        int sequence, row_tile, head_group;
        u32 offsets_fit;
    };

    // Counts the work items that blocks have taken after their first. It is null if the row tiles are not sorted.
    u32* tile_counter;
    Chunk* chunks;
    Entry* entries;
    u32 chunk_count, chunk_capacity;
};

// What the combine needs to know of a split's tile.
struct alignas(16) SplitInfo {
    // The tile's splits, which is zero if this partial result is unused, and how many come before this one.
    int count, rank;
    int batch, first_position, rows, first_head, slice;
};

inline SplitInfo split_info_of(const Tile& tile) {
    const Sequence& sequence = tile.sequence;
    return {tile.splits, tile.split_rank, sequence.query_batch(), sequence.query_start + tile.first_position, tile.rows(), tile.first_head, tile.slice};
}

// See `stream_k.cuh`.
struct StreamK {
    float* values;
    float* lse;
    // One of these three is set, and says who combines the splits. For the last block to arrive there are semaphores
    // (`combine.cuh`), for a launch of its own an entry for each partial result (`combine_splits.cu`), and for cascade
    // attention an entry for each row, head and slice of the output (`combine_cascade.cu`).
    u64* semaphores;
    SplitInfo* split_infos;
    RowSplits* row_splits;
    // See `is_last_to_arrive` in `global_sync.cuh`.
    u64 semaphore_tag;
    u32 ranges;
    // The rows that each partial result has room for.
    u32 split_rows;
    // Sequences of at most this many queries are scheduled by stream-K, and the others' tiles keep all their keys.
    int most_queries;
    // What splitting a tile costs, in steps.
    u32 split_cost;
    // Whether tiles read the same keys, so that they should be split at the same places.
    u32 aligns_splits;
};

// A byte for each step of each row tile, from `classify_tiles.cu`. Zero means that the masks hide all of it.
enum Class : u8 { visible = 1, needs_dense_mask = 2, needs_block_mask = 4, needs_mask_rule = 8, needs_all_masks = 14 };

// The keys that each query has selected. A tile's steps then go over its query's slots, and not over the sequence.
struct Selection {
    Operand<const int> indices;
    u32 slots;
};

struct Work {
    Batch batch;
    Window window;
    Selection selection;
    // Null if no mask is classed.
    u8* classes;
    u32 class_stride;
    // The row tiles that one sequence has room for, or all in a packed batch; and those of all sequences.
    Divisor row_tiles, total_row_tiles;
    // Whether each group of heads has its own mask, and so its own rows in the table of classes.
    u32 classes_differ_by_head;
    Divisor head_groups, heads_per_kv_head;

    // From here to `last_group`, the static schedule: see `tile_scheduler.cuh`.
    u32 static_items;
    L2Swizzle<Divisor> swizzle;
    Halving halving;
    u32 rotation;
    FirstBand first_band;
    // Zigzag needs lengths with no jumps, so every other swizzle group before the last then goes shortest first.
    u32 zigzags, last_group;

    LptOrder order;
    StreamK stream_k;

    u32 head_tiles() const { return head_groups.value * Config::value_slices; }

    // The work tiles that share a row of classes, and so an entry of the order.
    u32 tiles_in_class_row() const { return classes_differ_by_head ? Config::value_slices : head_tiles(); }

    bool uses_stream_k(const Sequence& sequence) const { return Config::split_kv && sequence.queries <= stream_k.most_queries; }

    // Where a sequence's row tiles start among all. In a packed batch this leaves each enough room, with no prefix sum.
    u32 row_tile_offset(int index, int query_start) const {
        return Config::packed_queries ? u32(query_start) / tile_positions + index : index * row_tiles.value;
    }

    INLINE void set_positions(Tile& tile, int first, int end) const {
        tile.first_position = first;
        tile.end_position = min(end, tile.sequence.queries);
        tile.steps = steps_seen(window, tile.sequence, first, tile.last_position());
        if (Config::selects) tile.steps = {0, tile.sequence.is_bad() ? 0 : int(ceil_div(selection.slots, Config::tile_keys))};
    }

    // The tile is empty if the sequence does not reach it.
    INLINE Tile tile(const Sequence& sequence, int row_tile, u32 head_tile) const {
        const u32 head_group = head_tile / Config::value_slices;
        Tile tile;
        tile.sequence = sequence;
        set_positions(tile, row_tile * tile_positions, (row_tile + 1) * tile_positions);
        tile.first_head = head_group * Config::packed_heads;
        tile.kv_head = heads_per_kv_head.divide(tile.first_head);
        tile.slice = head_tile % Config::value_slices;
        tile.class_row = row_tile_offset(sequence.index, sequence.query_start) + row_tile;
        if (classes_differ_by_head) tile.class_row += head_group * total_row_tiles.value;
        tile.split = not_split;
        tile.splits = tile.split_rank = 0;
        return tile;
    }

    // For a row tile that is numbered among those of all sequences. `offsets_fit` is as for `Batch::sequence`.
    INLINE Tile tile_at(u32 number, u32 head_tile, bool offsets_fit = true) const {
        if constexpr (Config::packed_queries) {
            const auto first = [&](int index, int start) { return row_tile_offset(index, start); };
            Sequence sequence = batch.sequence(offsets_fit ? batch.search(number, first) : 0, offsets_fit);
            const int row_tile = number - row_tile_offset(sequence.index, sequence.query_start);
            // Only offsets that are out of order, or that do not start at zero, leave a row tile before its sequence.
            if (row_tile < 0) sequence.queries = 0;
            return tile(sequence, max(row_tile, 0), head_tile);
        }
        const int row_tile = row_tiles.take(number);
        return tile(batch.sequence(number), row_tile, head_tile);
    }

    // The first of the tiles that share this row of classes.
    INLINE Tile tile_of_class_row(u32 class_row, bool offsets_fit = true) const {
        const u32 number = total_row_tiles.take(class_row);
        return tile_at(number, class_row * Config::value_slices, offsets_fit);
    }
};
