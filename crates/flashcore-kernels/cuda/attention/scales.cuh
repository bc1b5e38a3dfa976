// What the stored values of 8-bit tensors are multiplied by.
#pragma once
#include "flashcore/common.cuh"

// One for each head of each sequence.
struct Scale {
    // Null if all are 1.
    const float* data;
    i64 sequence_stride, head_stride;

    float of(int sequence, int head) const { return data ? data[sequence * sequence_stride + head * head_stride] : 1.0f; }
};

// They never touch a value on its own: they fold into the softmax's scale and into its last division.
struct Scales {
    Scale q, k, v;
    Divisor heads_per_kv_head;

    // Both take a query head.
    float of_scores(int sequence, int head) const { return q.of(sequence, head) * k.of(sequence, heads_per_kv_head.divide(head)); }

    float of_values(int sequence, int head) const { return v.of(sequence, heads_per_kv_head.divide(head)); }
};
