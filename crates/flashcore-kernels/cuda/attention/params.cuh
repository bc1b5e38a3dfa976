// What every attention kernel is told at run time. `gpu/params.rs` has the same layout.
#pragma once
#include "attention/sequence.cuh"

using Element = Config::Element;

struct Params {
    Operand<const Element> q, k, v;
    // When the keys are split these are partial results, and each split follows the last as a further batch.
    Operand<Config::Output> out;
    Operand<float> lse;
    Operand<const Config::MaskElement> mask;
    Operand<const u8> block_mask;
    Operand<const float> alibi_slopes, sinks;
    Batch batch;
    // The work, innermost first: row tiles (or pairs of them), slices of V, groups of heads, splits, sequences.
    Divisor slots, head_groups, splits;
    Divisor heads_per_kv_head, block_mask_rows, block_mask_columns;
    u32 units, row_tiles, paired, out_is_aligned;
    int window_left, window_right;
    // The magnitude of the scale; `Config::negative_scale` is its sign.
    float scale, softcap;
};
