// Which sequence a row of Q, or of K and V, belongs to.
#pragma once
#include "attention/sequence.cuh"

struct Owner {
    Sequence sequence;
    // The row's position or key in it, or -1 if the row is padding.
    int place;
};

// The last sequence that starts at or before `row`.
inline int sequence_at(const int* starts, int sequences, int row) {
    int low = 0;
    for (int high = sequences - 1; low < high;) {
        const int middle = (low + high + 1) / 2;
        if (starts[middle] <= row) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

INLINE inline Owner owner_of_query(const Batch& batch, int batch_index, int row) {
    if (batch.sequences == 0) return {{}, -1};
    const Sequence sequence = batch.sequence(Config::packed_queries ? sequence_at(batch.cu_seqlens_q, batch.sequences, row) : batch_index);
    const int position = row - sequence.query_start;
    return {sequence, u32(position) < sequence.queries ? position : -1};
}

INLINE inline Owner owner_of_key(const Batch& batch, int batch_index, int row) {
    if (batch.sequences == 0) return {{}, -1};
    const Sequence sequence = batch.sequence(Config::packed_keys ? sequence_at(batch.cu_seqlens_k, batch.sequences, row) : batch_index);
    const int key = row - sequence.key_start;
    return {sequence, u32(key) < sequence.keys ? key : -1};
}

// The rows of all batches of Q, and of K.
inline u64 all_query_rows(const Batch& batch) { return u64(Config::packed_queries ? 1 : batch.sequences) * batch.query_rows; }

inline u64 all_key_rows(const Batch& batch) { return u64(Config::packed_keys ? 1 : batch.sequences) * batch.key_rows; }
