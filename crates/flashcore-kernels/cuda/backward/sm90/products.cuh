// The five products of a step, each by one warpgroup, and the ways of dS and dQ through shared memory.
#pragma once
#include "backward/sm90/shared.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/wgmma.cuh"

using Scores = Fragment<tile_rows>;
using Rounded = u32[tile_rows / 16][4];

// Starts the dot products of 64 rows of K or V with the step's rows of Q or d_out.
template <int Columns, int Sign = 1> INLINE inline void start_dot_products(Scores& scores, u32 keys, u32 queries) {
    const auto a = describe<Major::K>(keys);
    const auto b = describe<Major::K>(queries);
    wgmma_fence();
    UNROLL
    for (int step = 0; 16 * step < Columns; ++step) {
        const u32 chunk = step / 4;
        const u32 within = step % 4 * 32;
        Wgmma<Element, tile_rows>::issue<Sign>(scores.values, a + (chunk * key_chunk_bytes + within), b + (chunk * query_chunk_bytes + within), step > 0);
    }
    wgmma_commit();
}

// Starts to add weights times d_out to dV, or dS times Q to dK.
template <int Columns> INLINE inline void start_key_sums(Fragment<Columns>& sums, const Rounded& factors, u32 queries) {
    const auto b = describe<Major::MN>(queries, query_chunk_bytes);
    wgmma_fence();
    UNROLL
    for (int step = 0; step < tile_rows / 16; ++step) Wgmma<Element, Columns>::issue(sums.values, factors[step], b + step * 16 * 128, true);
    wgmma_commit();
}

// Leaves a warp's dS where both consumers' dQ can read it. Its keys start at `first_key` of the tile. A fence must follow.
INLINE inline void share_gradients(u32 stage, int first_key, const Rounded& gradients) {
    UNROLL
    for (int step = 0; step < tile_rows / 16; ++step) {
        store_square_transposed(stage + first_key / 64 * query_chunk_bytes + step * 16 * 128, first_key % 64 / 16, gradients[step]);
    }
}

// A consumer's half of one round of dQ^T = K^T dS^T: one of the two chunks, or if there is only one, half of its queries.
template <int Round> struct QuerySums {
    static constexpr bool has_two_chunks = 2 * Round + 1 < head_chunks;
    static constexpr int rows = has_two_chunks ? tile_rows : tile_rows / 2;
    // A wgmma with N = 8 may read 16 rows of B. No other product here can be that narrow.
    static_assert(rows >= 16);
    Fragment<rows> sums;

    // `step` counts the block's steps.
    INLINE void start(const Shared& shared, int consumer, u32 step) {
        const u32 chunk = 2 * Round + (has_two_chunks ? consumer : 0);
        const auto a = describe<Major::MN>(shared.key() + chunk * key_chunk_bytes, key_chunk_bytes);
        const auto b = describe<Major::K>(shared.gradients(step) + (has_two_chunks ? 0 : consumer * rows * 128));
        wgmma_fence();
        UNROLL
        for (int key = 0; key < tile_keys; key += 16) {
            Wgmma<Element, rows>::issue(sums.values, a + key * 128, b + (key / 64 * query_chunk_bytes + key % 64 * 2), key > 0);
        }
        wgmma_commit();
    }

    // Hands it to the step's writer. The product must have been waited for.
    INLINE void stage(const Shared& shared, int warp, u32 step) {
        pin(sums.values);
        const int column_group = has_two_chunks ? warp : warp % 4;
        const int first_row_group = has_two_chunks ? 0 : warp / 4 * rows / 8;
        const u32 to = shared.sums(step) + 4 * Sums::place(column_group, first_row_group, lane_index());
        shared.sums_are_empty(step).wait((step / sum_stages * rounds + Round + 1) % 2, "sums of dQ", "the writer has read them");
        UNROLL
        for (int group = 0; group < rows / 8; ++group) store_shared_four(to + 4 * Sums::place(0, group, 0), sums.values + 4 * group);
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) shared.sums_are_full(step % writers).arrive();
    }
};

// The second round, for heads of more than 128 columns.
INLINE inline void add_later_rounds(const Shared& shared, int warp, u32 step) {
    if constexpr (rounds > 1) {
        QuerySums<1> d_q;
        d_q.start(shared, warp / 4, step);  // Already fenced.
        wgmma_wait<0>();
        d_q.stage(shared, warp, step);
    }
}
