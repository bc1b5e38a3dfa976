// Turns a block's index into tiles of query rows.
//
// A tile holds `packed_heads` query heads of one KV head, interleaved by position, so that they share its keys. Tiles
// of one head are neighbours, which keeps its keys in L2. A persistent causal grid takes each long tile with the
// matching short one: every unit then costs the same, and no counter is needed to balance them.
#pragma once
#include "attention/params.cuh"

constexpr int tile_positions = Config::tile_rows / Config::packed_heads;

struct Tile {
    Sequence sequence;
    int first_position, first_head, kv_head, split, slice;

    bool is_empty() const { return first_position >= sequence.queries; }

    int last_position() const { return min(first_position + tile_positions, sequence.queries) - 1; }

    int position(u32 row) const { return first_position + row / Config::packed_heads; }

    int head(u32 row) const { return first_head + row % Config::packed_heads; }

    bool has_row(u32 row) const { return position(row) <= last_position(); }
};

// `second` picks the short tile of a pair.
INLINE inline Tile locate_tile(const Params& params, u32 unit, bool second = false) {
    Tile tile;
    const int slot = params.slots.take(unit);
    tile.slice = unit % Config::value_slices;
    unit /= Config::value_slices;
    tile.first_head = params.head_groups.take(unit) * Config::packed_heads;
    tile.kv_head = params.heads_per_kv_head.divide(tile.first_head);
    tile.split = Config::split_keys ? params.splits.take(unit) : 0;
    // Later rows see more keys, so they go first.
    int row_tile = second ? slot : params.row_tiles - 1 - slot;
    if constexpr (Config::packed_queries) {
        // This leaves each sequence room for its tiles, and needs no prefix sum.
        const auto first_tile = [](int index, int start) { return u32(start) / tile_positions + index; };
        tile.sequence = params.batch.sequence(params.batch.search(row_tile, first_tile));
        row_tile -= first_tile(tile.sequence.index, tile.sequence.query_start);
        if (row_tile < 0) tile.sequence.queries = row_tile = 0;
    } else {
        tile.sequence = params.batch.sequence(unit);
        if (second && 2 * slot + 1 == params.row_tiles) row_tile = params.row_tiles;
    }
    tile.first_position = row_tile * tile_positions;
    return tile;
}

// Calls `work` for each of this block's tiles. All warps of a block get the same ones.
template <class Work> INLINE inline void for_each_tile(const Params& params, Work work) {
    const u32 paired = Config::window_right ? params.paired : 0;
    NO_UNROLL
    for (u32 unit = blockIdx.x, second = 0; unit < params.units; second ^= paired, unit += second ? 0 : gridDim.x) {
        const Tile tile = locate_tile(params, unit, second);
        // A cluster's block with no rows still loads its share of the keys.
        if (Config::cluster_blocks > 1 || !tile.is_empty()) work(tile);
    }
}
