// The keys that a query sees around its own place. A causal mask is a window with nothing to the right.
#pragma once
#include "attention/sequence.cuh"

struct Window {
    int left, right;

    int first_key(const Sequence& sequence, int position) const {
        return Config::window_left ? max(0, sequence.diagonal(position) - left) : 0;
    }

    // One past its last key. It may be below the first.
    int end_key(const Sequence& sequence, int position) const {
        return Config::window_right ? min(sequence.keys, sequence.diagonal(position) + right + 1) : sequence.keys;
    }

    // The same for the queries that see a key.
    int first_query(const Sequence& sequence, int key) const {
        return Config::window_right ? max(0, key - sequence.diagonal(0) - right) : 0;
    }

    int end_query(const Sequence& sequence, int key) const {
        return Config::window_left ? min(sequence.queries, key - sequence.diagonal(0) + left + 1) : sequence.queries;
    }
};
