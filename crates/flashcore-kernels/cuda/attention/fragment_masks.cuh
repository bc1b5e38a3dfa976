// Applies masks to the scores that a thread holds of one row of a fragment: those `at` the places from `first` to `end`.
// The row runs along the keys in the forward pass, and along the queries in the backward pass.
#pragma once
#include "attention/rules.cuh"
#include "flashcore/fragment.cuh"

// `entry` is that of the thread's first column. Columns from `valid_columns` on are left as they are.
// One pointer walks the row. With an address for each entry, ptxas works them all out first, and spills.
template <int Columns>
INLINE inline void apply_mask_entries(Fragment<Columns>& scores, int half, int first, int end, const MaskElement* entry,
                                      i64 stride, int valid_columns) {
    entry += stride * scores.offset(first);
    UNROLL
    for (int at = first; at < end; ++at) {
        if (scores.offset(at) < valid_columns) scores.in_row(half, at) = with_mask_entry(scores.in_row(half, at), *entry);
        entry += stride * (scores.offset(at + 1) - scores.offset(at));
    }
}

// For a test that is rarely needed: a short loop costs the main one no registers.
template <int Columns, class IsVisible>
INLINE inline void hide_unless(Fragment<Columns>& scores, int half, int first, int end, IsVisible is_visible) {
    u64 visible = 0;
#pragma unroll 4
    for (int at = first; at < end; ++at) visible |= u64(is_visible(scores.offset(at))) << at;
    UNROLL
    for (int at = first; at < end; ++at) {
        if (!(visible >> at & 1)) scores.in_row(half, at) = -infinity();
    }
}

// The same for the user's mask rule. A light one is cheaper than the loop.
template <int Columns, class IsVisible>
INLINE inline void apply_mask_rule(Fragment<Columns>& scores, int half, int first, int end, IsVisible is_visible) {
    if constexpr (!Config::mask_rule_is_light) return hide_unless(scores, half, first, end, is_visible);
    UNROLL
    for (int at = first; at < end; ++at) {
        if (!is_visible(scores.offset(at))) scores.in_row(half, at) = -infinity();
    }
}
