// The selected keys of a tile in `attention_sm80.cu`, which takes those that the decode kernel cannot.
#pragma once
#include "forward/selected_scores.cuh"

// All rows of such a tile have one position.
struct SelectedKeys {
    const Work& work;
    const Tile& tile;

    int entry(int slot) const {
        const Sequence& sequence = tile.sequence;
        if (u32(slot) >= work.selection.slots) return no_key;
        return *work.selection.indices.at(sequence.query_batch(), 0, sequence.query_start + tile.first_position, slot);
    }

    // It is `no_key` for an empty slot, and for a key outside the window.
    INLINE int key(int slot) const {
        const Sequence& sequence = tile.sequence;
        const int key = max(entry(slot), no_key) - sequence.mask_column(0);
        const bool is_seen = work.window.first_key(sequence, tile.first_position) <= key && key < work.window.end_key(sequence, tile.first_position);
        return is_seen ? key : no_key;
    }

    // Whether the indices of the tile's steps, and their pages, are all in range; it reports them if not. The whole warp
    // takes part.
    INLINE bool expect_in_range() const {
        const Batch& batch = work.batch;
        const Sequence& sequence = tile.sequence;
        bool indices_fit = true;
        bool pages_fit = true;
        for (int slot = tile.steps.first * Config::tile_keys + lane_index(); slot < tile.steps.end * Config::tile_keys; slot += 32) {
            indices_fit &= no_key <= entry(slot) && entry(slot) < sequence.mask_column(sequence.keys);
            if (is_paged && key(slot) != no_key) pages_fit &= batch.has_page(batch.page(sequence, key(slot)));
        }
        return batch.expect(__all_sync(all_lanes, indices_fit), sequence.index, Culprit::key_indices) &&
               batch.expect(__all_sync(all_lanes, pages_fit), sequence.index, Culprit::page_table);
    }
};
