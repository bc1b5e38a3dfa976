// All that changes a score between QK^T and the softmax. A feature that is off compiles to nothing.
#pragma once
#include "attention/branchless.cuh"
#include "attention/key_tiles.cuh"

// Without a cap or a bias the scale is left to the softmax, where it shares a multiply-add with the subtraction.
constexpr bool scores_are_scaled = Config::softcap || Config::alibi || Config::additive_mask;

inline float masked(float score, u8 attends) { return attends ? score : -infinity(); }

// Selects rather than adds where a key is hidden, because its score may be NaN.
template <class T> inline float masked(float score, T bias) {
    return widen(bias) == -infinity() ? -infinity() : score + widen(bias);
}

// The rules for one query row.
struct RowMask {
    const Params& params;
    int sequence, head, position, diagonal, skipped_keys;
    // The keys within its window and its sequence.
    int first, last;

    // A row past the tile's end is never stored, and copies the last so that its reads stay in bounds.
    INLINE RowMask(const Params& params, const Tile& tile, int row)
        : params(params), sequence(tile.sequence.index), head(tile.head(row)), skipped_keys(tile.sequence.skipped_keys) {
        position = min(tile.position(row), tile.last_position());
        diagonal = position + tile.sequence.shift();
        first = Config::window_left ? max(0, diagonal - params.window_left) : 0;
        last = tile.sequence.keys - 1;
        if (Config::window_right) last = min(last, diagonal + params.window_right);
    }

    float slope() const { return __ldg(params.alibi_slopes.row(sequence, head, 0)); }

    bool block_is_open(int key) const {
        const u8* blocks = params.block_mask.row(sequence, head, params.block_mask_rows.divide(position));
        return __ldg(blocks + params.block_mask_columns.divide(skipped_keys + key) * params.block_mask.column_stride);
    }

    float with_mask(float score, int key) const {
        return masked(score, *params.mask.at(sequence, head, position, skipped_keys + key));
    }
};

// The two rows that a thread holds of a warp's 16x`tile_keys` scores, which start at `first_row` of the tile.
template <int Count>
INLINE inline void mask_scores(float (&scores)[Count], const Params& params, const Tile& tile, const KeyTiles& keys,
                               int first_row) {
    const int first_key = keys.first_key() + 2 * (lane_index() % 4);
    // Calls `change` with each score of a row, and its key's distance from `first_key`.
    const auto for_each_score = [&](auto change) INLINE {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const RowMask row(params, tile, first_row + lane_index() / 4 + 8 * half);
            UNROLL
            for (int column = 0; column < Count / 2; ++column) {
                float& score = scores[4 * (column / 2) + 2 * half + column % 2];
                score = change(row, score, 8 * (column / 2) + column % 2);
            }
        }
    };
    if constexpr (scores_are_scaled || Config::boolean_mask) {
        const float scale = Config::softcap ? params.scale * fast_reciprocal(params.softcap) : params.scale;
        for_each_score([&](const RowMask& row, float score, int offset) INLINE {
            if (scores_are_scaled) score *= scale;
            if (Config::softcap) score = params.softcap * fast_tanh(score);
            if (Config::alibi) score -= row.slope() * fabsf(float(first_key - row.diagonal) + offset);
            if (Config::additive_mask || Config::boolean_mask) {
                score = row.with_mask(score, min(first_key + offset, tile.sequence.keys - 1));
            }
            return score;
        });
    }
    if (keys.has_false_block()) {
        for_each_score([&](const RowMask& row, float score, int offset) INLINE {
            return row.block_is_open(min(first_key + offset, tile.sequence.keys - 1)) ? score : -infinity();
        });
    }
    if (keys.crosses_an_edge()) {
        for_each_score([&](const RowMask& row, float score, int offset) INLINE {
            const bool seen =
                offset <= row.last - first_key && (!Config::window_left || offset >= row.first - first_key);
            return seen ? score : -infinity();
        });
    }
}
