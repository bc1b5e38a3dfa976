// A work tile of the backward pass is one tile of keys, whose dK and dV a block sums over the tiles of queries that see it.
// Each of those, of one head, is a step. `planner.cuh` lists the work tiles, and blocks take them from an atomic counter.
//
// A semaphore for each tile of dQ makes the key tiles of a head add to it in a fixed order, so the sum is deterministic. The
// list has them in that order, so a block only ever waits for one that is already running.
#pragma once
#include "schedule/work.cuh"

struct alignas(16) WorkTile {
    Sequence sequence;
    int key_tile, kv_head, first_head;
    Steps row_tiles;
    u32 row_tile_offset;
    // The splits of a long tile take its steps in turn, so that each keeps pace with the neighbouring key tiles. Each writes a
    // partial dK and dV, and the last to end adds them up.
    u32 first_partial;
    u16 split, splits;
    // So many of its head's first key tiles are listed from the last to the first. The others follow them in order.
    int reversed_key_tiles;
    // It takes so many of its first row tiles from the first on, and then the others from the last back.
    int ascending_row_tiles;

    int first_key() const { return key_tile * Config::tile_keys; }

    // It may be more than a tile.
    int keys_left() const { return sequence.keys - first_key(); }
};
static_assert(sizeof(WorkTile) == 64);

// Whether a sequence's first key tiles are its longest. The planner then chooses the order of each swizzle group.
constexpr bool is_triangular = Config::window_right && !Config::window_left;

// The most warps of a block that hold dK and dV.
constexpr int summing_warps = 8;

struct WorkList {
    WorkTile* list;
    // The length of the list, and how many of its entries blocks have taken.
    u32* count;
    u32* tile_counter;
    float* partials;
    // For each partial result and each warp: the splits that have ended, if it is a tile's first.
    u32* split_semaphores;
    u32 capacity, partial_capacity;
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
