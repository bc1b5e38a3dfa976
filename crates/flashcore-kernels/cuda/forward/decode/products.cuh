// A warp's two products in `attention_decode.cu`. Values of 8 bits are widened in registers, each by one warp of a team.
#pragma once
#include "forward/decode/layout.cuh"

constexpr bool widens_cache = is_8_bit<CacheElement>;
constexpr ColumnOrder column_order = widens_cache ? ColumnOrder::crosswise : ColumnOrder::pairs;

// From an 8-bit key, `ldmatrix` gives a lane columns 4t to 4t + 3 of each 16, where `mma` expects 2t, 2t + 1, 2t + 8 and
// 2t + 9. The order of a dot product's columns is free, so the queries take that of the keys.
inline int place_of_query_column(int column) {
    return widens_cache ? column / 16 * 16 + column / 4 % 4 * 2 + column / 2 % 2 * 8 : column;
}

// By the whole block. Rows past the tile's end and columns past the head's become zeros.
INLINE inline void stage_queries(const Params& params, const Tile& tile) {
    constexpr int pairs_in_row = 32 * ceil_div(head_steps, 4);
    constexpr int passes = Config::tile_rows * pairs_in_row / Config::threads;
    const Sequence& sequence = tile.sequence;
#pragma unroll 4
    for (int pass = 0; pass < passes; ++pass) {
        const u32 pair = pass * Config::threads + threadIdx.x;
        const int row = pair / pairs_in_row;
        const int column = 2 * (pair % pairs_in_row);
        const QueryElement* from = params.q.row(sequence.query_batch(), tile.head(row), sequence.query_start + tile.position(row));
        const auto read = [&](int column) INLINE {
            const bool is_inside = row < tile.rows() && column < Config::head_dim;
            const float value = widen(is_inside ? from[column * params.q.column_stride] : QueryElement{});
            return Config::negative_scale ? -value : value;
        };
        const u32 offset = queries_at + pair_offset(row, place_of_query_column(column));
        store_terms<KeyFactor>(offset, query_term_bytes, {read(column), read(column + 1)});
    }
}

// The address that this lane gives `ldmatrix` for a team's rows of a tile of queries or of weights.
inline u32 lane_in_rows(u32 tile_at, int first_row) {
    return shared_base() + tile_at + swizzled(first_row + lane_index() % 16, lane_index() / 16);
}

// The scores of the `slice_keys` keys from `first_key` of the tile at `keys`.
INLINE inline void multiply_queries_by_keys(Scores& scores, int first_row, u32 keys, int first_key) {
    // One load takes 64 bytes of each of eight keys.
    constexpr int steps_in_load = widens_cache ? 4 : 2;
    const u32 q_lane = lane_in_rows(queries_at, first_row);
    UNROLL
    for (int load = 0; load * steps_in_load < head_steps; ++load) {
        const u32 k_lane = keys + KeyTile::offset(first_key + lane_index() % 8, 4 * load + lane_index() / 8);
        u32 k[slice_keys / 8][4];
        UNROLL
        for (int group = 0; group < slice_keys / 8; ++group) load_matrices(k[group], k_lane + 8 * group * KeyTile::row_bytes);
        UNROLL
        for (int step = 0; step < steps_in_load && load * steps_in_load + step < head_steps; ++step) {
            const RowFactors q(fragment_address<Config::tile_rows>(q_lane, 0, load * steps_in_load + step), query_term_bytes);
            UNROLL
            for (int group = 0; group < slice_keys / 8; ++group) {
                uint2 b;
                if constexpr (widens_cache) {
                    b = widen_four<KeyFactor, CacheElement>(k[group][step]);
                } else {
                    b = {k[group][2 * step], k[group][2 * step + 1]};
                }
                multiply_add<KeyFactor>(scores.values + 4 * group, q, b.x, b.y);
            }
        }
    }
}

// Leaves a member's weights where the whole team reads them.
INLINE inline void stage_weights(const Scores& weights, int first_row, int first_key) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
        UNROLL
        for (int at = 0; at < Scores::values_in_row; at += 2) {
            const u32 offset = pair_offset(first_row + Scores::row(half), first_key + Scores::first_column() + Scores::offset(at));
            store_terms<ValueFactor>(weights_at + offset, weight_term_bytes, {weights.in_row(half, at), weights.in_row(half, at + 1)});
        }
    }
}

// Adds all of a step's keys to one member's columns. The tile of V is at `values`.
INLINE inline void add_weighted_values(Output& out, int first_row, u32 values, int member) {
    constexpr int pieces = slice_columns / ValueTile::piece_columns;
    const u32 weights_lane = lane_in_rows(weights_at, first_row);
    UNROLL
    for (int key = 0; key < tile_keys; key += 32) {
        const auto weights_from = [&](int key) INLINE {
            return RowFactors(fragment_address<Config::tile_rows>(weights_lane, 0, key / 16), weight_term_bytes);
        };
        const RowFactors weights[2] = {weights_from(key), weights_from(key + 16)};
        UNROLL
        for (int piece = 0; piece < pieces; ++piece) {
            // One load takes 16 bytes of each of 32 keys.
            u32 v[4];
            load_matrices_transposed(v, values + ValueTile::offset(lane_index(), member * pieces + piece) + key * ValueTile::row_bytes);
            UNROLL
            for (int step = 0; step < 2; ++step) {
                if constexpr (widens_cache) {
                    // It transposes pairs of columns, so a word holds an even and an odd column of two keys.
                    const uint2 first = widen_four<ValueFactor, CacheElement, Pairing::crosswise>(v[2 * step]);
                    const uint2 second = widen_four<ValueFactor, CacheElement, Pairing::crosswise>(v[2 * step + 1]);
                    multiply_add<ValueFactor>(out.values + 8 * piece, weights[step], first.x, second.x);
                    multiply_add<ValueFactor>(out.values + 8 * piece + 4, weights[step], first.y, second.y);
                } else {
                    multiply_add<ValueFactor>(out.values + 4 * piece, weights[step], v[2 * step], v[2 * step + 1]);
                }
            }
        }
    }
}
