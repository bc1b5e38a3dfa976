// Hopper attention for heads of more than 256 columns, such as D=512. It follows FlashAttention-3 (Shah et al., 2024, arXiv
// 2407.08608), with the output's columns split over two warpgroups. For each step j over 64 keys, with the online softmax of
// `attention_sm90.cu`:
//
//     P = softmax(Q K_j^T)      O_left += P V_j[:, 0 : Dv/2]      O_right += P V_j[:, Dv/2 : Dv]
//
// Warp roles. Two consumer warpgroups hold the same 64 rows (`column_split.cuh`). The leader computes P and O_left, and the
// follower computes O_right from the leader's P. One producer warp runs the tile scheduler and loads Q and K by TMA, and a
// second loads V. With 128 rows, the two blocks of a cluster take 64 each and multicast K and V.
//
// Pipeline. At D=512, Q and one step's K and V take 64 KiB each, so there is no room to hold two steps. K instead streams through
// stages of 128 columns, each freed as soon as its part of QK^T is done, and each half of V is a stage of its own. The
// follower's product keeps the tensor cores busy while the leader rescales its output:
//
//     tensor cores   | QK(j+1), in parts | PV(j), left  | PV(j), right   | QK(j+2)
//     leader         |    shares P(j)    | softmax(j+1) | rescales O_left|
#include "forward/sm90/column_split.cuh"
#include "forward/sm90/producer.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/sm90/unseen_keys.cuh"

constexpr int head_chunks = chunks_of<KeyFactor>(Config::head_dim);
constexpr int part_chunks = Config::key_bytes / key_chunk_bytes;
constexpr int part_columns = part_chunks * chunk_columns<KeyFactor>;
constexpr int half_columns = Config::value_columns / 2;

// The leader takes the even stages of V, and the follower the odd ones.
static_assert(Config::value_stages % 2 == 0 && Config::key_stages >= 2);

struct Shared : Pipelines {
    StagedPipeline<Config::weights_stages> weights{Config::weights_at, Config::weights_bytes, Config::weights_barriers_at,
                                                   "pipeline of weights"};
    // The leader frees a stage of K only after it has issued the products of the next.
    PipelineState<Config::key_stages> oldest_keys;

    void init_barriers() const {
        tiles.barriers.init(consumer_warps + Config::loading_warps - 1);
        queries.barriers.init(4);
        keys.barriers.init(4);
        values.barriers.init(4);
        weights.barriers.init(4, 4);
    }

    auto value_clearer(int consumer) const {
        return [this, consumer](int first, int end) INLINE { clear_values<half_columns, 128>(*this, first, end, first_clearing_barrier + consumer); };
    }

    void release_oldest_keys() { keys.barriers.release(oldest_keys); }

    // Waits for a consumer's PV, and moves on to its next stage of V.
    INLINE void finish_output(Output& out) {
        wgmma_wait<0>();
        pin(out.values);
        values.release();
        values.at.advance();
    }
};

// Starts S = QK^T, whose first stage of K has arrived. The caller frees the last stage.
INLINE inline void start_scores(Scores& scores, Shared& shared) {
    UNROLL
    for (int chunk = 0; chunk < head_chunks; chunk += part_chunks) {
        if (chunk > 0) shared.keys.wait_full();
        issue_scores(scores, shared.queries.stage(), shared.keys.stage(), chunk, chunk + part_chunks);  // Already fenced.
        wgmma_commit();
        shared.keys.at.advance();
        if (chunk == 0) continue;
        wgmma_wait<1>();
        shared.release_oldest_keys();
    }
}

