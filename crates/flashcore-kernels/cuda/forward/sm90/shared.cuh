// What the producer and the consumers of Hopper's attention share: its parameter, and the layout of shared memory.
#pragma once
#include "flashcore/tma.cuh"
#include "forward/epilogue.cuh"

constexpr int consumers = Config::tile_rows / 64;
constexpr int consumer_warps = 4 * consumers;
constexpr int tile_keys = Config::tile_keys;

// A tile lies in shared memory as chunks of 64 columns, the width of the swizzle.
constexpr u32 head_chunks = ceil_div(Config::head_dim, 64);
constexpr u32 value_chunks = ceil_div(Config::value_columns, 64);
constexpr u32 query_chunk_bytes = Config::tile_rows * 128;
constexpr u32 key_chunk_bytes = tile_keys * 128;
constexpr u32 query_bytes = head_chunks * query_chunk_bytes;
constexpr u32 key_bytes = head_chunks * key_chunk_bytes;
constexpr u32 value_bytes = value_chunks * key_chunk_bytes;

// The producer finds each tile ahead and hands it over. Consumers read it where they need it, and keep none of it in
// registers. The producer may be this many tiles ahead of the last row that is being written.
constexpr int handover_stages = 3;

struct Handover {
    // A sequence of -1 ends the block's work.
    Tile tile;
    // Set before the stage of V that it concerns is filled.
    alignas(16) u32 has_stray_page;
};

struct Sm90Params {
    TensorMap q, k, v;
    Params common;
    // The rows of a box of Q. One that lies mostly outside its tensor is slow, so this is less where Q is short.
    u32 query_box_rows;
};
static_assert(sizeof(Sm90Params) == Config::params_bytes);

struct Shared {
    static constexpr u32 keys_at = Config::query_stages * query_bytes;
    static constexpr u32 values_at = keys_at + Config::stages * key_bytes;
    static constexpr u32 staging_at = values_at + Config::stages * value_bytes;
    static constexpr u32 handovers_at = staging_at + consumer_warps * staging_bytes;
    static constexpr u32 barriers_at = handovers_at + handover_stages * sizeof(Handover);
    static_assert(barriers_at + 16 * (handover_stages + Config::query_stages + 2 * Config::stages) == Config::shared_bytes);

    u32 base = shared_base();
    Ring<handover_stages> tiles{base + barriers_at, "ring of tiles"};
    Ring<Config::query_stages> queries{tiles.barriers + tiles.barrier_bytes, "ring of queries"};
    Ring<Config::stages, Config::cluster_blocks> keys{queries.barriers + queries.barrier_bytes, "ring of keys"};
    Ring<Config::stages, Config::cluster_blocks> values{keys.barriers + keys.barrier_bytes, "ring of values"};
    // Each warp's own places in the rings.
    Cursor<handover_stages> tile_at;
    Cursor<Config::query_stages> query_at;
    Cursor<Config::stages> key_at, value_at;

    // By one thread, before the block synchronises.
    void init_barriers() const {
        tiles.init(consumer_warps);
        queries.init(consumer_warps);
        keys.init(consumer_warps);
        values.init(consumer_warps);
        publish_barriers();
    }

    u32 query(u32 stage) const { return base + stage * query_bytes; }

    u32 key(u32 stage) const { return base + keys_at + stage * key_bytes; }

    u32 value(u32 stage) const { return base + values_at + stage * value_bytes; }

    u32 staging(int warp) const { return base + staging_at + warp * staging_bytes; }

    Handover& handover() const { return shared_array<Handover>(handovers_at)[tile_at.stage]; }
};
