// The dense mask, the block mask and the mask among draft tokens, as they lie in memory.
#pragma once
#include "attention/sequence.cuh"

using MaskElement = Config::MaskElement;

constexpr bool has_dense_mask = Config::boolean_mask || Config::additive_mask;

// What an entry of the dense mask adds to its score.
inline float bias_of(u8 attends) { return attends ? 0.0f : -infinity(); }

template <class T> inline float bias_of(T bias) { return widen(bias); }

struct Masks {
    Operand<const MaskElement> dense;
    Operand<const u8> blocks;
    // The blocks in which the mask rule shows every score. It may be null.
    Operand<const u8> full_blocks;
    Divisor block_rows, block_columns;
    // Whether each even key's entry of the dense mask and the next can be read in one load.
    u32 has_pairs;
    // For each query, the first `draft_columns` of its sequence's new keys.
    u32 draft_columns;
    Operand<const u8> drafts;

    const MaskElement* entry(const Sequence& sequence, int head, int position, int key) const {
        return dense.at(sequence.index, head, position, sequence.mask_column(key));
    }

    int block_row(int position) const { return block_rows.divide(position); }

    int block_column(const Sequence& sequence, int key) const { return block_columns.divide(sequence.mask_column(key)); }

    bool is_open(const Sequence& sequence, int head, int block_row, int block_column) const {
        return *blocks.at(sequence.index, head, block_row, block_column);
    }

    bool is_full(const Sequence& sequence, int head, int block_row, int block_column) const {
        return full_blocks.data && *full_blocks.at(sequence.index, head, block_row, block_column);
    }

    bool draft_is_open(const Sequence& sequence, int position, int key) const {
        const u32 column = key - (sequence.keys - sequence.queries);
        return column >= draft_columns || *drafts.at(sequence.query_batch(), 0, sequence.query_start + position, column);
    }
};
