// A warp's two products in `attention_sm80.cu`.
#pragma once
#include "forward/sm80/layout.cuh"

// Transposing 8-bit values leaves the even and the odd columns of V in separate accumulators.
constexpr ColumnOrder column_order = multiplies_bytes ? ColumnOrder::crosswise : ColumnOrder::pairs;

// It is false for every `index` below 31, which the compilers do not know. A branch on it ends a basic block, and so limits
// how far ptxas moves instructions, and with that how many registers it takes. Branches need different indices to stay apart.
inline bool ends_scheduling_region(int index) { return blockDim.x == index + 1; }

// Accumulators of this size leave ptxas no room to load many fragments early, or to overlap the softmax with PV.
constexpr bool is_short_of_registers = row_groups * (Scores::count + Output::count) >= 192;

class WarpProducts {
    // The addresses that this lane gives `ldmatrix` for its first fragment of each tile.
    u32 q_lane, k_lane, v_lane;

    // 8-bit tensor cores keep only 14 bits of a sum, so each step's sum starts from zero and is then added in f32.
    INLINE void add_weighted_bytes(Output (&out)[row_groups], const Scores (&weights)[row_groups]) const {
        // The order of a sum's keys is free. A register takes the four keys of each 16 that the thread has weights for.
        u32 a[row_groups][ceil_div(tile_keys, 32)][4];
        UNROLL
        for (int at = 0; at < row_groups * tile_keys / 8; ++at) {
            const int group = at / (tile_keys / 8);
            const int word = at % (tile_keys / 8);
            const auto weight = [&](int key) INLINE { return weights[group].in_row(word % 2, word / 2 * 4 + key); };
            a[group][word / 4][word % 4] = pack_four<e4m3>(weight(0), weight(1), weight(2), weight(3));
        }
        UNROLL
        for (int piece = 0; piece < slice_columns / 16; ++piece) {
            // In straight code ptxas keeps all pieces' sums at once, and spills.
            if (piece > 0 && piece * row_groups % 4 == 0 && ends_scheduling_region(piece)) break;
            float sums[row_groups][8] = {};
            UNROLL
            for (int key = 0; key < tile_keys; key += 32) {
                // `ldmatrix` transposes pairs of bytes, so a word holds an even and an odd column of two keys.
                u32 v[4];
                load_matrices_transposed(v, (v_lane ^ piece % 8 * 16) + (piece / 8 * tile_keys + key) * 128);
                UNROLL
                for (int odd = 0; odd < 2; ++odd) {
                    const u32 bytes = odd ? 0x7531 : 0x6420;
                    const u32 b[2] = {permute_bytes(v[0], v[1], bytes), permute_bytes(v[2], v[3], bytes)};
                    UNROLL
                    for (int group = 0; group < row_groups; ++group) mma<e4m3>(sums[group] + 4 * odd, a[group][key / 32], b[0], b[1]);
                }
            }
            UNROLL
            for (int at = 0; at < 8 * row_groups; ++at) out[at / 8].values[8 * piece + at % 8] += sums[at / 8][at % 8];
        }
    }

    // Each step's sum starts from zero, and is then added in f32. The products of the first terms come last, so that only
    // they are rounded toward zero at the sum's full size.
    INLINE void add_weighted_terms(Output (&out)[row_groups], const Scores (&weights)[row_groups]) const {
        constexpr int steps = tile_keys / 16;
        u32 p[row_groups][steps][terms][4];
        UNROLL
        for (int at = 0; at < row_groups * steps; ++at) split_values<bf16>(weights[at / steps].values + at % steps * 8, p[at / steps][at % steps]);
        // In straight code ptxas interleaves all squares' products, and spills.
        constexpr int squares_in_block = ceil_div(8, steps * row_groups);
        UNROLL
        for (int square = 0; square < slice_columns / 16; ++square) {
            if (square % squares_in_block == 0 && ends_scheduling_region(square)) break;
            float sums[row_groups][8] = {};
            u32 v[steps][terms][4];
            UNROLL
            for (int step = 0; step < steps; ++step) {
                load_terms<Transpose::yes>(v[step], fragment_address<tile_keys>(v_lane, 16 * step, square), ValueTile::term_bytes);
                UNROLL
                for (int at = 0; at < 2 * row_groups; ++at) add_term_products<bf16>(sums[at / 2] + at % 2 * 4, p[at / 2][step], v[step], at % 2 * 2, 1);
            }
            UNROLL
            for (int step = 0; step < steps; ++step) {
                UNROLL
                for (int at = 0; at < 2 * row_groups; ++at) {
                    mma<bf16>(sums[at / 2] + at % 2 * 4, p[at / 2][step][0], v[step][0][at % 2 * 2], v[step][0][at % 2 * 2 + 1]);
                }
            }
            UNROLL
            for (int at = 0; at < 8 * row_groups; ++at) out[at / 8].values[8 * square + at % 8] += sums[at / 8][at % 8];
        }
    }

