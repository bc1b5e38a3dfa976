// Tensor-core products at the queries' own accuracy. For f32 queries, each factor that one bf16 cannot hold is a sum of
// **terms**: three for a query or a weight, and two for a value of an f16 cache. Otherwise every factor is one term.
#pragma once
#include "flashcore/float8.cuh"
#include "flashcore/mma.cuh"
#include "forward/params.cuh"

constexpr int query_terms = is_same<QueryElement, float> ? 3 : 1;
constexpr int cache_terms = is_same<CacheElement, f16> && is_same<KeyFactor, bf16> ? 2 : 1;

// A pair of values as pairs of `Factor`, the largest first.
template <class Factor, int Terms> INLINE inline void split(float2 rest, u32 (&terms)[Terms]) {
    UNROLL
    for (int term = 0; term < Terms; ++term) {
        terms[term] = pack<Factor>(rest.x, rest.y);
        const float2 taken = unpack<Factor>(terms[term]);
        rest = {rest.x - taken.x, rest.y - taken.y};
    }
}

// 16 rows of A, by 16 steps of k.
struct RowFactors {
    u32 terms[query_terms][4];

    // The terms lie in tiles that are `tile_bytes` apart.
    INLINE RowFactors(u32 lane_address, u32 tile_bytes) {
        UNROLL
        for (int term = 0; term < query_terms; ++term) load_matrices(terms[term], lane_address + term * tile_bytes);
    }
};

// d += a * b, where B's two registers hold pairs of the cache's values, widened to `Factor` if they have 8 bits.
template <class Factor> INLINE inline void multiply_add(float* d, const RowFactors& a, u32 b0, u32 b1) {
    if constexpr (query_terms == 1) return mma<Factor>(d, a.terms[0], b0, b1);
    u32 b[2][cache_terms] = {{b0}, {b1}};
    if constexpr (cache_terms > 1) {
        split<Factor>(unpack<f16>(b0), b[0]);
        split<Factor>(unpack<f16>(b1), b[1]);
    }
    // Tensor cores round toward zero, which adds up over a long sum. So they take the least products first, and start
    // from nothing each time.
    float sums[4] = {};
    UNROLL
    for (int order = query_terms - 1; order >= 0; --order) {
        UNROLL
        for (int term = 0; term < cache_terms && term <= order; ++term) mma<Factor>(sums, a.terms[order - term], b[0][term], b[1][term]);
    }
    UNROLL
    for (int at = 0; at < 4; ++at) d[at] += sums[at];
}
