// The tile sizes and the shared memory of `attention_sm80.cu`.
#pragma once
#include "forward/team.cuh"
#include "forward/tile_loop.cuh"
#include "sm80/operand_tile.cuh"

constexpr int tile_keys = Config::tile_keys;
constexpr int warps = Config::threads / 32;
// The groups of 16 rows that a warp holds. With two, it uses each fragment of K and V twice.
constexpr int row_groups = Config::tile_rows / 16 / (warps / team_size);
constexpr int terms = OnTensorCores<QueryElement>::terms;
constexpr bool multiplies_bytes = sizeof(KeyFactor) == 1;

// Q and K are in shared memory a panel of columns at a time. Mostly the one panel is the whole head, and Q stays.
constexpr int panel_columns = Config::panel_columns;
constexpr int panels = ceil_div(Config::head_dim, panel_columns);

using QueryTile = OperandTile<QueryElement, KeyFactor, terms, Config::tile_rows, panel_columns>;
using KeyTile = OperandTile<CacheElement, KeyFactor, terms, tile_keys, panel_columns>;
using ValueTile = OperandTile<CacheElement, ValueFactor, terms, tile_keys, Config::value_columns>;

constexpr u32 queries_at = 0;
constexpr u32 keys_at = queries_at + QueryTile::bytes;
constexpr u32 values_at = keys_at + KeyTile::bytes;
// Where warps that share their rows leave their partial scores.
constexpr u32 partial_scores_at = values_at + ValueTile::bytes;
constexpr u32 partial_scores_of_warp = row_groups * 16 * tile_keys * sizeof(float);
constexpr u32 selected_keys_at = partial_scores_at + (team_size > 1 ? warps * partial_scores_of_warp : 0);
constexpr u32 scheduler_at = selected_keys_at + (Config::selects ? tile_keys * sizeof(int) : 0);
static_assert(scheduler_at + scheduler_bytes == Config::shared_bytes);
