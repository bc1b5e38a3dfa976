// What one query and one key within its window give, for the portable kernels. A whole warp computes it, in f32.
#pragma once
#include "backward/row_sums.cuh"
#include "flashcore/warp.cuh"

template <int Columns> INLINE inline float dot(const Element* first, i64 first_stride, const Element* second, i64 second_stride) {
    float sum = 0.0f;
    for (int at = lane_index(); at < Columns; at += 32) sum += widen(first[at * first_stride]) * widen(second[at * second_stride]);
    return warp_float_sum(sum);
}

struct Logit {
    // If the masks hide it, the key's rows may hold anything.
    bool is_hidden;
    float value, derivative;
    // What the score rule was given.
    float before_rule;

    INLINE static Logit of(const Params& params, const Sequence& sequence, int head, int position, int key) {
        const QueryRules rules(params.scoring, params.work.window, sequence, head, position);
        const float bias = rules.with_masks(0.0f, {key, 0});
        if (bias == -infinity()) return {true, -infinity()};

        const int kv_head = params.work.heads_per_kv_head.divide(head);
        const float product = dot<Config::head_dim>(query_row(params.q, sequence, head, position), params.q.column_stride,
                                                    key_row(params.k, sequence, kv_head, key), params.k.column_stride);
        const float signed_product = Config::negative_scale ? -product : product;
        const Score score = rules.HeadRules::score<Precision::exact>(signed_product, {position, 0}, {key, 0});
        const float before_rule = rules.before_rule<Precision::exact>(signed_product, {position, 0}, {key, 0}).value;
        return {false, __fadd_rn(score.value, bias), score.derivative, before_rule};
    }
};

// All are without the factors in `Params`.
struct Pair {
    Logit logit;
    float weight, kept_weight;
    // The gradient of the logit, from the exact delta, and that of the scaled dot product.
    float d_logit, d_score;

    INLINE static Pair of(const Params& params, const Sequence& sequence, int head, int position, int key) {
        const Logit logit = Logit::of(params, sequence, head, position, key);
        if (logit.is_hidden) return {logit};

        const int kv_head = params.work.heads_per_kv_head.divide(head);
        const float d_weight = dot<Config::value_dim>(query_row(params.d_out, sequence, head, position), params.d_out.column_stride,
                                                      key_row(params.v, sequence, kv_head, key), params.v.column_stride);
        const StoredStats stats{params, sequence, head, position};
        const float weight = expf(at_most_zero(logit.value - (RowStats::has_row_max ? stats[RowStats::row_max] : 0.0f) - stats[RowStats::log_sum]));
        const Dropout& dropout = params.scoring.dropout;
        const u32 query_word = Config::dropout ? __float_as_uint(stats[RowStats::dropout_word]) : 0;
        const u32 key_word = dropout.seed().key_word(sequence.mask_column(key));
        const float kept_d_weight = dropout.filter(d_weight, query_word, key_word);
        // A rule's derivative may be anything where it hides a score.
        const float d_score = select(Config::rule_has_slope && weight == 0.0f, 0.0f, weight * (kept_d_weight - stats[RowStats::delta]) * logit.derivative);
        return {logit, weight, dropout.filter(weight, query_word, key_word), weight * (kept_d_weight - stats[RowStats::exact_delta]), d_score};
    }
};