INLINE inline void lead_tile(const Params& params, Shared& shared, QueryRows& rows, Output& out, int warp) {
    Scores scores;
    Weights weights;
    const auto scores_to_weights = [&]() INLINE {
        pin(scores.values);
        shared.release_oldest_keys();
        rows.update(scores, params);
    };
    const auto round_weights = [&]() INLINE {
        scores.round_into<ValueFactor>(weights);
        pin(weights);
        pin(out.values);
    };
    const auto start_both_outputs = [&]() INLINE {
        shared.weights.wait_empty();
        share_weights(weights, rows.softmax, shared.weights.stage(), warp);
        shared.weights.publish();
        shared.values.wait_full();
        start_output(out, shared.values.stage(), in_registers(weights));
    };

    shared.queries.wait_full();
    if (!rows.await_next_keys(params, shared)) return shared.queries.release();
    start_scores(scores, shared);
    wgmma_wait<0>();
    scores_to_weights();
    clear_past_end(params.work, *rows.tile, rows.keys.first_key(), shared.value_clearer(0));  // Spare fence: `share_weights` has one too.
    round_weights();
    NO_UNROLL
    for (bool more = rows.await_next_keys(params, shared); more;) {
        start_scores(scores, shared);
        start_both_outputs();  // Already fenced.
        wgmma_wait<1>();
        scores_to_weights();
        pin(scores.values);
        // The branch in here also keeps ptxas from hoisting the wait for PV above the softmax.
        more = rows.await_next_keys(params, shared);
        shared.finish_output(out);
        rows.softmax.rescale(out);
        round_weights();
    }
    shared.queries.release();
    clear_before_first(params.work, *rows.tile, rows.keys.last_first_key(), shared.value_clearer(0));  // Spare fence: `share_weights` has one too.
    start_both_outputs();
    shared.finish_output(out);
    add_up_row_sums(rows.softmax, shared, warp);
}

INLINE inline void follow_tile(const Params& params, Shared& shared, QueryRows& rows, Output& out, int warp) {
    if (!rows.advance(params)) return;
    clear_past_end(params.work, *rows.tile, rows.keys.first_key(), shared.value_clearer(1));
    NO_UNROLL
    do {
        clear_before_first(params.work, *rows.tile, rows.keys.first_key(), shared.value_clearer(1));
        shared.weights.wait_full();
        rows.softmax.follow(shared_row_maxes(0, warp));
        rows.softmax.rescale(out);
        pin(out.values);
        shared.values.wait_full();
        start_output(out, shared.values.stage(), in_shared_memory(shared.weights.stage()));
        shared.finish_output(out);
        // One lane frees the row maxima that all lanes have read.
        __syncwarp();
        shared.weights.release();
    } while (rows.advance(params));
    add_up_row_sums(rows.softmax, shared, warp);
}

INLINE inline void produce(const Sm90Params& all, Shared& shared, int warp) {
    const auto load_keys = [&](const Tile& tile, const KeyBoxes& step) INLINE {
        constexpr int whole_parts = head_chunks / part_chunks;
        NO_UNROLL
        for (int part = 0; part < whole_parts; ++part) load_step<part_chunks>(all.k, shared.keys, part * part_columns, tile, step);
        if (head_chunks % part_chunks) load_step<head_chunks % part_chunks>(all.k, shared.keys, whole_parts * part_columns, tile, step);
    };
    const auto load_values = [&](const Tile& tile, const KeyBoxes& step) INLINE {
        NO_UNROLL
        for (int half = 0; half < 2; ++half) {
            load_step<chunks_of<CacheElement>(half_columns)>(all.v, shared.values, half * half_columns, tile, step);
        }
    };
    if (warp < Config::loading_warps) load_tiles(all, shared, warp, load_keys, load_values);
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90_wide(const __grid_constant__ Sm90Params all) {
    const Params& params = all.common;
    const auto consume = [&](Shared& shared, int warp) INLINE {
        const bool leads = warp < 4;
        if (!leads) shared.values.at.advance();
        shared.follow_tiles([&](const Tile& tile) INLINE {
            QueryRows rows(params, tile, first_row_of_block() + block_row_of(warp));
            Output out = {};
            if (leads) {
                lead_tile(params, shared, rows, out, warp);
            } else {
                follow_tile(params, shared, rows, out, warp);
            }
            store_own_columns(params, shared, rows, out, warp);
        });
    };
    specialise_warps<Shared>(all, [&](Shared& shared, int warp) INLINE { produce(all, shared, warp); }, consume);
}
