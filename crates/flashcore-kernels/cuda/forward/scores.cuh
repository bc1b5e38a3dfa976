// Applies the rules to a warp's 16 rows of one step's dot products. Each rule costs time only in the steps that need it.
#pragma once
#include "attention/fragment_masks.cuh"
#include "forward/params.cuh"
#include "schedule/key_tiles.cuh"

using Scores = Fragment<Config::tile_keys / Config::key_slices>;

constexpr Precision precision = is_same<Element, float> ? Precision::exact : Precision::approximate;

// A thread's keys come in neighbouring pairs, and an aligned pair of mask entries takes one load. A row's four
// lanes then read only half a sector of 16-bit entries, so for whole sectors the lanes of two rows load together.
enum class EntryLoads { single, pairs, sectors };

// What two neighbouring entries of the dense mask add to their scores.
template <EntryLoads Loads> INLINE inline float2 biases_of_pair(const MaskElement* entries) {
    struct alignas((Loads == EntryLoads::pairs ? 2 : 1) * sizeof(MaskElement)) Pair {
        MaskElement first, second;
    };
    if constexpr (Loads == EntryLoads::pairs && is_same<MaskElement, bf16>) {
        // The compiler would move the second half down, only to shift it up again.
        const u32 word = *reinterpret_cast<const u32*>(entries);
        return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
    }
    const Pair pair = *reinterpret_cast<const Pair*>(entries);
    return {bias_of(pair.first), bias_of(pair.second)};
}

// Replaces each score of a row by `change(score, bias)`. `entries` points at the entry of the thread's first key, and all the
// others lie at offsets that the compiler knows.
template <EntryLoads Loads, class Change>
INLINE inline void apply_contiguous_entries(Scores& scores, int half, const MaskElement* entries, Change change) {
    UNROLL
    for (int at = 0; at < Scores::values_in_row; at += 2) {
        const float2 biases = biases_of_pair<Loads>(entries + Scores::offset(at));
        scores.in_row(half, at) = change(scores.in_row(half, at), biases.x);
        scores.in_row(half, at + 1) = change(scores.in_row(half, at + 1), biases.y);
    }
}

// Adds 16-bit entries to a row's scores. `even` and `odd` point at the entries of the thread's first key, in its row and in the
// neighbouring one. Of each 16 keys, the even row's lanes load both rows' first eight and the odd row's the others, and they swap.
template <class Entry> INLINE inline void add_entries_by_sectors(Scores& scores, int half, const Entry* even, const Entry* odd) {
    const bool is_odd = Scores::row(half) % 2;
    UNROLL
    for (int at = 0; at + 4 <= Scores::values_in_row; at += 4) {
        const u32 of_even = *reinterpret_cast<const u32*>(even + 8 * is_odd + Scores::offset(at));
        const u32 of_odd = *reinterpret_cast<const u32*>(odd + 8 * is_odd + Scores::offset(at));
        const u32 swapped = __shfl_xor_sync(all_lanes, is_odd ? of_even : of_odd, 4);
        const u32 words[2] = {is_odd ? swapped : of_even, is_odd ? of_odd : swapped};
        Entry entries[4];
        memcpy(entries, words, sizeof(words));
        UNROLL
        for (int key = 0; key < 4; ++key) scores.in_row(half, at + key) = with_mask_entry(scores.in_row(half, at + key), entries[key]);
    }
}

// The rules for the rows from `first_row` of the tile, and the keys from `first_column` of the step. They apply in the order
// of the methods.
struct StepRules {
    const Params& params;
    const Tile& tile;
    const KeyTiles& keys;
    int first_row, first_column;

    // The scale, the soft cap, ALiBi and the user's score rule.
    INLINE void change_scores(Scores& scores) const {
        if constexpr (!scores_are_scaled) return;
        change_each(scores, [](const QueryRules& rules, float dot, Key key) INLINE { return rules.score<precision>(dot, key); });
    }

    // Reads the dense mask from global memory. `hide_scores` hides the keys past the sequence's end.
    template <EntryLoads Widest = EntryLoads::pairs> INLINE void apply_dense_mask(Scores& scores) const {
        constexpr bool takes_sectors = Widest == EntryLoads::sectors && sizeof(MaskElement) == 2 && Scores::values_in_row % 4 == 0;
        const Masks& masks = params.scoring.masks;
        const bool is_in_pairs = masks.has_pairs && keys.first_key() + Config::tile_keys <= tile.sequence.keys;
        const auto change = [](float score, float bias) INLINE { return with_bias(score, bias); };
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const MaskElement* entries = rules_of(half).mask_entry(key_at(0));
            if (!is_in_pairs) {
                const int valid_columns = tile.sequence.keys - key_at(0).base;
                apply_mask_entries(scores, half, 0, Scores::values_in_row, entries, masks.dense.column_stride, valid_columns);
            } else if constexpr (takes_sectors) {
                const auto of_row = [&](int row) INLINE { return params.rules(tile, first_row + row).mask_entry(key_at(0)); };
                add_entries_by_sectors(scores, half, of_row(Scores::row(half) & ~1), of_row(Scores::row(half) | 1));
            } else {
                apply_contiguous_entries<EntryLoads::pairs>(scores, half, entries, change);
            }
        }
    }

    // The block mask, the user's mask rule, the mask among draft tokens, and the window.
    INLINE void hide_scores(Scores& scores) const {
        if (Config::block_mask && keys.needs_blocks()) {
            hide_each_unless(scores, [](const QueryRules& rules, Key key) INLINE { return rules.block_is_open(key); });
        }
        if (Config::mask_rule && keys.needs_rule()) {
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const QueryRules rules = rules_of(half);
                const auto is_shown = [&](int offset) INLINE { return rules.rule_shows({rules.position, 0}, key_at(offset)); };
                apply_mask_rule(scores, half, 0, Scores::values_in_row, is_shown);
            }
        }
        if (Config::draft_mask && keys.first_key() + Config::tile_keys > tile.sequence.keys - tile.sequence.queries) {
            hide_each_unless(scores, [](const QueryRules& rules, Key key) INLINE { return rules.draft_is_open(key); });
        }
        if (keys.crosses_an_edge()) {
            change_each(scores, [](const QueryRules& rules, float score, Key key) INLINE { return rules.is_in_window(key) ? score : -infinity(); });
        }
    }

    INLINE Key key_at(int offset) const { return {keys.first_key() + first_column + Scores::first_column(), offset}; }

    INLINE QueryRules rules_of(int half) const { return params.rules(tile, first_row + Scores::row(half)); }

    template <class Change> INLINE void change_each(Scores& scores, Change change) const {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            scores.change_row(half, [&](float score, int offset) INLINE { return change(rules, score, key_at(offset)); });
        }
    }

    template <class IsOpen> INLINE void hide_each_unless(Scores& scores, IsOpen is_open) const {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            hide_unless(scores, half, 0, Scores::values_in_row, [&](int offset) INLINE { return is_open(rules, key_at(offset)); });
        }
    }
};

template <EntryLoads Widest = EntryLoads::pairs>
INLINE inline void apply_rules(Scores& scores, const Params& params, const Tile& tile, const KeyTiles& keys, int first_row,
                               int first_column = 0) {
    const StepRules rules{params, tile, keys, first_row, first_column};
    rules.change_scores(scores);
    if (has_dense_mask && keys.needs_dense()) rules.apply_dense_mask<Widest>(scores);
    rules.hide_scores(scores);
}
