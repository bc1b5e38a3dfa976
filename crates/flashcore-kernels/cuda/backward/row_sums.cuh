// Corrects a row's statistics from sums over its keys. `src/backward/rows.rs` says when and why, and is the CPU's.
#pragma once
#include "backward/params.cuh"

// Whether rounding to f32 has left a log-sum-exp too coarse to give the row's weights.
inline bool is_coarse(float lse) { return RowStats::has_row_max && fabsf(lse) >= Config::coarse_lse & fabsf(lse) < infinity(); }

// Whether `lse` is of this call's keys alone, if theirs is `shortfall` below it.
inline bool has_all_keys(float shortfall, float lse) { return shortfall <= 0x1p-20f * fmaxf(fabsf(lse), 256.0f); }

// The largest of some logits, and the sum of their weights against it.
struct SoftmaxSums {
    float row_max = -infinity();
    float sum = 0.0f;

    INLINE void add(SoftmaxSums other) {
        if (other.row_max == -infinity()) return;
        const float lesser = fast_exp2(-fabsf(__fsub_rn(row_max, other.row_max)) * log2_e);
        sum = row_max >= other.row_max ? fmaf(other.sum, lesser, sum) : fmaf(sum, lesser, other.sum);
        row_max = fmaxf(row_max, other.row_max);
    }
};

// The sums of some weights, and of their logits' gradients.
struct GradientSums {
    float weights = 0.0f;
    float gradients = 0.0f;

    INLINE void add(GradientSums other) {
        weights += other.weights;
        gradients += other.gradients;
    }
};

// One query's statistics in the workspace.
struct StoredStats {
    const Params& params;
    const Sequence& sequence;
    int head, position;

    float& operator[](int plane) const {
        return params.stats_of(params.record(sequence, head, position))[RowStats::place(plane, position % Config::tile_rows)];
    }

    float lse() const { return *query_row(params.lse, sequence, head, position); }

    float sink() const { return Config::sinks ? *params.scoring.sinks.row(0, head, 0) : -infinity(); }

    // For a row whose `lse` is coarse.
    INLINE void refine_lse(SoftmaxSums keys) const {
        constexpr float largest = 0x1.fffffep127f;
        const bool has_keys = keys.sum != 0.0f;
        const float row_max = has_keys ? keys.row_max : 0.0f;
        const auto above_max = [&](float logit) { return fminf(logit - row_max, largest); };
        const float of_keys = logf(keys.sum);
        const float of_sink = above_max(sink());
        const float own = fmaxf(of_keys, of_sink) + logf(1.0f + expf(-fabsf(of_keys - of_sink)));
        const float given = above_max(lse());
        const float log_sum = has_all_keys(given - own, lse()) ? own : given;
        (*this)[RowStats::row_max] = row_max;
        (*this)[RowStats::log_sum] = has_keys ? log_sum * RowStats::log_unit : infinity();
        if (Config::sinks) (*this)[RowStats::sink_gradient] *= expf(of_sink - log_sum);
    }

    // With the exact delta, the gradients of all logits add up to that of `lse`.
    INLINE void refine_delta(GradientSums keys) const {
        const float delta = (*this)[RowStats::delta];
        const float sink_weight = Config::sinks ? expf(sink() - (*this)[RowStats::row_max] - (*this)[RowStats::log_sum] / RowStats::log_unit) : 0.0f;
        const float weights = keys.weights + sink_weight;
        if (weights == 0.0f || !has_all_keys(-logf(weights), lse())) return;
        const float d_lse = params.d_lse.data ? *query_row(params.d_lse, sequence, head, position) : 0.0f;
        const float kept_share = Config::dropout ? params.scoring.dropout.kept_share : 1.0f;
        (*this)[RowStats::exact_delta] = delta + ((keys.gradients - sink_weight * delta) * reciprocal(weights) - d_lse * kept_share);
    }
};
