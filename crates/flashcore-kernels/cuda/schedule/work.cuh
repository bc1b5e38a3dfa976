// The work of one call, as every launch of it is told. `gpu/work.rs` has the same layout.
//
// A **slot** is room for one row tile of one sequence. Each of a slot's **members** is a tile: there is one for each group of
// packed heads and each slice of V. Blocks take **units** of work: first the whole tiles, then the shares of the stream.
#pragma once
#include "schedule/tile.cuh"

// Whole tiles go longest first, so that short ones even out the end. But tiles that read the same keys should run at
// about the same time, while those are in L2. So members go in **sections**, each of which is sorted on its own. A
// section that is not full comes first, where it does least harm.
template <class Divisor> struct Sections {
    // In members, and in units.
    Divisor first_size, size;
    u32 first_units;
    Divisor units;

    // Gives the unit's member and section, and returns the rank of its slot, the longest being 0.
    u32 locate(u32 unit, u32& member, u32& section) const {
        if (unit < first_units) {
            section = 0;
            member = first_size.take(unit);
            return unit;
        }
        section = unit - first_units;
        u32 rank = units.take(section);
        member = (first_units ? first_size.value : 0) + section * size.value + size.take(rank);
        section += first_units != 0;
        return rank;
    }
};

// What `order_tiles.cu` leaves, where the lengths of tiles are known only on the device. It sorts each chunk of slots.
struct Order {
    struct alignas(8) Chunk {
        u32 tiles, section_size;
    };

    struct alignas(16) Entry {
        int sequence, row_tile, head_group;
        u32 offsets_fit;
    };

    // Counts the units that blocks have taken after their first. It is null if the slots are not sorted.
    u32* tickets;
    Chunk* chunks;
    Entry* entries;
    u32 chunk_count, chunk_slots;
};

// What a block leaves for `merge_parts.cu` beside its part of a tile's result.
struct alignas(16) Part {
    // The tile's parts, which is zero if this place is unused, and which of them this is.
    int count, rank;
    int batch, first_row, rows, first_head, slice;
};

// See `shares.cuh`.
struct StreamK {
    Part* parts;
    float* values;
    float* lse;
    u32 shares;
    // The rows that each place has room for.
    u32 split_rows;
    // Sequences of at most this many queries are in the stream, and the others' tiles are whole.
    int most_queries;
    // What cutting a tile costs, in steps.
    u32 cut_steps;
    // Whether tiles read the same keys, so that they should be cut at the same places.
    u32 cuts_alike;
};

// A byte for each step of each slot, from `classify_tiles.cu`. Zero means that the masks hide all of it.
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
    // The slots of one sequence, or of all in a packed batch.
    Divisor row_tiles;
    // The slots of all sequences. If heads have their own masks, each group of heads has as many again.
    Divisor total_row_tiles;
    u32 heads_have_slots;
    Divisor head_groups, heads_per_kv_head;
    // These two are for slots that are not sorted.
    u32 whole_tiles;
    Sections<Divisor> sections;
    // Whether persistent blocks take them back and forth, which pairs long tiles with short ones. That needs lengths
    // with no jumps, so every other section before the last then goes shortest first.
    u32 snakes, last_section;
    Order order;
    StreamK stream_k;

    u32 members() const { return head_groups.value * Config::value_slices; }

    bool is_streamed(const Sequence& sequence) const { return Config::split_kv && sequence.queries <= stream_k.most_queries; }

    // In a packed batch, this leaves each sequence room for its tiles and needs no prefix sum.
    u32 row_tile_offset(int index, int query_start) const {
        return Config::packed_queries ? u32(query_start) / tile_positions + index : index * row_tiles.value;
    }

    // The tile is empty if the sequence does not reach it.
    INLINE Tile tile(const Sequence& sequence, int row_tile, u32 member) const {
        const u32 head_group = member / Config::value_slices;
        Tile tile;
        tile.sequence = sequence;
        tile.first_position = row_tile * tile_positions;
        tile.first_head = head_group * Config::packed_heads;
        tile.kv_head = heads_per_kv_head.divide(tile.first_head);
        tile.slice = member % Config::value_slices;
        tile.steps = steps_seen(window, sequence, tile.first_position, tile.last_position());
        if (Config::selects) tile.steps = {0, sequence.is_bad() ? 0 : int(ceil_div(selection.slots, Config::tile_keys))};
        tile.class_row = row_tile_offset(sequence.index, sequence.query_start) + row_tile;
        if (heads_have_slots) tile.class_row += head_group * total_row_tiles.value;
        tile.split = no_part;
        return tile;
    }

    // For a slot among those of all sequences. `offsets_fit` is as for `Batch::sequence`.
    INLINE Tile tile_at(u32 slot, u32 member, bool offsets_fit = true) const {
        if constexpr (Config::packed_queries) {
            const auto first = [&](int index, int start) { return row_tile_offset(index, start); };
            Sequence sequence = batch.sequence(offsets_fit ? batch.search(slot, first) : 0, offsets_fit);
            const int row_tile = slot - row_tile_offset(sequence.index, sequence.query_start);
            // Only offsets that are out of order, or that do not start at zero, leave a slot before its sequence.
            if (row_tile < 0) sequence.queries = 0;
            return tile(sequence, max(row_tile, 0), member);
        }
        const int row_tile = row_tiles.take(slot);
        return tile(batch.sequence(slot), row_tile, member);
    }

    // For a slot among those of all sequences and, if they have their own, all groups of heads.
    INLINE Tile first_tile_in_slot(u32 slot, bool offsets_fit = true) const {
        const u32 own_slot = total_row_tiles.take(slot);
        return tile_at(own_slot, slot * Config::value_slices, offsets_fit);
    }
};
