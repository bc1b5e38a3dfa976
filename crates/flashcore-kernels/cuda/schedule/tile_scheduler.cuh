// Gives a block its tiles. The whole warp takes part, and where there are tickets or shares, only one warp of the block.
//
// A plain grid has a block for each unit, and the hardware starts them in order. Persistent blocks take sorted slots by
// ticket, and others in turn, which needs no counter.
#pragma once
#include "schedule/shares.cuh"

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
    u32 round = 0;
    // Of packed queries whose slots are not sorted. The block's first tile checks them.
    bool offsets_fit = true;
    Share share;

    static bool is_sorted(const Work& work) { return Config::sorts && work.order.tickets; }

    INLINE u32 take_unit(const Work& work) {
        const u32 taken = round++;
        // Blocks that share their tiles count as one.
        const u32 block = blockIdx.x / Config::blocks_per_tile;
        const u32 blocks = gridDim.x / Config::blocks_per_tile;
        if (taken == 0) return block;
        if (is_sorted(work)) return blocks + uniform(lane_index() == 0 ? atomicAdd(work.order.tickets, 1) : 0);
        return taken * blocks + (taken & work.snakes ? blocks - 1 - block : block);
    }

    // These two give the unit's tile; or they return false, and take the count of whole tiles off `unit`.
    INLINE static bool find_in_order(const Work& work, u32& unit, Tile& tile) {
        const Order& order = work.order;
        const u32 members = work.heads_have_slots ? Config::value_slices : work.members();
        const auto units_of = [&](int chunk) { return order.chunks[chunk].tiles * members; };
        const PlaceInItems place = settle({0, unit}, order.chunk_count, units_of);
        unit = place.offset;
        if (place.index == order.chunk_count) return false;
        const auto [tiles, size] = order.chunks[place.index];
        const u32 first_size = members % size;
        const Sections<PlainDivisor> sections{{first_size}, {size}, first_size * tiles, {size * tiles}};
        u32 member, section;
        const Order::Entry entry = order.entries[place.index * order.chunk_slots + sections.locate(unit, member, section)];
        const Sequence sequence = work.batch.sequence(entry.sequence, entry.offsets_fit);
        tile = work.tile(sequence, entry.row_tile, entry.head_group * Config::value_slices + member);
        return true;
    }

    INLINE bool find_by_position(const Work& work, u32& unit, Tile& tile) {
        if (unit >= work.whole_tiles) {
            unit -= work.whole_tiles;
            return false;
        }
        // Here the sections take in all sequences. Later rows see more keys, so they rank first.
        u32 member, section;
        const u32 rank = work.sections.locate(unit, member, section);
        const u32 row_tile = (work.last_section - section) & work.snakes ? rank : work.row_tiles.value - 1 - rank;
        if constexpr (Config::packed_queries) {
            if (round == 1) offsets_fit = work.batch.expect_query_offsets();
            tile = work.tile_at(row_tile, member, offsets_fit);
        } else {
            u32 sequence = member / Config::value_slices;
            const u32 head_group = work.head_groups.take(sequence);
            tile = work.tile(work.batch.sequence(sequence), row_tile, head_group * Config::value_slices + member % Config::value_slices);
        }
        return true;
    }

  public:
    // The unit that the last tile came from.
    u32 unit;

    INLINE bool next(const Work& work, Tile& tile) {
        NO_UNROLL
        while (true) {
            if (Config::split_kv && share.next(work, tile)) return true;
            if (!Config::persistent && round > 0) return false;
            u32 rest = unit = take_unit(work);
            if (is_sorted(work) ? find_in_order(work, rest, tile) : find_by_position(work, rest, tile)) {
                // A cluster's block with no rows still loads its share of the keys.
                if (Config::cluster_blocks > Config::blocks_per_tile || !tile.is_empty()) return true;
            } else if (Config::split_kv && rest < work.stream_k.shares) {
                share.begin(work, rest);
            } else {
                return false;
            }
        }
    }
};
