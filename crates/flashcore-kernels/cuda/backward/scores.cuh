// From a step's dot products to its weights and its scores' gradients, for every tensor-core kernel.
//
// Fragments are transposed here: a warp has 16 keys as rows, and queries as columns. The weights and the gradients are
// then ready to be the A operands of dV and dK.
#pragma once
#include "attention/fragment_masks.cuh"
#include "backward/steps.cuh"
#include "sm80/terms.cuh"

constexpr Precision precision = is_same<Element, float> ? Precision::exact : Precision::approximate;

// The rules' derivative takes the weights' registers, so those are then rounded at once, 16 columns at a time.
constexpr bool has_derivative = (Config::softcap || Config::rule_has_slope) && !Config::for_logits;

template <int Columns> class StepScores {
    using Scores = Fragment<Columns>;
    static constexpr int slabs = Columns / 16;
    static constexpr int terms = OnTensorCores<Element>::terms;
    // The A operands of dV: each term of each slab of 16 columns.
    using Weights = u32[slabs * terms][4];

    const Params& params;
    const Sequence& sequence;
    const Step step;
    // In shared memory, from this thread's first column on.
    const float* stats;
    // Those of this thread's first row and first column.
    const int first_key, first_position;

    struct Four {
        alignas(16) float values[4];
    };

    Four stats_in(int plane, int slab) const { return *reinterpret_cast<const Four*>(stats + RowStats::place(plane, 16 * slab)); }

    Key key(int half) const { return {first_key, 8 * half}; }

    // For this thread's values from `first` to `end` of each row.
    INLINE void apply_masks(Scores& scores, int first, int end) const {
        const HeadRules rules{params.scoring, sequence, step.head};
        UNROLL
        for (int half = 0; half < 2; ++half) {
            if (has_dense_mask && step.flags & needs_dense_mask) {
                apply_mask_entries(scores, half, first, end, rules.mask_entry(first_position, key(half)),
                                   params.scoring.masks.dense.row_stride, sequence.queries - first_position);
            }
            if (Config::block_mask && step.flags & needs_block_mask) {
                const auto is_open = [&](int offset) INLINE {
                    return rules.block_is_open(min(first_position + offset, sequence.queries - 1), key(half));
                };
                hide_unless(scores, half, first, end, is_open);
            }
            if (Config::mask_rule && step.flags & needs_mask_rule) {
                apply_mask_rule(scores, half, first, end, [&](int offset) INLINE { return rules.rule_shows({first_position, offset}, key(half)); });
            }
        }
        if (!(step.flags & crosses_an_edge)) return;
        // A row past the end has no weights unless its score is NaN, as it may be from a rule or from K as it lies in memory.
        constexpr bool has_end = Config::window_left || Config::score_rule || Config::for_logits;
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int index = key(half).index();
            const bool is_valid = u32(index) < sequence.keys;
            const int first_offset = is_valid ? params.work.window.first_query(sequence, index) - first_position : Columns;
            const int end_offset = params.work.window.end_query(sequence, index) - first_position;
            UNROLL
            for (int at = first; at < end; ++at) {
                const bool is_seen = Scores::offset(at) >= first_offset && (!has_end || Scores::offset(at) < end_offset);
                if (!is_seen) scores.in_row(half, at) = -infinity();
            }
        }
        if (!steps_may_have_row_max || !(step.flags & has_row_max)) return;
        UNROLL
        for (int slab = first / 4; slab < end / 4; ++slab) subtract_row_max(scores, slab);
    }

    // The subtraction stays apart from any multiplication before it, so that the row maximum's own score gives exactly 0.
    INLINE void subtract_row_max(Scores& scores, int slab) const {
        const Four row_max = stats_in(RowStats::row_max, slab);
        UNROLL
        for (int at = 0; at < 8; ++at) {
            float& value = scores.in_row(at / 4, 4 * slab + at % 4);
            value = __fsub_rn(value, row_max.values[at % 4]);
        }
    }

    // For the slabs from `first` to `end`.
    INLINE void apply_rules(Scores& scores, Scores& derivatives, int first, int end) const {
        const HeadRules rules{params.scoring, sequence, step.head};
        UNROLL
        for (int at = 8 * first; scores_are_scaled && at < 8 * end; ++at) {
            const Query query{first_position, Scores::offset(at / 4 * 2 + at % 2)};
            const Score score = rules.score<precision>(scores.values[at], query, key(at / 2 % 2));
            scores.values[at] = score.value;
            derivatives.values[at] = score.derivative;
        }
        apply_masks(scores, 4 * first, 4 * end);
    }

    INLINE void exponentiate(Scores& scores, int slab) const {
        if (RowStats::row_max_is_finite) subtract_row_max(scores, slab);
        // A scale of zero would turn the -inf of a hidden key into NaN; the least normal one gives the same weights.
        const float rate = scores_are_scaled ? log2_e : fmaxf(params.scoring.scale, 0x1p-126f) * log2_e;
        const Four log_sum = stats_in(RowStats::log_sum, slab);
        UNROLL
        for (int at = 0; at < 8; ++at) {
            float& value = scores.in_row(at / 4, 4 * slab + at % 4);
            const float power = fmaf(value, rate, -log_sum.values[at % 4]);
            // No weight is above 1. Rounding can make one seem so, which matters beside a large bias or at f32's precision.
            value = fast_exp2(has_bias || terms > 1 ? at_most_zero(power) : power);
        }
    }

    // Zeroes the values that dropout does not keep.
    INLINE void drop(Scores& values, int slab) const {
        if constexpr (!Config::dropout) return;
        const Four words = stats_in(RowStats::dropout_word, slab);
        UNROLL
        for (int at = 0; at < 8; ++at) {
            float& value = values.in_row(at / 4, 4 * slab + at % 4);
            value = params.scoring.dropout.filter(value, __float_as_uint(words.values[at % 4]), key_words.of_rows[at / 4]);
        }
    }

    INLINE void round_slab(Scores weights, int slab, Weights& rounded) const {
        drop(weights, slab);
        u32 pairs[terms][4];
        split_values<OnTensorCores<Element>::Factor>(weights.values + 8 * slab, pairs);
        UNROLL
        for (int at = 0; at < 4 * terms; ++at) rounded[slab * terms + at / 4][at % 4] = pairs[at / 4][at % 4];
    }

  public:
    // Dropout's words for this thread's two keys, which last as long as the work tile.
    struct KeyWords {
        u32 of_rows[2];

        INLINE static KeyWords from(const Params& params, const Sequence& sequence, int first_key) {
            const Seed seed = params.scoring.dropout.seed();
            const int column = sequence.mask_column(first_key + Scores::row(0));
            return {{seed.key_word(column), seed.key_word(column + 8)}};
        }
    } key_words;

    // The fragment starts at `first_key` of the sequence, and at `first_row` of the step.
    INLINE StepScores(const Params& params, const Sequence& sequence, const Step& step, const float* stats, int first_key,
                      int first_row, KeyWords key_words)
        : params(params), sequence(sequence), step(step), stats(stats + first_row + RowStats::place(0, Scores::first_column())),
          first_key(first_key + Scores::row(0)), first_position(step.first_position + first_row + Scores::first_column()),
          key_words(key_words) {}

    // Turns dot products into the scores that the softmax takes.
    INLINE void apply_rules(Scores& scores) const {
        Scores derivatives;
        apply_rules(scores, derivatives, 0, slabs);
    }

    // Turns dot products into **factors**: the weights, times the rules' derivative. `round_weights` must follow.
    INLINE void weigh(Scores& scores, Weights& weights) const {
        constexpr int slabs_at_once = has_derivative ? 1 : slabs;
        UNROLL
        for (int first = 0; first < slabs; first += slabs_at_once) {
            const int end = first + slabs_at_once;
            Scores derivatives;
            apply_rules(scores, derivatives, first, end);
            UNROLL
            for (int slab = first; slab < end; ++slab) exponentiate(scores, slab);
            if constexpr (has_derivative) {
                round_slab(scores, first, weights);
                UNROLL
                for (int at = 8 * first; at < 8 * end; ++at) {
                    const float weight = scores.values[at];
                    const float derivative = derivatives.values[at];
                    // A derivative may be anything where the score is hidden. Saturation turns a soft cap's NaN into 0 for nothing.
                    scores.values[at] = Config::rule_has_slope ? select(weight == 0.0f, 0.0f, weight * derivative) : weight * __saturatef(derivative);
                }
            }
        }
    }

    // Rounds the weights that dropout keeps, unless `weigh` had to.
    INLINE void round_weights(const Scores& factors, Weights& weights) const {
        UNROLL
        for (int slab = 0; !has_derivative && slab < slabs; ++slab) round_slab(factors, slab, weights);
    }

    // Turns the gradients of the weights into those of the scores.
    INLINE void differentiate(const Scores& factors, Scores& gradients) const {
        UNROLL
        for (int slab = 0; slab < slabs; ++slab) {
            drop(gradients, slab);
            const Four delta = stats_in(RowStats::delta, slab);
            UNROLL
            for (int at = 0; at < 8; ++at) {
                float& gradient = gradients.in_row(at / 4, 4 * slab + at % 4);
                gradient = factors.in_row(at / 4, 4 * slab + at % 4) * (gradient - delta.values[at % 4]);
            }
        }
    }
};
