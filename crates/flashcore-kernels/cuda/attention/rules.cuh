// All that happens to a score between QK^T and the softmax, and the sinks after it. Every GPU kernel takes it from here.
// A rule that is off compiles to nothing.
#pragma once
#include "attention/branchless.cuh"
#include "attention/dropout.cuh"
#include "attention/masks.cuh"
#include "attention/scales.cuh"
#include "attention/window.cuh"
#include "expression/routines.cuh"

// Whether any number at all may be added to a score.
constexpr bool has_bias = Config::additive_mask || Config::score_rule;
// Without a cap or a bias the scale is left to the softmax, where it shares a multiply-add with the subtraction.
constexpr bool scores_are_scaled = Config::softcap || Config::alibi || has_bias;
// A cap that nothing follows leaves its last factor to the softmax in the same way. A score is then its share of the cap.
template <Precision Wanted>
constexpr bool softmax_applies_cap = Config::softcap && !Config::alibi && !has_bias && Wanted == Precision::approximate;

struct Scoring {
    Masks masks;
    Operand<const float> alibi_slopes, sinks;
    // The magnitude of the scale; `Config::negative_scale` is its sign, which goes into the dot product.
    float scale, softcap;
    Dropout dropout;
    Scales scales;
    Captures captures;

    // What a head's dot products are multiplied by. It is negative only if a scale of 8-bit values is.
    float scale_of(const Sequence& sequence, int head) const {
        return Config::has_scales ? scale * scales.of_scores(sequence.index, head) : scale;
    }

    // Adds a head's sink to a row's log-sum-exp, and returns the share of the weight that its keys keep.
    float update_with_sink(float& lse, int head) const {
        const float sink = *sinks.row(0, head, 0);
        const float top = fmaxf(lse, sink);
        const float base = select(top == -infinity(), 0.0f, top);
        const float keys = expf(lse - base);
        const float lesser = expf(fminf(lse, sink) - base);
        const float total = keys + expf(sink - base);
        const float inverse = select(total == 0.0f, 0.0f, reciprocal(total));
        // The last term restores what the lesser weight lost when it was added to 1.
        lse = base + fmaf(lesser - (total - 1.0f), inverse, log_of_weights(total));
        return keys * inverse;
    }
};

// A query's position or a key, as one that is known only at run time plus an offset that the compiler knows. What depends
// on the first is then worked out once for all of a thread's scores.
struct Place {
    int base, offset;

    int index() const { return base + offset; }
};
using Query = Place;
using Key = Place;

// A score after the rules, and its derivative by the scaled dot product.
struct Score {
    float value, derivative;
};

// A hidden key's score may be NaN, which adding -inf would not hide. If the sum were selected instead, ptxas would build it in
// a second set of registers.
inline float zero_if_hidden(float score, float bias) { return select(bias == -infinity(), 0.0f, score); }

inline float with_bias(float score, float bias) {
    if constexpr (!Config::additive_mask) return bias == -infinity() ? -infinity() : score;
    return __fadd_rn(zero_if_hidden(score, bias), bias);
}

inline float with_mask_entry(float score, MaskElement entry) { return with_bias(score, bias_of(entry)); }

// The same for a dot product that is still to be scaled.
inline float scaled_with_bias(float dot, float scale, float bias) { return fmaf(zero_if_hidden(dot, bias), scale, bias); }

// The rules for one head of one sequence. A key past the sequence's end reads what the last one does, and whoever asks
// for it hides its score.
struct HeadRules {
    const Scoring& scoring;
    const Sequence& sequence;
    int head;
    // It is read once here, since the compiler would not merge the loads of 8-bit values' scales from score to score.
    float scale = scoring.scale_of(sequence, head);

    // tanh(scale * dot / cap).
    template <Precision Wanted> INLINE float share_of_cap(float dot) const {
        if constexpr (Wanted == Precision::exact) return exact_tanh(__fmul_rn(dot, scale) * reciprocal(scoring.softcap));
        return polynomial_tanh(dot * (scale * fast_reciprocal(scoring.softcap)));
    }

