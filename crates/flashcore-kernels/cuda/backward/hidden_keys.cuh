// Makes harmless the rows of a tile of K that masks hide. They may hold anything, and a weight of zero does not stop a NaN.
#pragma once
#include "backward/params.cuh"
#include "flashcore/shared_memory.cuh"

// Which they are differs from query to query, so each NaN and infinity of K becomes the largest finite value
// of its sign. A query that does see a NaN has NaN for its `lse`, and so still gives NaN.
// Each thread takes the pieces that an `OperandTile` has it copy.
template <int Threads, u32 Bytes = ceil_div(Config::head_dim, 64) * Config::tile_keys * 128> INLINE inline void make_keys_finite(u32 tile) {
    constexpr u32 largest = is_same<Element, f16> ? 0x7bff : 0x7f7f;
    const auto finite = [](u32 pair) { return pair & 0x80008000 | min(pair & 0x7fff, largest) | min(pair & 0x7fff0000, largest << 16); };
#pragma unroll 2
    for (u32 at = own_piece(); at < Bytes; at += 16 * Threads) {
        const uint4 piece = load_shared_piece(tile + at);
        store_shared_piece(tile + at, {finite(piece.x), finite(piece.y), finite(piece.z), finite(piece.w)});
    }
}
