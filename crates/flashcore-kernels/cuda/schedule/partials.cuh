// The partial results of split-KV, and their weighted sum. For the splits s of one query row,
//
//   lse = log(sum_s exp(lse_s)),   out = sum_s exp(lse_s - lse) * out_s,
//
// as in Flash-Decoding (Dao et al., 2023). The order of the sum follows from the number of splits alone, so the result
// does not depend on which block ends first.
#pragma once
#include "attention/branchless.cuh"

// Stream-K range r has two partial results. Number 2r is for a tile that began in an earlier range, and 2r + 1 for one that
// begins in it and goes on. A tile's first split is so at an odd number, and its others at the even ones that follow.
inline u32 partial_of_split(u32 first_partial, u32 rank) { return rank == 0 ? first_partial : first_partial + 2 * rank - 1; }

// Where the splits of one query row lie.
struct alignas(8) RowSplits {
    // The row of its first split among the rows of all partial results.
    u32 first_row;
    // Zero if its tile was not split.
    u32 count;
};

// Each partial result has `rows` rows of `columns` normalised values, and a log-sum-exp for each row.
struct Partials {
    const float* values;
    const float* lse;
    u32 rows, columns;
};

// Four neighbouring columns of a row of the output, with the row's log-sum-exp.
struct Piece {
    float lse;
    float values[4];
};

// The running sum of some splits of one piece. An `lse` of NaN in any of them makes all of it NaN.
class SplitSum {
    // The splits whose loads are in flight together. A trip to L2 takes far longer than their arithmetic.
    static constexpr int batch = 12;

    float row_max = -infinity();
    float weight = 0.0f;
    float values[4] = {};

    // Rescales the sum to a new maximum, and returns what is to be subtracted from a further split's `lse`.
    INLINE float raise_to(float new_max) {
        const float base = select(new_max == -infinity(), 0.0f, new_max);
        const float factor = expf(row_max - base);
        row_max = new_max;
        weight *= factor;
        UNROLL
        for (int at = 0; at < 4; ++at) values[at] *= factor;
        return base;
    }

    INLINE void accumulate(float factor, float other_weight, float4 other) {
        weight = fmaf(factor, other_weight, weight);
        values[0] = fmaf(factor, other.x, values[0]);
        values[1] = fmaf(factor, other.y, values[1]);
        values[2] = fmaf(factor, other.z, values[2]);
        values[3] = fmaf(factor, other.w, values[3]);
    }

  public:
    // Adds every `stride`th split from `first_rank` on, at the four columns from `column`.
    INLINE void add_splits(const Partials& partials, RowSplits splits, u32 column, u32 first_rank = 0, u32 stride = 1) {
        NO_UNROLL
        for (u32 first = 0; first < splits.count; first += batch * stride) {
            float lses[batch];
            float4 pieces[batch];
            UNROLL
            for (int at = 0; at < batch; ++at) {
                const u32 rank = first + first_rank + at * stride;
                const u32 row = splits.first_row + partial_of_split(0, rank) * partials.rows;
                lses[at] = -infinity();
                pieces[at] = {};
                if (rank >= splits.count) continue;
                lses[at] = partials.lse[row];
                pieces[at] = *reinterpret_cast<const float4*>(partials.values + row * partials.columns + column);
            }
            float new_max = row_max;
            UNROLL
            for (int at = 0; at < batch; ++at) new_max = fmaxf(new_max, lses[at]);
            const float base = raise_to(new_max);
            UNROLL
            for (int at = 0; at < batch; ++at) accumulate(expf(lses[at] - base), 1.0f, pieces[at]);
        }
    }

    // Adds the sum of the lane whose index differs by the bit `distance`.
    INLINE void add_lane(u32 distance) {
        const auto swap = [&](float value) { return __shfl_xor_sync(all_lanes, value, distance); };
        const float other_max = swap(row_max);
        const float other_weight = swap(weight);
        const float4 other = {swap(values[0]), swap(values[1]), swap(values[2]), swap(values[3])};
        const float base = raise_to(fmaxf(row_max, other_max));
        accumulate(expf(other_max - base), other_weight, other);
    }

    INLINE Piece finish() const {
        const bool is_empty = weight == 0.0f;
        const float inverse = reciprocal(weight);
        Piece piece;
        piece.lse = select(is_empty, -infinity(), row_max + log_of_weights(weight));
        UNROLL
        for (int at = 0; at < 4; ++at) piece.values[at] = select(is_empty, 0.0f, values[at] * inverse);
        return piece;
    }
};
