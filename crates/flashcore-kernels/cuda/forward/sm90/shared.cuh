// What the producer and the consumers of Hopper's attention share: its parameter, and the layout of shared memory.
#pragma once
#include "flashcore/tma.cuh"
#include "forward/epilogue.cuh"

// A latent kernel's two consumers share their rows, and its tile may have a second block for more.
constexpr int block_rows = Config::tile_rows / Config::blocks_per_tile;
constexpr int consumers = block_rows / 64 * Config::column_slices;
constexpr int consumer_warps = 4 * consumers;
constexpr int tile_keys = Config::tile_keys;

inline int first_row_of_block() { return Config::blocks_per_tile > 1 ? block_rows * cluster_rank() : 0; }

// The warps that fill a stage by hand: see `gatherer.cuh` and `transposer.cuh`.
constexpr int gathering_warps = 2;
constexpr int transposing_warps = 3;
constexpr bool transposes_values = sizeof(ValueFactor) == 1;

// TMA clips at the tensor's edge, and not at that of the keys which a sequence sees. Gathering leaves zeros outside those.
constexpr bool loads_keys_before_first = !Config::gathers && Config::window_left;
constexpr bool loads_keys_past_end = !Config::gathers && (keys_are_ragged || has_unseen_last_keys);

constexpr u32 larger(u32 a, u32 b) { return a > b ? a : b; }

// A tile lies in shared memory as chunks of 128 bytes of each row, the width of the swizzle.
constexpr u32 chunk_columns = 128 / sizeof(KeyFactor);
constexpr u32 head_chunks = ceil_div(Config::head_dim, chunk_columns);
constexpr u32 query_chunk_bytes = block_rows * 128;
constexpr u32 key_chunk_bytes = tile_keys * 128;
// What is loaded into the two pipelines. In a latent kernel they hold the first and the later columns of a key, and the
// second has room for a chunk that is no part of a value.
constexpr u32 key_chunks = Config::latent ? Config::value_columns / 128 : head_chunks;
constexpr u32 value_chunks = Config::latent ? larger(head_chunks - key_chunks, key_chunks) : ceil_div(Config::value_columns, chunk_columns);
constexpr int first_value_column = Config::latent ? chunk_columns * key_chunks : 0;
constexpr u32 query_bytes = head_chunks * query_chunk_bytes;
constexpr u32 key_bytes = key_chunks * key_chunk_bytes;
constexpr u32 value_bytes = (Config::latent ? larger(value_chunks, key_chunks + 1) : value_chunks) * key_chunk_bytes;
constexpr u32 transposed_bytes = transposes_values ? ceil_div(tile_keys, 128) * Config::value_columns * 128 : 0;

// The producer finds each tile ahead and hands it over. Consumers read it where they need it, and keep none of it in
// registers. The producer may be this many tiles ahead of the last row that is being written.
constexpr int handover_stages = 3;

struct Handover {
    // A sequence of -1 ends the block's work.
    Tile tile;
    // Whether its results are NaN. For a bad page or selected key, it is set before that stage of V is filled.
    alignas(16) u32 is_spoiled;
};

struct Sm90Params {
    TensorMap q, k, v;
    Params common;
    // The rows of a box of Q. One that lies mostly outside its tensor is slow, so this is less where Q is short.
    u32 query_box_rows;
};

// What the two consumers of a latent kernel tell each other, and what they are told of selected keys.
struct Exchange {
    // A pair for each thread's two rows, from each consumer.
    float2 row_maxes[64];
    // One consumer may be a tile ahead of the other.
    float sums[handover_stages][2 * 64];
    int slots[Config::stages][tile_keys];
};

struct Shared {
    static constexpr u32 keys_at = Config::query_stages * query_bytes;
    static constexpr u32 values_at = keys_at + Config::stages * key_bytes;
    static constexpr u32 transposed_at = values_at + Config::stages * value_bytes;
    static constexpr u32 staging_at = transposed_at + Config::stages * transposed_bytes;
    static constexpr u32 handovers_at = staging_at + (Config::latent ? sizeof(Exchange) : consumer_warps * staging_bytes);
    static constexpr u32 barriers_at = handovers_at + handover_stages * sizeof(Handover);
    static constexpr u32 cache_pipelines = transposes_values ? 3 : 2;
    static_assert(barriers_at + 16 * (handover_stages + Config::query_stages + cache_pipelines * Config::stages) == Config::shared_bytes);

    using CachePipeline = Pipeline<Config::stages, Config::cluster_blocks>;

    u32 base = shared_base();
    Pipeline<handover_stages> tiles{base + barriers_at, "pipeline of tiles"};
    Pipeline<Config::query_stages> queries{tiles.barriers + tiles.barrier_bytes, "pipeline of queries"};
    CachePipeline keys{queries.barriers + queries.barrier_bytes, "pipeline of keys"};
    CachePipeline values{keys.barriers + keys.barrier_bytes, "pipeline of values"};
    // Each warp's own places in the pipelines.
    PipelineState<handover_stages> tile_at;
    PipelineState<Config::query_stages> query_at;
    PipelineState<Config::stages> key_at, value_at;

    // The pipeline that TMA fills with V. It is the consumers' own, unless V is transposed for them.
    CachePipeline loaded_values() const {
        return transposes_values ? CachePipeline{values.barriers + values.barrier_bytes, "pipeline of loaded values"} : values;
    }

    // By one thread, before the block synchronises.
    void init_barriers() const {
        constexpr u32 filling_warps = Config::gathers ? gathering_warps : 1;
        tiles.init(consumer_warps + (Config::gathers ? 2 * gathering_warps : transposes_values ? transposing_warps : 0));
        queries.init(consumer_warps, filling_warps);
        keys.init(Config::latent ? 4 : consumer_warps, filling_warps);
        values.init(consumer_warps, transposes_values ? transposing_warps : filling_warps);
        if (transposes_values) loaded_values().init(transposing_warps);
        publish_barriers();
    }

    u32 query(u32 stage) const { return base + stage * query_bytes; }

    u32 key(u32 stage) const { return base + keys_at + stage * key_bytes; }

    u32 loaded_value(u32 stage) const { return base + values_at + stage * value_bytes; }

    u32 value(u32 stage) const { return transposes_values ? base + transposed_at + stage * transposed_bytes : loaded_value(stage); }

    u32 staging(int warp) const { return base + staging_at + warp * staging_bytes; }

    float2* row_maxes() const { return shared_array<Exchange>(staging_at)->row_maxes; }

    float* sums() const { return shared_array<Exchange>(staging_at)->sums[tile_at.stage]; }

    int* slots(u32 stage) const { return shared_array<Exchange>(staging_at)->slots[stage]; }

    Handover& handover() const { return shared_array<Handover>(handovers_at)[tile_at.stage]; }

    // After the tile's last step.
    bool tile_is_spoiled() const { return (is_ragged || Config::selects) && handover().is_spoiled; }

    // The block's next tile, or null after the last. The whole warp takes part.
    INLINE const Tile* await_tile() const {
        tiles.wait_full(tile_at);
        const Tile* tile = &handover().tile;
        return uniform(tile->sequence.index) < 0 ? nullptr : tile;
    }

    INLINE void release_tile() {
        __syncwarp();
        tiles.release(tile_at);
    }
};
