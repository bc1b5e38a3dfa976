// The keys that a query sees around its own place. A causal mask is a window with nothing to the right.
#pragma once
#include "attention/sequence.cuh"

// Whether there may be keys at a sequence's end that none of its queries sees.
constexpr bool has_unseen_last_keys = Config::window_right && !Config::bottom_right;

struct KeyRange {
    int first, end;

    bool has(int key) const { return (!Config::window_left || first <= key) && key < end; }

    // As counted from `key`.
    KeyRange from(int key) const { return {first - key, end - key}; }
};

struct Window {
    int left, right;

    int first_key(const Sequence& sequence, int position) const {
        return Config::window_left ? max(0, sequence.diagonal(position) - left) : 0;
    }

    // One past its last key. It may be below the first.
    int end_key(const Sequence& sequence, int position) const {
        return Config::window_right ? min(sequence.keys, sequence.diagonal(position) + right + 1) : sequence.keys;
    }

    // The keys that any query of the sequence sees. All others, and their pages, may hold anything, and a weight of zero
    // does not stop a NaN in V.
    KeyRange keys_seen(const Sequence& sequence) const {
        return {first_key(sequence, 0), has_unseen_last_keys ? end_key(sequence, sequence.queries - 1) : sequence.keys};
    }

    // The first and one past the last of the queries that see a key.
    int first_query(const Sequence& sequence, int key) const {
        return Config::window_right ? max(0, key - sequence.diagonal(0) - right) : 0;
    }

    int end_query(const Sequence& sequence, int key) const {
        return Config::window_left ? min(sequence.queries, key - sequence.diagonal(0) + left + 1) : sequence.queries;
    }
};
