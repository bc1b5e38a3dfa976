// A work tile of the forward pass: a tile of query rows, and the steps over its keys that one block takes. A step is one
// tile of keys.
//
// For GQA a tile packs `packed_heads` query heads of one KV head, interleaved by position, so that they share its keys.
#pragma once
#include "attention/window.cuh"

// Queries that select their keys share none with their neighbours.
constexpr int tile_positions = Config::selects ? 1 : Config::tile_rows / Config::packed_heads;
constexpr int not_split = -1;

struct Steps {
    int first, end;

    int count() const { return max(0, end - first); }

    Steps within(Steps other) const { return {max(first, other.first), min(end, other.end)}; }
};

// The steps that cover all keys which the queries from `first` to `last` see.
inline Steps steps_seen(const Window& window, const Sequence& sequence, int first, int last) {
    const int first_key = window.first_key(sequence, first);
    const int end_key = window.end_key(sequence, last);
    const int first_step = u32(first_key) / Config::tile_keys;
    return {first_step, first_key < end_key ? int(ceil_div(end_key, Config::tile_keys)) : first_step};
}

struct alignas(16) Tile {
    Sequence sequence;
    // Its queries. There are fewer than `tile_positions` at a sequence's end, and in a tile that was halved.
    int first_position, end_position;
    int first_head, kv_head;
    // Which `value_columns` columns of V it accumulates.
    int slice;
    Steps steps;
    // Its row in the table of mask classes.
    u32 class_row;
    // With split-KV, the partial result that this block writes, or else `not_split`. `stream_k.cuh` numbers them.
    int split;
    // Only for a split: how many its tile has, and how many come before this one.
    u16 splits, split_rank;

    bool is_empty() const { return first_position >= end_position; }

    int last_position() const { return end_position - 1; }

    int rows() const { return (end_position - first_position) * Config::packed_heads; }

    int position(u32 row) const { return first_position + row / Config::packed_heads; }

    int head(u32 row) const { return first_head + row % Config::packed_heads; }

    bool has_row(u32 row) const { return position(row) < end_position; }

    bool is_split() const { return Config::split_kv && split != not_split; }

    // Exactly one block has the first step of a tile, and accounts for its sinks.
    bool is_first_split() const { return !is_split() || split_rank == 0; }
};
static_assert(sizeof(Tile) == 64);
