// Joins the results of one row over two sets of keys, by their log-sum-exps.
#pragma once
#include "attention/branchless.cuh"

class Merging {
    float weights[2];
    float sum;

  public:
    float lse;

    INLINE Merging(float first_lse, float second_lse) {
        const float row_max = fmaxf(first_lse, second_lse);
        const float base = row_max == -infinity() ? 0.0f : row_max;
        weights[0] = expf(first_lse - base);
        weights[1] = expf(second_lse - base);
        sum = weights[0] + weights[1];
        lse = base + log_of_weights(sum);
    }

    // An empty part may hold anything.
    INLINE float value(float first, float second) const {
        const float total = select(weights[0] == 0.0f, 0.0f, weights[0] * first) + select(weights[1] == 0.0f, 0.0f, weights[1] * second);
        return select(sum == 0.0f, 0.0f, total * reciprocal(sum));
    }
};
