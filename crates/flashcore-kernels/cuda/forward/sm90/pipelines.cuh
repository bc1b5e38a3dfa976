// The pipelines that join the producer to the consumers in each of Hopper's attention kernels. The host lays out shared
// memory (`sm90/layout.rs`), and passes each region's offset, size and stage count as settings.
#pragma once
#include "flashcore/tma.cuh"
#include "forward/epilogue.cuh"

// A consumer is a warpgroup with 64 query rows. Two consumers may split the columns of the same rows, and the two blocks
// of a cluster may then split a tile's rows.
constexpr int consumer_rows = 64;
constexpr int block_rows = Config::tile_rows / Config::blocks_per_tile;
constexpr int consumers = block_rows / consumer_rows * Config::column_slices;
constexpr int consumer_warps = 4 * consumers;
constexpr int tile_keys = Config::tile_keys;

inline int first_row_of_block() { return Config::blocks_per_tile > 1 ? block_rows * cluster_rank() : 0; }

// Q, K and V lie in shared memory as chunks. A chunk holds 128 bytes of each row, which is the width of the swizzle.
template <class T> constexpr int chunk_columns = 128 / sizeof(T);
template <class T> constexpr int chunks_of(int columns) { return ceil_div(columns, chunk_columns<T>); }
constexpr u32 query_chunk_bytes = block_rows * 128;
constexpr u32 key_chunk_bytes = tile_keys * 128;

struct Sm90Params {
    TensorMap q, k, v;
    Params common;
    // The rows in a TMA box of Q. A box that lies mostly outside its tensor is slow, so a short Q gets a short box.
    u32 query_box_rows;
};

// A pipeline's barriers and stages, and the calling warp's position in it.
template <int Stages, int Blocks = 1> struct StagedPipeline {
    using State = PipelineState<Stages>;
    Pipeline<Stages, Blocks> barriers;
    u32 stages_at, stage_bytes;
    State at;

    StagedPipeline(u32 stages_at, u32 stage_bytes, u32 barriers_at, const char* name)
        : barriers{shared_base() + barriers_at, name}, stages_at(stages_at), stage_bytes(stage_bytes) {}

    u32 stage(State state) const { return shared_base() + stages_at + state.stage * stage_bytes; }

    u32 stage() const { return stage(at); }

    template <class T> T* data(State state) const { return shared_array<T>(stages_at + state.stage * stage_bytes); }

    State next() const {
        State state = at;
        state.advance();
        return state;
    }

    void wait_full() const { barriers.wait_full(at); }

    void wait_empty() const { barriers.wait_empty(at); }

    void release() { barriers.release(at); }

    // Each warp that has filled its part of the stage with ordinary stores calls this.
    void publish() {
        __syncwarp();
        if (lane_index() == 0) barriers.full(at).arrive();
        at.advance();
    }
};

// The producer runs the tile scheduler and hands each work tile over in shared memory. The consumers read its fields where
// they need them, which saves them registers.
struct Handover {
    // A sequence index of -1 ends the block's work.
    Tile tile;
    // Whether the tile's results are NaN. For a bad page or selected key, this is set before that stage of V is filled.
    alignas(16) u32 is_spoiled;
};

static_assert(sizeof(Handover) <= Config::handover_bytes);
static_assert((Config::query_at | Config::key_at | Config::value_at) % 1024 == 0, "the swizzle repeats after 1024 bytes");

// Each kernel extends this with its own regions, and with `init_barriers`.
struct Pipelines {
    StagedPipeline<Config::handover_stages> tiles{Config::handover_at, Config::handover_bytes, Config::handover_barriers_at,
                                                  "pipeline of tiles"};
    StagedPipeline<Config::query_stages> queries{Config::query_at, Config::query_bytes, Config::query_barriers_at,
                                                 "pipeline of queries"};
    StagedPipeline<Config::key_stages, Config::cluster_blocks> keys{Config::key_at, Config::key_bytes, Config::key_barriers_at,
                                                                    "pipeline of keys"};
    StagedPipeline<Config::value_stages, Config::cluster_blocks> values{Config::value_at, Config::value_bytes,
                                                                        Config::value_barriers_at, "pipeline of values"};

    Handover& handover() const { return *tiles.data<Handover>(tiles.at); }

    // The answer is final once the tile's last stage of V has arrived.
    bool tile_is_spoiled() const { return (is_ragged || Config::selects) && handover().is_spoiled; }

    // Returns the tile at this position, or null after the block's last. The whole warp takes part.
    INLINE const Tile* await_tile(PipelineState<Config::handover_stages> at) const {
        tiles.barriers.wait_full(at);
        const Tile* tile = &tiles.data<Handover>(at)->tile;
        __builtin_assume(tile != nullptr);
        return uniform(tile->sequence.index) < 0 ? nullptr : tile;
    }

    INLINE void release_tile() {
        __syncwarp();
        tiles.release();
    }

    // Calls `visit` with each tile that the producer hands over.
    template <class Visit> INLINE void follow_tiles(Visit visit) {
        NO_UNROLL
        while (const Tile* tile = await_tile(tiles.at)) {
            visit(*tile);
            release_tile();
        }
    }
};
