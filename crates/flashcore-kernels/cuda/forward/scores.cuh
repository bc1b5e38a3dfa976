// Applies the rules to a warp's 16 rows of one step's dot products. Each rule is paid for only in steps that need it.
#pragma once
#include "attention/fragment_masks.cuh"
#include "forward/params.cuh"
#include "schedule/key_tiles.cuh"

using Scores = Fragment<Config::tile_keys / Config::key_slices>;

constexpr Precision precision = is_same<Element, float> ? Precision::exact : Precision::approximate;

// For a step that lies within its sequence. Each load gives two entries, at an offset that the compiler knows.
INLINE inline void apply_mask_in_pairs(Scores& scores, int half, const QueryRules& rules, int first_key) {
    struct alignas(2 * sizeof(MaskElement)) Pair {
        MaskElement entries[2];
    };
    const Pair* pairs = reinterpret_cast<const Pair*>(rules.mask_entry({first_key, 0}));
    UNROLL
    for (int at = 0; at < Scores::values_in_row; at += 2) {
        const Pair pair = pairs[Scores::offset(at) / 2];
        scores.in_row(half, at) = with_mask_entry(scores.in_row(half, at), pair.entries[0]);
        scores.in_row(half, at + 1) = with_mask_entry(scores.in_row(half, at + 1), pair.entries[1]);
    }
}

// The rows start at `first_row` of the tile, and the keys at `first_column` of the step.
INLINE inline void apply_rules(Scores& scores, const Params& params, const Tile& tile, const KeyTiles& keys, int first_row,
                               int first_column = 0) {
    const int first_key = keys.first_key() + first_column + Scores::first_column();
    const auto rules_of = [&](int half) INLINE { return params.rules(tile, first_row + Scores::row(half)); };
    const auto change_each = [&](auto change) INLINE {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            scores.change_row(half, [&](float score, int offset) INLINE { return change(rules, score, Key{first_key, offset}); });
        }
    };
    if constexpr (scores_are_scaled) {
        change_each([](const QueryRules& rules, float dot, Key key) INLINE { return rules.score<precision>(dot, key); });
    }
    if (has_dense_mask && keys.needs_dense()) {
        const bool is_in_pairs = params.scoring.masks.has_pairs && keys.first_key() + Config::tile_keys <= tile.sequence.keys;
        UNROLL
        for (int half = 0; half < 2; ++half) {
            if (is_in_pairs) {
                apply_mask_in_pairs(scores, half, rules_of(half), first_key);
            } else {
                // A key past the sequence's end is hidden below.
                apply_mask_entries(scores, half, 0, Scores::values_in_row, rules_of(half).mask_entry({first_key, 0}),
                                   params.scoring.masks.dense.column_stride, tile.sequence.keys - first_key);
            }
        }
    }
    if (Config::block_mask && keys.needs_blocks()) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            hide_unless(scores, half, 0, Scores::values_in_row, [&](int offset) INLINE { return rules.block_is_open({first_key, offset}); });
        }
    }
    if (Config::mask_rule && keys.needs_rule()) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            const auto is_shown = [&](int offset) INLINE { return rules.rule_shows({rules.position, 0}, {first_key, offset}); };
            apply_mask_rule(scores, half, 0, Scores::values_in_row, is_shown);
        }
    }
    if (Config::draft_mask && keys.first_key() + Config::tile_keys > tile.sequence.keys - tile.sequence.queries) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const QueryRules rules = rules_of(half);
            hide_unless(scores, half, 0, Scores::values_in_row, [&](int offset) INLINE { return rules.draft_is_open({first_key, offset}); });
        }
    }
    if (keys.crosses_an_edge()) {
        change_each([](const QueryRules& rules, float score, Key key) INLINE { return rules.is_in_window(key) ? score : -infinity(); });
    }
}
