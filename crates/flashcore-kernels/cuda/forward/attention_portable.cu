// The plain forward pass, in f32 arithmetic with no tensor cores and no shared memory. A warp takes one query through its
// keys, one at a time, with the online softmax of Milakov and Gimelshein (arXiv 1805.02867).
#include "flashcore/float8.cuh"
#include "forward/padding.cuh"
#include "schedule/tile_scheduler.cuh"

constexpr int columns_per_lane = ceil_div(Config::value_dim, 32);

INLINE inline float dot(const Params& params, const QueryElement* q, const CacheElement* k) {
    float sum = 0.0f;
    for (int at = lane_index(); at < Config::head_dim; at += 32) {
        sum += widen(q[at * params.q.column_stride]) * widen(k[at * params.k.column_stride]);
    }
    sum = warp_float_sum(sum);
    return Config::negative_scale ? -sum : sum;
}

// Calls `visit` with each key of a query's window, or each that it has selected there. It returns whether all indices
// and pages were in range, and has reported them if not.
template <class Visit> INLINE inline bool for_each_key(const Work& work, const QueryRules& rules, Visit visit) {
    const Batch& batch = work.batch;
    const Sequence& sequence = rules.sequence;
    if constexpr (!Config::selects) {
        if (!batch.expect_pages(sequence, rules.first_key, rules.end_key)) return false;
        NO_UNROLL
        for (int key = rules.first_key; key < rules.end_key; ++key) visit(key);
    }
    NO_UNROLL
    for (u32 slot = 0; Config::selects && slot < work.selection.slots; ++slot) {
        const int entry = *work.selection.indices.at(sequence.query_batch(), 0, sequence.query_start + rules.position, slot);
        if (!batch.expect(-1 <= entry && entry < sequence.mask_column(sequence.keys), sequence.index, Culprit::key_indices)) return false;
        const int key = entry - sequence.mask_column(0);
        if (key < rules.first_key || key >= rules.end_key) continue;
        if (!batch.expect_pages(sequence, key, key + 1)) return false;
        visit(key);
    }
    return true;
}

extern "C" __global__ void __launch_bounds__(Config::threads) attention_portable(const __grid_constant__ Params params) {
    const Batch& batch = params.work.batch;
    fill_padding(params, warp_index(), Config::threads / 32);
    Tile tile;
    if (!TileScheduler().next(params.work, tile) || !tile.has_row(warp_index())) return;
    const Sequence& sequence = tile.sequence;
    const QueryRules rules = params.rules(tile, warp_index());
    const int row = sequence.query_start + rules.position;
    const QueryElement* q = params.q.row(sequence.query_batch(), rules.head, row);

    const Dropout& dropout = params.scoring.dropout;
    const Seed seed = dropout.seed();
    const u32 query_word = seed.query_word(sequence.index, rules.head, rules.position);

    float out[columns_per_lane] = {};
    float row_max = -infinity();
    float sum = 0.0f;
    const bool is_sound = !sequence.is_bad() && for_each_key(params.work, rules, [&](int index) INLINE {
        const Key key{index, 0};
        if (Config::block_mask && !rules.block_is_open(key)) return;
        const CacheElement* k = batch.key_row(params.k, sequence, tile.kv_head, index);
        const CacheElement* v = batch.key_row(params.v, sequence, tile.kv_head, index);
        const float score = rules.with_masks(rules.score<Precision::exact>(dot(params, q, k), key), key);

        const float top = fmaxf(row_max, score);
        const float base = top == -infinity() ? 0.0f : top;
        const float correction = expf(row_max - base);
        const float weight = expf(score - base);
        row_max = top;
        sum = sum * correction + weight;
        const float kept = dropout.filter(weight, query_word, seed.key_word(sequence.mask_column(index)));
        UNROLL
        for (int at = 0; at < columns_per_lane; ++at) {
            const int column = min(32 * at + lane_index(), Config::value_dim - 1);
            out[at] = out[at] * correction + kept * widen(v[column * params.v.column_stride]);
        }
    });
    if (!is_sound) sum = not_a_number();

    const Results& results = params.results;
    float lse = row_max + log_of_weights(sum);
    float share = Config::sinks ? params.scoring.update_with_sink(lse, rules.head) : 1.0f;
    if (Config::has_scales) share *= params.scoring.scales.of_values(sequence.index, rules.head);
    if (Config::dropout) share *= dropout.gain;
    if (results.lse.data && lane_index() == 0) *results.lse.row(sequence.query_batch(), rules.head, row) = lse;
    UNROLL
    for (int at = 0; at < columns_per_lane; ++at) {
        const int column = 32 * at + lane_index();
        const Element value = narrow<Element>(select(sum == 0.0f, 0.0f, out[at] * reciprocal(sum) * share));
        if (column < Config::value_dim) *results.out.at(sequence.query_batch(), rules.head, row, column) = value;
    }
}
