// A warp's two products in `attention_decode.cu`. The cache's values are converted in registers, each by one warp of a team.
#pragma once
#include "forward/decode/layout.cuh"

constexpr bool widens_cache = is_8_bit<CacheElement>;
constexpr bool cache_is_f32 = is_same<CacheElement, float>;
constexpr ColumnOrder column_order = sizeof(CacheElement) == 2 ? ColumnOrder::pairs : ColumnOrder::crosswise;

// The column of Q that goes to a place in its tile. `mma` expects lane t of four to have the places 2t, 2t + 1, 2t + 8 and
// 2t + 9 of each 16. `ldmatrix` gives it columns 4t to 4t + 3 of an 8-bit key, and t, t + 4, t + 8 and t + 12 of an f32 one.
// The order of a dot product's columns is free, so the queries take that of the keys.
inline int query_column_at(int place) {
    const int lane = place / 2 % 4;
    const int of_lane = place / 8 % 2 * 2 + place % 2;
    if constexpr (widens_cache) return place / 16 * 16 + 4 * lane + of_lane;
    if constexpr (cache_is_f32) return place / 16 * 16 + lane + 4 * of_lane;
    return place;
}

// The B operand of one `mma`.
struct CacheFragment {
    u32 terms[cache_terms][2];

    // From two pairs of 16-bit values.
    INLINE CacheFragment(u32 first, u32 second) : terms{{first, second}} {
        if constexpr (cache_terms > 1) {
            const float2 low = unpack<f16>(first);
            const float2 high = unpack<f16>(second);
            const float values[4] = {low.x, low.y, high.x, high.y};
            split_values<bf16>(values, terms);
        }
    }

    INLINE explicit CacheFragment(const float (&values)[4]) { split_values<bf16, Range::any>(values, terms); }
};

// By the whole block. Rows past the tile's end and columns past the head's become zeros.
INLINE inline void stage_queries(const Params& params, const Tile& tile) {
    constexpr int pairs_in_row = 32 * ceil_div(head_steps, 4);
    constexpr int passes = Config::tile_rows * pairs_in_row / Config::threads;
    const Sequence& sequence = tile.sequence;
#pragma unroll 4
    for (int pass = 0; pass < passes; ++pass) {
        const u32 pair = pass * Config::threads + threadIdx.x;
        const int row = pair / pairs_in_row;
        const int place = 2 * (pair % pairs_in_row);
        const QueryElement* from = params.q.row(sequence.query_batch(), tile.head(row), sequence.query_start + tile.position(row));
        const auto read = [&](int column) INLINE {
            const bool is_inside = row < tile.rows() && column < Config::head_dim;
            const float value = widen(is_inside ? from[column * params.q.column_stride] : QueryElement{});
            return Config::negative_scale ? -value : value;
        };
        const u32 offset = queries_at + pair_offset(row, place);
        store_terms<KeyFactor, Range::any>(offset, query_term_bytes, {read(query_column_at(place)), read(query_column_at(place + 1))});
    }
}

// The address that this lane gives `ldmatrix` for a team's rows of a tile of queries or of weights.
inline u32 lane_in_rows(u32 tile_at, int first_row) {
    return shared_base() + tile_at + swizzled(first_row + lane_index() % 16, lane_index() / 16);
}

// One k-step of the words that `ldmatrix` has loaded of eight keys.
template <class Stored = CacheElement> INLINE inline CacheFragment key_fragment(const u32 (&words)[4], int step) {
    if constexpr (is_8_bit<Stored>) {
        const uint2 pairs = widen_four<KeyFactor, Stored>(words[step]);
        return {pairs.x, pairs.y};
    } else if constexpr (is_same<Stored, float>) {
        const float values[4] = {__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]), __uint_as_float(words[3])};
        return CacheFragment(values);
    } else {
        return {words[2 * step], words[2 * step + 1]};
    }
}

