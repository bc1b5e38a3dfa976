// A **work tile** of the backward pass: one tile of keys, whose dK and dV a block sums over the tiles of queries that see it.
// Each of those, of one head, is a **step**. `planner.cuh` lists the work tiles, and blocks take them by ticket.
//
// The key tiles of a head add to a record's dQ in turn, which makes the sum deterministic. They come in that order in the
// list, so a block only ever waits for one that is already running.
#pragma once
#include "schedule/work.cuh"

struct alignas(16) WorkTile {
    Sequence sequence;
    int key_tile, kv_head;
    int first_head, heads;
    Steps row_tiles;
    u32 row_tile_offset;
    // A long tile is cut into parts. Each leaves its dK and dV in a place, and the last to end adds them up.
    u32 first_partial;
    int split, splits;

    int first_key() const { return key_tile * Config::tile_keys; }

    // It may be more than a tile.
    int keys_left() const { return sequence.keys - first_key(); }
};
static_assert(sizeof(WorkTile) == 64);

// The most warps of a block that hold dK and dV.
constexpr int summing_warps = 8;

struct WorkList {
    WorkTile* list;
    // The length of the list, and the tickets that have been taken.
    u32* count;
    u32* tile_counter;
    float* partials;
    // For each place and each warp: the parts that have ended, if it is a tile's first place.
    u32* split_semaphores;
    u32 capacity, place_capacity;
    // The blocks that run at once, and the steps whose Q, d_out and sums fit L2.
    u32 resident_blocks, steps_in_l2;
};

// The tiles of queries that see any of a tile's keys. It is the inverse of `steps_seen`.
inline Steps row_tiles_seeing(const Window& window, const Sequence& sequence, int key_tile) {
    const int first_key = key_tile * Config::tile_keys;
    const int last_key = min(first_key + Config::tile_keys, sequence.keys) - 1;
    const int first_query = window.first_query(sequence, first_key);
    const int end_query = window.end_query(sequence, last_key);
    const int first = u32(first_query) / Config::tile_rows;
    return {first, first_query < end_query ? int(ceil_div(end_query, Config::tile_rows)) : first};
}
