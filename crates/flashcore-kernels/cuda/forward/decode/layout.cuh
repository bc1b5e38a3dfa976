// The shared memory of `attention_decode.cu`.
#pragma once
#include "forward/row_tile.cuh"
#include "forward/team.cuh"
#include "forward/tile_loop.cuh"
#include "sm80/terms.cuh"

constexpr int tile_keys = Config::tile_keys;
constexpr int warps = Config::threads / 32;
constexpr int slice_keys = tile_keys / team_size;
static_assert(warps == Config::tile_rows / 16 * team_size && Config::key_slices == team_size);

constexpr int query_terms = OnTensorCores<QueryElement>::terms;
// Beside f32 queries, an f16 takes two bf16 terms.
constexpr int cache_terms = is_same<CacheElement, f16> && query_terms > 1 ? 2 : OnTensorCores<CacheElement>::terms;

// K and V lie as they are stored. In a latent cache the keys' tile is the values' too.
constexpr int key_columns = Config::latent && Config::value_columns > Config::head_dim ? Config::value_columns : Config::head_dim;
using KeyTile = RowTile<CacheElement, CacheElement, tile_keys, key_columns, warps>;
using ValueTile = RowTile<CacheElement, CacheElement, tile_keys, Config::latent ? key_columns : Config::value_columns, warps>;
constexpr u32 values_in_stage = Config::latent ? 0 : KeyTile::bytes;
constexpr u32 stage_bytes = values_in_stage + ValueTile::bytes;

// Each term of the queries and of the weights is a tile of swizzled chunks of 64 columns.
constexpr int head_steps = ceil_div(Config::head_dim, 16);
constexpr u32 query_term_bytes = ceil_div(head_steps, 4) * Config::tile_rows * 128;
constexpr u32 weight_term_bytes = ceil_div(tile_keys, 64) * Config::tile_rows * 128;

constexpr u32 queries_at = Config::stages * stage_bytes;
constexpr u32 weights_at = queries_at + query_terms * query_term_bytes;
constexpr u32 table_at = weights_at + query_terms * weight_term_bytes;
constexpr u32 slots_at = table_at + Config::tile_rows * team_size * sizeof(float);
constexpr u32 spoiled_at = slots_at + (Config::selects ? Config::stages * tile_keys * sizeof(int) : 0);
constexpr u32 scheduler_at = spoiled_at + 32;
static_assert(scheduler_at + scheduler_bytes == Config::shared_bytes && warps * sizeof(u32) <= 32);

// Of an even column and the next, in a tile of queries or of weights.
inline u32 pair_offset(int row, int column) {
    return column / 64 * Config::tile_rows * 128 + swizzled(row, column / 8 % 8) + column % 8 * 2;
}

// Writes a pair as the terms of `Factor`.
template <class Factor, Range Values> INLINE inline void store_terms(u32 offset, u32 term_bytes, float2 pair) {
    u32 terms[query_terms];
    split_pair<Factor, Values>(pair, terms);
    UNROLL
    for (int term = 0; term < query_terms; ++term) *shared_array<u32>(offset + term * term_bytes) = terms[term];
}
