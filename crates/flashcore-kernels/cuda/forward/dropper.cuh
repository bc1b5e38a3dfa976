// Zeroes the weights that dropout does not keep, in a warp's 16 rows. They have been added to the rows' sums already.
#pragma once
#include "forward/scores.cuh"

class Dropper {
    Seed seed;
    u32 query_words[2];

  public:
    // The rows start at `first_row` of the tile.
    INLINE Dropper(const Scoring& scoring, const Tile& tile, int first_row) : seed(scoring.dropout.seed()) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int row = first_row + Scores::row(half);
            query_words[half] = seed.query_word(tile.sequence.index, tile.head(row), tile.position(row));
        }
    }

    INLINE void drop(Scores& weights, const Scoring& scoring, const Tile& tile, int first_key) const {
        if constexpr (!Config::dropout) return;
        // Eight lanes have the same columns. Each works out an eighth of their words, and they pass them round.
        const int own_column = tile.sequence.mask_column(first_key) + Scores::first_column() + Scores::offset(lane_index() / 4);
        UNROLL
        for (int at = 0; at < Scores::values_in_row; ++at) {
            const u32 own_word = seed.key_word(own_column + Scores::offset(at / 8 * 8));
            const u32 key_word = __shfl_sync(all_lanes, own_word, at % 8 * 4 + lane_index() % 4);
            UNROLL
            for (int half = 0; half < 2; ++half) {
                weights.in_row(half, at) = scoring.dropout.filter(weights.in_row(half, at), query_words[half], key_word);
            }
        }
    }
};
