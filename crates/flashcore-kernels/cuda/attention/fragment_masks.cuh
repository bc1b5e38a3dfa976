// Applies masks to the scores that a thread holds of one row of a fragment: those `at` the places from `first` to `end`.
// The row runs along the keys in the forward pass, and along the queries in the backward pass.
#pragma once
#include "attention/rules.cuh"
#include "flashcore/fragment.cuh"

// Returns the mask's entry, or if that does not exist, one that changes no score. `entry` then moves on by `distance`.
// In C++ each load would get a branch and an address of its own, which is slow to compile and makes ptxas spill.
inline MaskElement take_mask_entry(const MaskElement*& entry, i64 distance, bool exists) {
    u32 bits = Config::boolean_mask;
#define FLASHCORE_TAKE_ENTRY(type)                                                                                \
    asm volatile("{ .reg .pred exists; setp.ne.u32 exists, %3, 0; @exists ld.global." type " %0, [%1];\n"          \
                 "add.s64 %1, %1, %2; }" : "+r"(bits), "+l"(entry) : "l"(distance * i64(sizeof(MaskElement))), "r"(u32(exists)))
    if constexpr (sizeof(MaskElement) == 1) {
        FLASHCORE_TAKE_ENTRY("u8");
    } else if constexpr (sizeof(MaskElement) == 2) {
        FLASHCORE_TAKE_ENTRY("u16");
    } else {
        FLASHCORE_TAKE_ENTRY("u32");
    }
#undef FLASHCORE_TAKE_ENTRY
    MaskElement taken;
    memcpy(&taken, &bits, sizeof(taken));
    return taken;
}

// `entry` is that of the thread's first column. Columns from `valid_columns` on are left as they are.
template <int Columns>
INLINE inline void apply_mask_entries(Fragment<Columns>& scores, int half, int first, int end, const MaskElement* entry,
                                      i64 stride, int valid_columns) {
    entry += stride * scores.offset(first);
    UNROLL
    for (int at = first; at < end; ++at) {
        const i64 distance = stride * (scores.offset(at + 1) - scores.offset(at));
        const MaskElement taken = take_mask_entry(entry, distance, scores.offset(at) < valid_columns);
        scores.in_row(half, at) = with_mask_entry(scores.in_row(half, at), taken);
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
