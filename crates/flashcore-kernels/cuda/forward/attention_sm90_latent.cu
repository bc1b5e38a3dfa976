// Hopper attention on a latent cache (MLA), in which a key's value is its first columns, so each key is loaded once. It follows
// the "seesaw" schedule of DeepSeek's FlashMLA. For each step j over 64 keys, with the online softmax of `attention_sm90.cu`:
//
//     P = softmax(Q K_j^T)      O_left += P K_j[:, 0 : Dv/2]      O_right += P K_j[:, Dv/2 : Dv]
//
// Warp roles. Two consumer warpgroups hold the same 64 rows: the first has O_left and leads the even steps, and the second has
// O_right and leads the odd steps (`column_split.cuh`). The producer loads by TMA with two warps, or gathers with four. With
// 128 rows, the two blocks of a cluster take 64 each and share their loads.
//
// Pipeline. Only two stages fit, so each is freed in two parts. The pipeline of keys holds the left columns, and the pipeline of
// values holds all later ones. Their last chunk is no part of a value, so it takes P once QK^T is done. Each consumer's
// softmax runs beside the other's products:
//
//     consumer 0   | QK(j) | softmax(j) | PV(j)                | PV(j+1) | QK(j+2)
//     consumer 1   |       | QK(j+1)    | PV(j), softmax(j+1)  | PV(j+1) |
#include "forward/selected_scores.cuh"
#include "forward/sm90/column_split.cuh"
#include "forward/sm90/gather.cuh"
#include "forward/sm90/roles.cuh"
#include "forward/sm90/unseen_keys.cuh"

static_assert(Config::key_stages == 2 && Config::value_stages == 2);

constexpr int left_columns = Config::value_columns / 2;
constexpr int left_chunks = chunks_of<KeyFactor>(left_columns);
constexpr int later_columns = (Config::head_dim > Config::value_columns ? Config::head_dim : Config::value_columns) - left_columns;

// Each leader tells the other consumer of its weights at a named barrier of its own.
constexpr int first_weights_barrier = first_free_barrier;

using Stage = PipelineState<2>;

struct Shared : Pipelines {
    void init_barriers() const {
        constexpr u32 filling_warps = Config::gathers ? gathering_warps : 1;
        tiles.barriers.init(consumer_warps + (Config::gathers ? 2 * gathering_warps : Config::loading_warps - 1));
        queries.barriers.init(consumer_warps, filling_warps);
        // The second consumer is done with the left columns before the first is, so only the first releases them.
        keys.barriers.init(4, filling_warps);
        values.barriers.init(consumer_warps, filling_warps);
    }

    u32 weights(Stage at) const { return values.stage(at) + Config::value_bytes - key_chunk_bytes; }

    // The key that each of a stage's slots holds, where keys are selected.
    int* selected_keys(u32 stage) const { return shared_array<int>(Config::selected_keys_at) + stage * tile_keys; }
};

// One warp's work on a tile. Both pipelines are always at the same stage, so it keeps only its position in that of the keys.
class Consumer {
    const Params& params;
    Shared& shared;
    const int warp, consumer;
    QueryRows rows;
    Scores scores;
    Output out = {};
    Weights weights;

    // A step's leader clears the values of its unseen keys for both consumers.
    INLINE auto clearer(Stage at) const {
        return [this, at](int first, int end) INLINE {
            shared.keys.barriers.wait_full(at);
            shared.values.barriers.wait_full(at);
            clear_rows<2 * left_chunks, 128>(first, end, first_clearing_barrier + consumer, [&](int chunk) INLINE {
                return (chunk < left_chunks ? shared.keys.stage(at) : shared.values.stage(at)) + chunk % left_chunks * key_chunk_bytes;
            });
        };
    }

    // It starts on the left columns while the later ones are still arriving.
    INLINE void start_scores(Stage at) {
        clear_before_first(params.work, *rows.tile, rows.keys.first_key(), clearer(at));
        const u32 queries = shared.queries.stage();
        shared.keys.barriers.wait_full(at);
        issue_scores(scores, queries, shared.keys.stage(at), 0, left_chunks);
        shared.values.barriers.wait_full(at);
        issue_scores(scores, queries, shared.values.stage(at), left_chunks, chunks_of<KeyFactor>(Config::head_dim));  // Already fenced.
        wgmma_commit();
    }

