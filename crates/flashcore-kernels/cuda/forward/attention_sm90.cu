// Hopper attention: one warp feeds tiles of Q, K and V by TMA to warpgroups of 64 query rows each.
//
// A consumer starts the next tile's QK^T and the last tile's PV together, and computes the new softmax while PV runs.
// With several consumers, each waits its turn to start those products, so one's softmax hides behind another's.
// The two blocks of a cluster have neighbouring tiles of one head, and each loads half of K and V for both.
#include "attention/epilogue.cuh"
#include "flashcore/tma.cuh"
#include "flashcore/wgmma.cuh"

constexpr int consumers = Config::tile_rows / 64, consumer_warps = 4 * consumers;
constexpr int tile_keys = Config::tile_keys, value_columns = Config::value_columns;
constexpr bool keys_are_ragged = Config::packed_keys || Config::key_counts;

// A tile lies in shared memory as chunks of 64 columns, the width of the swizzle.
constexpr u32 head_chunks = ceil_div(Config::head_dim, 64), value_chunks = value_columns / 64;
constexpr u32 query_chunk_bytes = Config::tile_rows * 128, key_chunk_bytes = tile_keys * 128;
constexpr u32 query_bytes = head_chunks * query_chunk_bytes;
constexpr u32 key_bytes = head_chunks * key_chunk_bytes, value_bytes = value_chunks * key_chunk_bytes;

// Named barriers: 0 is the block's, then one for the consumers together and one for each consumer's turn.
constexpr int tail_barrier = 1, first_turn_barrier = 2;

// Q is read once. K and V are read by each tile of their head, or once if there is only one.
constexpr Eviction query_eviction = Config::cache_hints ? Eviction::first : Eviction::normal;
constexpr Eviction key_eviction = Config::cache_hints && Config::keys_are_reused ? Eviction::last : query_eviction;

struct Sm90Params {
    TensorMap q, k, v;
    Params common;
};
static_assert(sizeof(Sm90Params) == Config::params_bytes);

struct Shared {
    static constexpr u32 keys_at = Config::query_stages * query_bytes;
    static constexpr u32 values_at = keys_at + Config::stages * key_bytes;
    static constexpr u32 staging_at = values_at + Config::stages * value_bytes;
    static constexpr u32 barriers_at = staging_at + consumer_warps * staging_bytes;
    static_assert(barriers_at + 16 * (Config::query_stages + 2 * Config::stages) == Config::shared_bytes);

    u32 base = shared_base();
    Ring<Config::query_stages> queries{base + barriers_at, "ring of queries"};
    Ring<Config::stages, Config::cluster_blocks> keys{queries.barriers + queries.barrier_bytes, "ring of keys"};
    Ring<Config::stages, Config::cluster_blocks> values{keys.barriers + keys.barrier_bytes, "ring of values"};
    // Each warp's own places in the rings.
    Cursor<Config::query_stages> query_at;
    Cursor<Config::stages> key_at, value_at;

    u32 query(u32 stage) const { return base + stage * query_bytes; }

    u32 key(u32 stage) const { return base + keys_at + stage * key_bytes; }

    u32 value(u32 stage) const { return base + values_at + stage * value_bytes; }
};

template <int Chunks>
INLINE inline void load_keys(const TensorMap& map, const Batch& batch, const Tile& tile, int first_key, u32 to,
                             MBarrier done) {
    constexpr int loaders = Config::cluster_blocks, share = tile_keys / loaders;
    UNROLL
    for (int box = 0; box < share; box += Config::box_keys) {
        const int offset = box + (loaders > 1 ? cluster_rank() * share : 0), key = first_key + offset;
        int outer = tile.sequence.key_batch(), row = tile.sequence.key_start + key;
        if constexpr (Config::page_size > 0) {
            // Past the sequence's end, a page outside the cache reads as zeros.
            outer = key < tile.sequence.keys ? batch.page(tile.sequence, key) : batch.page_count;
            row = key % page_keys;
        }
        UNROLL
        for (int chunk = 0; chunk < Chunks; ++chunk) {
            map.load<loaders>(to + chunk * key_chunk_bytes + offset * 128, done, 64 * chunk, row, tile.kv_head, outer,
                              key_eviction);
        }
    }
}