  public:
    // The warp has the rows from `first_row` on. Of those that share them, it is number `slice`: it takes every
    // `team_size`th k-step of QK^T, and one slice of V's columns.
    INLINE WarpProducts(int first_row, int slice) {
        static_assert(team_size <= 4 && (team_size == 1 || (slice_columns % 64 == 0 && !multiplies_bytes)));
        const int lane = lane_index();
        q_lane = shared_base() + queries_at + swizzled(first_row + lane % 16, 2 * slice + lane / 16);
        k_lane = shared_base() + keys_at + swizzled(lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2);
        v_lane = shared_base() + values_at + slice * (slice_columns / 64) * tile_keys * 128;
        v_lane += multiplies_bytes ? swizzled(lane, 0) : swizzled(lane % 16, lane / 16);
    }

    // S += Q K^T, over the panel in shared memory.
    INLINE void add_dot_products(Scores (&scores)[row_groups]) const {
        constexpr int steps = panel_columns * sizeof(KeyFactor) / 32;
        static_assert(steps % team_size == 0);
#pragma unroll(is_short_of_registers ? 4 : unrolled_steps(terms, steps, row_groups * Scores::count))
        for (u32 step = 0; step < steps; step += team_size) {
            u32 q[row_groups][terms][4];
            UNROLL
            for (int group = 0; group < row_groups; ++group) {
                load_terms(q[group], fragment_address<Config::tile_rows>(q_lane, 16 * group, step), QueryTile::term_bytes);
                if (Config::negative_scale) negate_terms<KeyFactor>(q[group]);
            }
            UNROLL
            for (int key = 0; key < tile_keys; key += 16) {
                u32 k[terms][4];
                load_terms(k, fragment_address<tile_keys>(k_lane, key, step), KeyTile::term_bytes);
                UNROLL
                for (int group = 0; group < row_groups; ++group) {
                    multiply_add<KeyFactor>(scores[group].values + key / 2, q[group], k, 0);
                    multiply_add<KeyFactor>(scores[group].values + key / 2 + 4, q[group], k, 2);
                }
            }
        }
    }

    // O += P V
    INLINE void add_weighted_values(Output (&out)[row_groups], const Scores (&weights)[row_groups]) const {
        if constexpr (multiplies_bytes) {
            add_weighted_bytes(out, weights);
        } else if constexpr (terms > 1) {
            add_weighted_terms(out, weights);
        } else {
            if (is_short_of_registers && ends_scheduling_region(0)) return;
            UNROLL
            for (int key = 0; key < tile_keys; key += 16) {
                u32 p[row_groups][terms][4];
                UNROLL
                for (int group = 0; group < row_groups; ++group) split_values<ValueFactor>(weights[group].values + key / 2, p[group]);
                UNROLL
                for (int step = 0; step < slice_columns / 16; ++step) {
                    u32 v[terms][4];
                    load_terms<Transpose::yes>(v, fragment_address<tile_keys>(v_lane, key, step), ValueTile::term_bytes);
                    UNROLL
                    for (int group = 0; group < row_groups; ++group) {
                        multiply_add<ValueFactor>(out[group].values + 8 * step, p[group], v, 0);
                        multiply_add<ValueFactor>(out[group].values + 8 * step + 4, p[group], v, 2);
                    }
                }
            }
        }
    }
};

// Where a warp leaves four of this lane's partial scores, from value `at` of a row group on.
inline u32 partial_scores_address(int warp, int group, int at) {
    return shared_base() + partial_scores_at + warp * partial_scores_of_warp + ((group * Scores::count + at) / 4 * 32 + lane_index()) * 16;
}

INLINE inline void store_partial_scores(const Scores (&scores)[row_groups], int warp) {
    UNROLL
    for (int at = 0; at < row_groups * Scores::count; at += 4) {
        const int group = at / Scores::count;
        store_shared_four(partial_scores_address(warp, group, at % Scores::count), scores[group].values + at % Scores::count);
    }
}

// Adds those of the other warps that share these rows. The sum is a tree of commuting additions, so all of them get the
// same bits, and with those the same softmax.
INLINE inline void add_partial_scores(Scores (&scores)[row_groups], int warp) {
    UNROLL
    for (int at = 0; at < row_groups * Scores::count; at += 4) {
        const int group = at / Scores::count;
        float partial[4][4];
        UNROLL
        for (int other = 1; other < team_size; ++other) load_shared_four(partial[other], partial_scores_address(warp ^ other, group, at % Scores::count));
        UNROLL
        for (int value = 0; value < 4; ++value) {
            float& score = scores[group].values[at % Scores::count + value];
            score += partial[1][value];
            if (team_size == 4) score += partial[2][value] + partial[3][value];
        }
    }
}
