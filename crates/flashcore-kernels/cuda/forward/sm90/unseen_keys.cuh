// TMA clips a box at the tensor's edge, and not at the edge of the keys that a sequence sees. The rows beyond may hold NaN,
// which a weight of zero does not stop, so they are cleared in shared memory. A gather leaves zeros there by itself.
#pragma once
#include "forward/sm90/pipelines.cuh"

constexpr bool loads_keys_before_first = !Config::gathers && Config::window_left;
constexpr bool loads_keys_past_end = !Config::gathers && (keys_are_ragged || has_unseen_last_keys);

// Only a tile's first step can reach past the keys that its sequence sees, and only its last step can start before them.
// These two call `clear(first, end)` with the step's unseen rows, if it has any.
template <class Clear> INLINE inline void clear_past_end(const Work& work, const Tile& tile, int first_key, Clear clear) {
    const int end = work.window.keys_seen(tile.sequence).end - first_key;
    if (loads_keys_past_end && end < tile_keys) clear(end, tile_keys);
}

template <class Clear> INLINE inline void clear_before_first(const Work& work, const Tile& tile, int first_key, Clear clear) {
    const int first = work.window.keys_seen(tile.sequence).first - first_key;
    if (loads_keys_before_first && first > 0) clear(0, first);
}

// Zeroes the rows from `first` to `end` in each of the `Chunks` chunks at `chunk_at(chunk)`. All `Threads` threads of some
// neighbouring warpgroups take part, and meet at the named `barrier`.
template <int Chunks, int Threads, class ChunkAt> INLINE inline void clear_rows(int first, int end, int barrier, ChunkAt chunk_at) {
    NO_UNROLL
    for (u32 offset = 128 * first + 16 * (threadIdx.x % Threads); offset < 128 * end; offset += 16 * Threads) {
        UNROLL
        for (int chunk = 0; chunk < Chunks; ++chunk) store_shared_piece(chunk_at(chunk) + offset, {});
    }
    fence_async_proxy();
    named_barrier_sync<Threads>(barrier);
}

// The same for the stage of V that the consumers are at, once it has arrived.
template <int Columns, int Threads> INLINE inline void clear_values(const Pipelines& pipelines, int first, int end, int barrier) {
    pipelines.values.wait_full();
    const auto chunk_at = [&](int chunk) { return pipelines.values.stage() + chunk * key_chunk_bytes; };
    clear_rows<chunks_of<ValueFactor>(Columns), Threads>(first, end, barrier, chunk_at);
}