// The scores of the `slice_keys` keys from `first_key` of the tile at `keys`.
INLINE inline void multiply_queries_by_keys(Scores& scores, int first_row, u32 keys, int first_key) {
    // One load takes 64 bytes of each of eight keys.
    constexpr int steps_in_load = 4 / sizeof(CacheElement);
    const u32 q_lane = lane_in_rows(queries_at, first_row);
    // The terms of f32 keys take so many registers that ptxas must not see all loads at once.
#pragma unroll(cache_is_f32 ? 4 : head_steps)
    for (int load = 0; load * steps_in_load < head_steps; ++load) {
        const u32 k_lane = keys + KeyTile::offset(first_key + lane_index() % 8, 4 * load + lane_index() / 8);
        u32 k[slice_keys / 8][4];
        UNROLL
        for (int group = 0; group < slice_keys / 8; ++group) load_matrices(k[group], k_lane + 8 * group * KeyTile::row_bytes);
        UNROLL
        for (int step = 0; step < steps_in_load && load * steps_in_load + step < head_steps; ++step) {
            u32 q[query_terms][4];
            load_terms(q, fragment_address<Config::tile_rows>(q_lane, 0, load * steps_in_load + step), query_term_bytes);
            UNROLL
            for (int group = 0; group < slice_keys / 8; ++group) {
                multiply_add<KeyFactor>(scores.values + 4 * group, q, key_fragment(k[group], step).terms);
            }
        }
    }
}

// Leaves a warp's weights where the whole team reads them.
INLINE inline void stage_weights(const Scores& weights, int first_row, int first_key) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
        UNROLL
        for (int at = 0; at < Scores::values_in_row; at += 2) {
            const u32 offset = pair_offset(first_row + Scores::row(half), first_key + Scores::first_column() + Scores::offset(at));
            store_terms<ValueFactor, Range::finite>(weights_at + offset, weight_term_bytes, {weights.in_row(half, at), weights.in_row(half, at + 1)});
        }
    }
}

// `ldmatrix` cannot transpose f32, so each lane loads an even and an odd column of its four keys.
INLINE inline void add_weighted_floats(Output& out, u32 weights_lane, u32 values, int slice) {
    const int lane = lane_index();
    UNROLL
    for (int key = 0; key < tile_keys; key += 16) {
        u32 weights[query_terms][4];
        load_terms(weights, fragment_address<Config::tile_rows>(weights_lane, 0, key / 16), weight_term_bytes);
        UNROLL
        for (int step = 0; step < slice_columns / 16; ++step) {
            const int piece = (slice * slice_columns + 16 * step) / 4 + lane / 8;
            float even[4], odd[4];
            UNROLL
            for (int at = 0; at < 4; ++at) {
                const u32 own = ValueTile::offset(2 * (lane % 4) + at % 2, piece) + 8 * (lane / 4 % 2);
                const float2 two = load_shared_two(values + own + (key + 8 * (at / 2)) * ValueTile::row_bytes);
                even[at] = two.x;
                odd[at] = two.y;
            }
            multiply_add<ValueFactor>(out.values + 8 * step, weights, CacheFragment(even).terms);
            multiply_add<ValueFactor>(out.values + 8 * step + 4, weights, CacheFragment(odd).terms);
        }
    }
}

// Adds all of a step's keys to one warp's slice of the columns. The tile of V is at `values`.
INLINE inline void add_weighted_values(Output& out, int first_row, u32 values, int slice) {
    const u32 weights_lane = lane_in_rows(weights_at, first_row);
    if constexpr (cache_is_f32) return add_weighted_floats(out, weights_lane, values, slice);
    constexpr int pieces = slice_columns / ValueTile::piece_columns;
    UNROLL
    for (int key = 0; key < tile_keys; key += 32) {
        u32 weights[2][query_terms][4];
        UNROLL
        for (int step = 0; step < 2; ++step) {
            load_terms(weights[step], fragment_address<Config::tile_rows>(weights_lane, 0, key / 16 + step), weight_term_bytes);
        }
        UNROLL
        for (int piece = 0; piece < pieces; ++piece) {
            // One load takes 16 bytes of each of 32 keys.
            u32 v[4];
            load_matrices_transposed(v, values + ValueTile::offset(lane_index(), slice * pieces + piece) + key * ValueTile::row_bytes);
            UNROLL
            for (int step = 0; step < 2; ++step) {
                if constexpr (widens_cache) {
                    // It transposes pairs of columns, so a word holds an even and an odd column of two keys.
                    const uint2 first = widen_four<ValueFactor, CacheElement, Pairing::crosswise>(v[2 * step]);
                    const uint2 second = widen_four<ValueFactor, CacheElement, Pairing::crosswise>(v[2 * step + 1]);
                    multiply_add<ValueFactor>(out.values + 8 * piece, weights[step], CacheFragment(first.x, second.x).terms);
                    multiply_add<ValueFactor>(out.values + 8 * piece + 4, weights[step], CacheFragment(first.y, second.y).terms);
                } else {
                    multiply_add<ValueFactor>(out.values + 4 * piece, weights[step], CacheFragment(v[2 * step], v[2 * step + 1]).terms);
                }
            }
        }
    }
}
