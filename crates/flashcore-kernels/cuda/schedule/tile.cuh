// A tile of query rows, and the steps over its keys that one block takes. A step is one tile of keys.
//
// A tile holds `packed_heads` query heads of one KV head, interleaved by position, so that they share its keys.
#pragma once
#include "attention/window.cuh"

// Queries that select their keys share none with their neighbours.
constexpr int tile_positions = Config::selects ? 1 : Config::tile_rows / Config::packed_heads;
constexpr int no_part = -1;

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
    int first_position, first_head, kv_head;
    // Which `value_columns` columns of V it accumulates.
    int slice;
    Steps steps;
    // Its row in the table of classes.
    u32 class_row;
    // If other blocks take some of its steps: the place for this block's part of the result.
    int split;

    bool is_empty() const { return first_position >= sequence.queries; }

    int last_position() const { return min(first_position + tile_positions, sequence.queries) - 1; }

    int rows() const { return (last_position() + 1 - first_position) * Config::packed_heads; }

    int position(u32 row) const { return first_position + row / Config::packed_heads; }

    int head(u32 row) const { return first_head + row % Config::packed_heads; }

    bool has_row(u32 row) const { return position(row) <= last_position(); }

    bool is_split() const { return Config::split_kv && split != no_part; }

    // Exactly one block has the first step of a tile, and accounts for its sinks. See `shares.cuh` for the places.
    bool is_first_split() const { return !is_split() || split % 2 == 1; }
};
