// Applies the rules to a step of selected keys, which come in any order.
#pragma once
#include "forward/key_rows.cuh"
#include "forward/scores.cuh"

// `keys` is what `KeyRows::write_keys` left for these scores' slots. The rows start at `first_row` of the tile.
INLINE inline void apply_rules_to_selected(Scores& scores, const Params& params, const Tile& tile, const int* keys, int first_row) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const QueryRules rules = params.rules(tile, first_row + Scores::row(half));
        scores.change_row(half, [&](float dot, int offset) INLINE {
            const int2 pair = *reinterpret_cast<const int2*>(keys + Scores::first_column() + offset / 2 * 2);
            const int key = offset % 2 ? pair.y : pair.x;
            if (key == no_key) return -infinity();
            return rules.with_masks(scores_are_scaled ? rules.score<precision>(dot, {key, 0}) : dot, {key, 0});
        });
    }
}