    // Turns finished scores into weights, and hands those to the other consumer.
    INLINE void lead(Stage at) {
        pin(scores.values);
        if constexpr (Config::selects) {
            const int* keys = shared.selected_keys(at.stage);
            rows.update(scores, params, [&]() INLINE { apply_rules_to_selected(scores, params, *rows.tile, keys, rows.first_row); });
        } else {
            rows.update(scores, params);
        }
        scores.round_into<ValueFactor>(weights);
        share_weights(weights, rows.softmax, shared.weights(at), warp);
        named_barrier_arrive<256>(first_weights_barrier + consumer);
    }

    INLINE void await_other_weights() {
        named_barrier_sync<256>(first_weights_barrier + 1 - consumer);
        rows.softmax.follow(shared_row_maxes(1 - consumer, warp));
    }

    template <class WeightsOf> INLINE void rescale_and_start_output(WeightsOf weights_of) {
        rows.softmax.rescale(out);
        pin(out.values);
        start_output(out, consumer == 0 ? shared.keys.stage() : shared.values.stage(shared.keys.at), weights_of);
    }

    INLINE void start_output_with_own_weights() {
        pin(weights);
        rescale_and_start_output(in_registers(weights));
    }

    INLINE void start_output_with_other_weights() { rescale_and_start_output(in_shared_memory(shared.weights(shared.keys.at))); }

    INLINE void finish_output() {
        wgmma_wait<0>();
        pin(out.values);
        Stage in_keys = shared.keys.at;
        if (consumer == 0) shared.keys.barriers.release(in_keys);
        shared.values.barriers.release(shared.keys.at);
    }

    INLINE void lead_even_steps() {
        clear_past_end(params.work, *rows.tile, rows.keys.first_key(), clearer(shared.keys.at));
        NO_UNROLL
        do {
            start_scores(shared.keys.at);
            wgmma_wait<0>();
            lead(shared.keys.at);
            // One lane will free the selected keys that all lanes have read.
            if (Config::selects) __syncwarp();
            start_output_with_own_weights();
            finish_output();
            if (!rows.advance(params)) return;
            await_other_weights();
            start_output_with_other_weights();
            finish_output();
        } while (rows.advance(params));
    }

    // Its scores start while the first consumer is at its softmax, and its own softmax runs beside both PVs of that step.
    INLINE void lead_odd_steps() {
        NO_UNROLL
        while (rows.advance(params)) {
            const Stage own = shared.keys.next();
            start_scores(own);
            await_other_weights();
            wgmma_wait<1>();  // Spare wait: without it ptxas takes the output to be in flight, and waits for the scores too.
            pin(out.values);
            start_output_with_other_weights();
            wgmma_wait<1>();
            lead(own);
            finish_output();
            start_output_with_own_weights();
            finish_output();
            if (!rows.advance(params)) return;
        }
        await_other_weights();
        start_output_with_other_weights();
        finish_output();
    }

  public:
    INLINE Consumer(const Params& params, Shared& shared, const Tile& tile, int warp)
        : params(params), shared(shared), warp(warp), consumer(warp / 4), rows(params, tile, first_row_of_block() + block_row_of(warp)) {}

    INLINE void run() {
        shared.queries.wait_full();
        const bool has_steps = rows.advance(params);
        if (has_steps && consumer == 0) lead_even_steps();
        if (has_steps && consumer == 1) lead_odd_steps();
        shared.queries.release();
        if (has_steps) add_up_row_sums(rows.softmax, shared, warp);
        store_own_columns(params, shared, rows, out, warp);
    }
};

INLINE inline void produce(const Sm90Params& all, Shared& shared, int warp) {
    if constexpr (Config::gathers) {
        const auto note_keys = [&](const GatheredRows& rows, u32 stage) INLINE {
            if (Config::selects) rows.write_keys(shared.selected_keys(stage));
        };
        gather_tiles<left_columns, left_columns, later_columns>(all.common, shared, warp, all.common.k, Config::head_dim, note_keys);
    } else if (warp < Config::loading_warps) {
        load_whole_steps<left_columns, left_columns, later_columns>(all, shared, warp, shared.keys, shared.values);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS attention_sm90_latent(const __grid_constant__ Sm90Params all) {
    const auto consume = [&](Shared& shared, int warp) INLINE {
        shared.follow_tiles([&](const Tile& tile) INLINE { Consumer(all.common, shared, tile, warp).run(); });
    };
    specialise_warps<Shared>(all, [&](Shared& shared, int warp) INLINE { produce(all, shared, warp); }, consume);
}
