// The tile scheduler gives a block its work tiles. The whole warp takes part. With a tile counter or stream-K, only one warp
// of a block may run it.
//
// A plain grid has a block for each work item, and the hardware starts them in order. Persistent blocks take one item in each
// wave. Where the lengths were sorted on the device they take it from an atomic counter. Otherwise the schedule is static:
//
// - Causal tiles go in LPT order, and every other wave is reversed (zigzag), which pairs long tiles with short ones. Where
//   that leaves them uneven, two bands of blocks zigzag apart: one over the longest tiles, and one over the rest.
// - Where only each head's last row tile is short, each wave is rotated, so that all blocks get short tiles equally often.
#pragma once
#include "schedule/stream_k.cuh"

// Division by a number that only the device knows.
struct PlainDivisor {
    u32 value;

    u32 take(u32& number) const {
        const u32 quotient = number / value;
        const u32 remainder = number - quotient * value;
        number = quotient;
        return remainder;
    }
};

class TileScheduler {
    u32 wave = 0;
    // Of packed queries in a static schedule. The block's first tile checks them.
    bool offsets_fit = true;
    StreamKRange range;

    static bool is_sorted(const Work& work) { return Config::sorts && work.order.tile_counter; }

    INLINE static u32 zigzag(const Work& work, u32 wave, u32 block, u32 blocks) {
        const FirstBand& first = work.first_band;
        const bool is_in_first = block < first.blocks;
        if (is_in_first && wave >= first.waves) return work.static_items;
        const u32 size = is_in_first ? first.blocks : blocks - first.blocks;
        const u32 place = is_in_first ? block : block - first.blocks;
        return (is_in_first ? 0 : first.blocks * first.waves) + wave * size + (wave % 2 == 1 ? size - 1 - place : place);
    }

    INLINE u32 take_item(const Work& work) {
        const u32 taken = wave++;
        // Blocks that share their tiles count as one.
        const u32 block = blockIdx.x / Config::blocks_per_tile;
        const u32 blocks = gridDim.x / Config::blocks_per_tile;
        if (Config::window_right && !is_sorted(work) && work.zigzags) return zigzag(work, taken, block, blocks);
        if (taken == 0) return block;
        if (is_sorted(work)) return blocks + uniform(lane_index() == 0 ? atomicAdd(work.order.tile_counter, 1) : 0);
        return taken * blocks + (work.rotation > 0 ? (block + taken * work.rotation) % blocks : block);
    }

    INLINE static Rows locate_rows(const Halving& halving, u32& index) { return Config::half_positions > 0 ? halving.locate(index) : Rows::all; }

    INLINE static void keep_rows(const Work& work, Tile& tile, Rows rows) {
        if (rows == Rows::all) return;
        const int middle = tile.first_position + Config::half_positions;
        const bool is_first = rows == Rows::first_half;
        work.set_positions(tile, is_first ? tile.first_position : middle, is_first ? middle : tile.end_position);
    }

    // These two give the item's tile. If the item is a stream-K range they return false, and leave its number in `index`.
    INLINE static bool find_sorted(const Work& work, u32& index, Tile& tile) {
        const LptOrder& order = work.order;
        const u32 head_tiles = work.tiles_in_class_row();
        const auto items_of = [&](int chunk) { return order.chunks[chunk].row_tiles * head_tiles + order.chunks[chunk].halving.count; };
        const PlaceInItems place = settle({0, index}, order.chunk_count, items_of);
        index = place.offset;
        if (place.index == order.chunk_count) return false;
        const auto [row_tiles, size, halving] = order.chunks[place.index];
        const Rows rows = locate_rows(halving, index);
        const u32 first_size = head_tiles % size;
        const L2Swizzle<PlainDivisor> swizzle{{first_size}, {size}, first_size * row_tiles, {size * row_tiles}};
        u32 head_tile, group;
        const LptOrder::Entry entry = order.entries[place.index * order.chunk_capacity + swizzle.locate(index, head_tile, group)];
        const Sequence sequence = work.batch.sequence(entry.sequence, entry.offsets_fit);
        tile = work.tile(sequence, entry.row_tile, entry.head_group * Config::value_slices + head_tile);
        keep_rows(work, tile, rows);
        return true;
    }

    INLINE bool find_static(const Work& work, u32& index, Tile& tile) {
        if (index >= work.static_items) {
            index -= work.static_items;
            return false;
        }
        const Rows rows = locate_rows(work.halving, index);
        // Here the swizzle runs over the head tiles of all sequences. Later rows see more keys, so they rank first.
        u32 head_tile, group;
        const u32 rank = work.swizzle.locate(index, head_tile, group);
        const u32 row_tile = (work.last_group - group) & work.zigzags ? rank : work.row_tiles.value - 1 - rank;
        if constexpr (Config::packed_queries) {
            if (wave == 1) offsets_fit = work.batch.expect_query_offsets();
            tile = work.tile_at(row_tile, head_tile, offsets_fit);
        } else {
            u32 sequence = head_tile / Config::value_slices;
            const u32 head_group = work.head_groups.take(sequence);
            tile = work.tile(work.batch.sequence(sequence), row_tile, head_group * Config::value_slices + head_tile % Config::value_slices);
        }
        keep_rows(work, tile, rows);
        return true;
    }

  public:
    // The work item that the last tile came from.
    u32 item;

    INLINE bool next(const Work& work, Tile& tile) {
        NO_UNROLL
        while (true) {
            if (Config::split_kv && range.next(work, tile)) return true;
            if (!Config::persistent && wave > 0) return false;
            u32 index = item = take_item(work);
            if (is_sorted(work) ? find_sorted(work, index, tile) : find_static(work, index, tile)) {
                // A cluster's block with no rows still loads its half of the keys.
                if (Config::cluster_blocks > Config::blocks_per_tile || !tile.is_empty()) return true;
            } else if (Config::split_kv && index < work.stream_k.ranges) {
                range.begin(work, index);
            } else {
                return false;
            }
        }
    }
};