INLINE inline void produce(const Sm90Params& all, Shared& shared, const Tile& tile) {
    const Params& params = all.common;
    KeyTiles keys(params, tile);
    if (!keys.advance(params, tile)) return;
    const auto load_key_tile = [&]() INLINE {
        shared.keys.fill(shared.key_at, key_bytes, [&](u32 stage, MBarrier done) INLINE {
            load_keys<head_chunks>(all.k, params.batch, tile, keys.first_key(), shared.key(stage), done);
        });
    };
    load_key_tile();
    constexpr u32 loaded_query_bytes = head_chunks * tile_positions * Config::packed_heads * 128;
    shared.queries.fill(shared.query_at, loaded_query_bytes, [&](u32 stage, MBarrier done) INLINE {
        UNROLL
        for (int chunk = 0; chunk < head_chunks; ++chunk) {
            all.q.load(shared.query(stage) + chunk * query_chunk_bytes, done, 64 * chunk, tile.first_head,
                       tile.sequence.query_start + tile.first_position, tile.sequence.query_batch(), query_eviction);
        }
    });
    // K runs one tile ahead of V, as the consumers do.
    NO_UNROLL
    for (bool more = true; more;) {
        const int first_key = keys.first_key();
        more = !Config::single_pass && keys.advance(params, tile);
        if (more) load_key_tile();
        shared.values.fill(shared.value_at, value_bytes, [&](u32 stage, MBarrier done) INLINE {
            load_keys<value_chunks>(all.v, params.batch, tile, first_key, shared.value(stage), done);
        });
    }
}

// Passes the tensor cores round the consumers.
struct Turns {
    static constexpr bool taken = Config::take_turns;
    int consumer;

    void wait() const {
        if (taken) named_barrier_sync<256>(first_turn_barrier + consumer);
    }

    void pass() const {
        if (taken) named_barrier_arrive<256>(first_turn_barrier + (consumer + 1 == consumers ? 0 : consumer + 1));
    }
};

// TMA clips at the tensor's edge, not the sequence's, and a weight of zero does not stop a NaN in V.
INLINE inline void clear_values_past_end(Shared& shared, int valid_keys) {
    if (!keys_are_ragged || valid_keys >= tile_keys) return;
    shared.values.wait_full(shared.value_at);
    NO_UNROLL
    for (u32 at = 128 * valid_keys + 16 * threadIdx.x; at < key_chunk_bytes; at += 16 * 128 * consumers) {
        UNROLL
        for (int chunk = 0; chunk < value_chunks; ++chunk) {
            store_shared_piece(shared.value(shared.value_at.stage) + chunk * key_chunk_bytes + at, {0, 0, 0, 0});
        }
    }
    fence_async_proxy();
    named_barrier_sync<128 * consumers>(tail_barrier);
}

