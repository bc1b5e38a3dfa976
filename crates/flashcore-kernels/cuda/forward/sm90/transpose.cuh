// Three warps that transpose V, because an 8-bit `wgmma` takes only K-major operands.
//
// They also put the keys in the order in which a thread holds its weights: of each 16 keys, 2t, 2t + 1, 2t + 8 and 2t + 9
// become positions 4t to 4t + 3. The weights therefore need no shuffle.
#pragma once
#include "flashcore/float8.cuh"
#include "flashcore/mma.cuh"
#include "forward/sm90/unseen_keys.cuh"
#include "schedule/key_tiles.cuh"

constexpr int transposing_warps = 3;

// Transposes the 16 columns of one piece of all keys. Those outside `seen` become zeros, as they may be NaN.
INLINE inline void transpose_piece(u32 from, u32 to, u32 piece, KeyRange seen) {
    constexpr int groups = tile_keys / 32;
    const int lane = lane_index();
    // Each word has an even and an odd column of two keys.
    u32 words[groups][4];
    const u32 source = from + piece / 8 * key_chunk_bytes + swizzled(lane, piece % 8);
    UNROLL
    for (int group = 0; group < groups; ++group) load_matrices_transposed(words[group], source + 32 * group * 128);
    if ((loads_keys_before_first && seen.first > 0) || (loads_keys_past_end && seen.end < tile_keys)) {
        KeyRange own = seen.from(2 * (lane % 4));
        // The compiler would otherwise keep every word's mask in a register for the whole step.
        asm volatile("" : "+r"(own.first), "+r"(own.end));
        UNROLL
        for (int word = 0; word < 4 * groups; ++word) {
            words[word / 4][word % 4] &= (own.has(8 * word) ? 0xffff : 0) | (own.has(8 * word + 1) ? 0xffff0000 : 0);
        }
    }
    // Eight even columns would share banks, so a matrix has the even ones of the first eight and the odd ones of the rest.
    const u32 first_bytes = lane < 16 ? 0x6420 : 0x7531;
    const u32 second_bytes = first_bytes ^ 0x1111;
    const u32 column = 16 * piece + 2 * (lane % 8) + (lane / 4 % 2 ^ lane / 8 % 2);
    const u32 destination = to + swizzled(column, lane / 16);
    UNROLL
    for (int group = 0; group < groups; ++group) {
        const u32 (&own)[4] = words[group];
        store_matrices(fragment_address<Config::value_columns>(destination, 0, group),
                       {permute_bytes(own[0], own[1], first_bytes), permute_bytes(own[0], own[1], second_bytes),
                        permute_bytes(own[2], own[3], first_bytes), permute_bytes(own[2], own[3], second_bytes)});
    }
}

// Transposes each stage of `loaded` into a stage of the pipeline of values.
template <class Loaded> INLINE inline void transpose_tiles(const Work& work, Pipelines& pipelines, Loaded& loaded, int warp) {
    pipelines.follow_tiles([&](const Tile& tile) INLINE {
        NO_UNROLL
        for (KeyTiles keys(work, tile); keys.advance(work, tile);) {
            loaded.wait_full();
            pipelines.values.wait_empty();
            const KeyRange seen = work.window.keys_seen(tile.sequence).from(keys.first_key());
            NO_UNROLL
            for (u32 piece = warp; piece < Config::value_columns / 16; piece += transposing_warps) {
                transpose_piece(loaded.stage(), pipelines.values.stage(), piece, seen);
            }
            fence_async_proxy();
            pipelines.values.publish();
            loaded.release();
        }
    });
}