    // The scale, the soft cap and ALiBi.
    template <Precision Wanted> INLINE Score before_rule(float dot, Query query, Key key) const {
        constexpr bool is_exact = Wanted == Precision::exact;
        Score score{is_exact ? __fmul_rn(dot, scale) : dot * scale, 1.0f};
        if constexpr (Config::softcap) {
            const float share = share_of_cap<Wanted>(dot);
            score = {is_exact ? __fmul_rn(scoring.softcap, share) : scoring.softcap * share, fmaf(-share, share, 1.0f)};
        }
        if constexpr (Config::alibi) {
            const float slope = *scoring.alibi_slopes.row(sequence.index, head, 0);
            score.value -= slope * fabsf(float(key.base - sequence.diagonal(query.base)) + (key.offset - query.offset));
        }
        return score;
    }

    INLINE Indices indices(Query query, Key key) const {
        const int column = sequence.mask_column(key.base);
        return {sequence.index, head, query.index(), column + key.offset, float(column - query.base) + (key.offset - query.offset)};
    }

    // Those, and then the user's score rule.
    template <Precision Wanted> INLINE Score score(float dot, Query query, Key key) const {
        const Score given = before_rule<Wanted>(dot, query, key);
        if constexpr (!Config::score_rule) return given;
        const Indices at = indices(query, key);
        const float slope = Config::rule_has_slope ? ScoreRuleSlope::value<Wanted>(scoring.captures, at, given.value) : 1.0f;
        return {ScoreRule::value<Wanted>(scoring.captures, at, given.value), given.derivative * slope};
    }

    INLINE bool rule_shows(Query query, Key key) const { return !Config::mask_rule || mask_rule_shows(scoring.captures, indices(query, key)); }

    const MaskElement* mask_entry(int position, Key key) const {
        return scoring.masks.entry(sequence, head, position, min(key.index(), sequence.keys - 1));
    }

    bool block_is_open(int position, Key key) const {
        const Masks& masks = scoring.masks;
        const int column = masks.block_column(sequence, min(key.index(), sequence.keys - 1));
        return masks.is_open(sequence, head, masks.block_row(position), column);
    }
};

// The rules for one query.
struct QueryRules : HeadRules {
    int position;
    // The keys within its window and its sequence.
    int first_key, end_key;

    INLINE QueryRules(const Scoring& scoring, const Window& window, const Sequence& sequence, int head, int position)
        : HeadRules{scoring, sequence, head}, position(position), first_key(window.first_key(sequence, position)),
          end_key(window.end_key(sequence, position)) {}

    // The score as the forward pass's softmax takes it.
    template <Precision Wanted> INLINE float score(float dot, Key key) const {
        if constexpr (softmax_applies_cap<Wanted>) return share_of_cap<Wanted>(dot);
        return HeadRules::score<Wanted>(dot, {position, 0}, key).value;
    }

    const MaskElement* mask_entry(Key key) const { return HeadRules::mask_entry(position, key); }

    bool block_is_open(Key key) const { return HeadRules::block_is_open(position, key); }

    bool draft_is_open(Key key) const { return scoring.masks.draft_is_open(sequence, position, key.index()); }

    // All masks, for kernels that look at one key at a time. The key is within its sequence.
    INLINE float with_masks(float score, Key key) const {
        if (has_dense_mask) score = with_mask_entry(score, *mask_entry(key));
        const bool is_open = (!Config::block_mask || block_is_open(key)) && (!Config::draft_mask || draft_is_open(key));
        return is_open && rule_shows({position, 0}, key) ? score : -infinity();
    }

    bool is_in_window(Key key) const {
        return key.offset < end_key - key.base && (!Config::window_left || key.offset >= first_key - key.base);
    }
};