INLINE inline void consume(const Params& params, Shared& shared, const Tile& tile, int warp) {
    const Turns turns{warp / 4};
    const int first_row = 16 * warp;
    float scores[tile_keys / 2], out[value_columns / 2] = {}, lse[2];
    u32 weights[tile_keys / 16][4];
    Softmax softmax(params);
    KeyTiles keys(params, tile);

    const auto start_scores = [&]() INLINE {
        const auto q = describe<Major::K>(shared.query(shared.query_at.stage) + turns.consumer * 64 * 128);
        const auto k = describe<Major::K>(shared.key(shared.key_at.stage));
        wgmma_fence();
        UNROLL
        for (int step = 0; 16 * step < Config::head_dim; ++step) {
            const u32 chunk = step / 4, within = step % 4 * 32;
            Wgmma<Element, tile_keys>::issue<Config::negative_scale ? -1 : 1>(
                scores, q + (chunk * query_chunk_bytes + within), k + (chunk * key_chunk_bytes + within), step > 0);
        }
        wgmma_commit();
    };
    const auto scores_to_weights = [&]() INLINE {
        pin(scores);
        shared.keys.release(shared.key_at);
        mask_scores(scores, params, tile, keys, first_row);
        softmax.absorb(scores);
    };
    const auto start_output = [&]() INLINE {
        const auto v = describe<Major::MN>(shared.value(shared.value_at.stage), key_chunk_bytes);
        shared.values.wait_full(shared.value_at);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < tile_keys / 16; ++step) {
            Wgmma<Element, value_columns>::issue(out, weights[step], v + step * 16 * 128, true);
        }
        wgmma_commit();
    };
    const auto finish_output = [&]() INLINE {
        wgmma_wait<0>();
        pin(out);
        shared.values.release(shared.value_at);
    };
    const auto await_next_keys = [&]() INLINE {
        const bool more = keys.advance(params, tile);
        if (more) shared.keys.wait_full(shared.key_at);
        return more;
    };

    if (await_next_keys()) {
        shared.queries.wait_full(shared.query_at);
        start_scores();
        wgmma_wait<0>();
        scores_to_weights();
        clear_values_past_end(shared, tile.sequence.keys - keys.first_key());
        pack_weights(weights, scores);
        pin(weights);
        pin(out);
        NO_UNROLL
        for (bool more = !Config::single_pass && await_next_keys(); more;) {
            turns.wait();
            if constexpr (Config::overlap_softmax) {
                start_scores();
                start_output();  // Already fenced.
                turns.pass();
                wgmma_wait<1>();
                scores_to_weights();
                pin(scores);
                // The branch in here also keeps ptxas from hoisting the wait for PV above the softmax.
                more = await_next_keys();
                finish_output();
            } else {
                // The weights are dead before the scores are born, which leaves registers for a wider tile.
                start_output();
                finish_output();
                start_scores();  // Already fenced.
                turns.pass();
                wgmma_wait<0>();
                scores_to_weights();
                more = await_next_keys();
            }
            softmax.rescale(out);
            pack_weights(weights, scores);
            pin(weights);
            pin(out);
        }
        shared.queries.release(shared.query_at);
        start_output();
        softmax.finish(params, tile, first_row, lse);
        finish_output();
        softmax.rescale(out);
    } else {
        softmax.finish(params, tile, first_row, lse);
    }
    store_rows(params, tile, first_row, out, lse, shared.base + Shared::staging_at + warp * staging_bytes);
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    Shared shared;
    if (warp == consumer_warps && elect_one()) {
        all.q.prefetch();
        all.k.prefetch();
        all.v.prefetch();
        shared.queries.init(consumer_warps);
        shared.keys.init(consumer_warps);
        shared.values.init(consumer_warps);
        publish_barriers();
    }
    sync_cluster<Config::cluster_blocks>();
    if (Config::early_start) overlap_with_neighbouring_launches();

    // A lone consumer has registers enough, so its producer is one warp and not a warpgroup.
    if (warp >= consumer_warps) {
        if (consumers > 1) release_registers<Config::producer_registers>();
        if (warp == consumer_warps)
            for_each_tile(all.common, [&](const Tile& tile) INLINE { produce(all, shared, tile); });
    } else {
        if (consumers > 1) claim_registers<Config::consumer_registers>();
        const Turns turns{warp / 4};
        if (turns.consumer == consumers - 1) turns.pass();
        for_each_tile(all.common, [&](const Tile& tile) INLINE { consume(all.common, shared, tile, warp); });
        if (turns.consumer == 0) turns.wait();
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (Config::cluster_blocks > 1) sync_cluster<Config::cluster_blocks>();
}
