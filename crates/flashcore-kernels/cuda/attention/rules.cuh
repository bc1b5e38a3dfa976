// All that happens to a score between QK^T and the softmax, and the sinks after it. Every GPU kernel takes it from here.
// A rule that is off compiles to nothing.
#pragma once
#include "attention/branchless.cuh"
#include "attention/masks.cuh"
#include "attention/window.cuh"

// Without a cap or a bias the scale is left to the softmax, where it shares a multiply-add with the subtraction.
constexpr bool scores_are_scaled = Config::softcap || Config::alibi || Config::additive_mask;

struct Scoring {
    Masks masks;
    Operand<const float> alibi_slopes, sinks;
    // The magnitude of the scale; `Config::negative_scale` is its sign, which goes into the dot product.
    float scale, softcap;

    // Adds a head's sink to a row's log-sum-exp, and returns the share of the weight that its keys keep.
    float absorb_sink(float& lse, int head) const {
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

// A key, as one that is known only at run time plus an offset that the compiler knows. What depends on the first is
// then worked out once for all of a thread's scores.
struct Key {
    int base, offset;

    int index() const { return base + offset; }
};

// Tensor-core kernels round their weights to 16 bits, so the hardware's approximations are good enough for them.
enum class Precision { approximate, exact };

// The rules for one query.
struct QueryRules {
    const Scoring& scoring;
    const Sequence& sequence;
    int head, position;
    // The keys within its window and its sequence.
    int first_key, end_key;

    INLINE QueryRules(const Scoring& scoring, const Window& window, const Sequence& sequence, int head, int position)
        : scoring(scoring), sequence(sequence), head(head), position(position),
          first_key(window.first_key(sequence, position)), end_key(window.end_key(sequence, position)) {}

    // The scale, the soft cap and ALiBi.
    template <Precision Wanted> INLINE float score(float dot, Key key) const {
        float score;
        if constexpr (Wanted == Precision::exact) {
            score = __fmul_rn(dot, scoring.scale);
            if (Config::softcap) score = __fmul_rn(scoring.softcap, exact_tanh(score * reciprocal(scoring.softcap)));
        } else if constexpr (Config::softcap) {
            score = scoring.softcap * fast_tanh(dot * (scoring.scale * fast_reciprocal(scoring.softcap)));
        } else {
            score = dot * scoring.scale;
        }
        if constexpr (Config::alibi) {
            const float slope = *scoring.alibi_slopes.row(sequence.index, head, 0);
            score -= slope * fabsf(float(key.base - sequence.diagonal(position)) + key.offset);
        }
        return score;
    }

    // Selects rather than adds where a key is hidden, because its score may be NaN.
    static float with_entry(float score, MaskElement entry) {
        const float bias = bias_of(entry);
        return bias == -infinity() ? -infinity() : Config::additive_mask ? score + bias : score;
    }

    // A key past the sequence's end reads the last key's entry, and is hidden by `is_in_window`.
    const MaskElement* mask_entry(Key key) const {
        return scoring.masks.entry(sequence, head, position, min(key.index(), sequence.keys - 1));
    }

    bool block_is_open(Key key) const {
        const Masks& masks = scoring.masks;
        const int column = masks.block_column(sequence, min(key.index(), sequence.keys - 1));
        return masks.is_open(sequence, head, masks.block_row(position), column);
    }

    bool is_in_window(Key key) const {
        return key.offset < end_key - key.base && (!Config::window_left || key.offset >= first_key - key.base);
    }
};
