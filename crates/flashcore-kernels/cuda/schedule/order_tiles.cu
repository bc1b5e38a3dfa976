// Puts the row tiles in LPT order by their real lengths, sizes the L2 swizzle, and chooses the tiles to halve. There is a
// block for each chunk, and a thread for each of its row tiles. Those that are empty or go to stream-K are left out.
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"
#include "schedule/work.cuh"

struct OrderParams {
    Work work;
    u32 class_rows;
    // The blocks that attention has resident, and the keys of one KV head that L2 holds.
    u32 blocks, l2_keys;
    u32 head_tiles_per_kv_head;
    u32 may_halve;
};

// A sort key is a tile's length above these bits, and below them its place from the chunk's end, which keeps the order
// of equals.
constexpr u32 place_bits = 10, last_place = (1 << place_bits) - 1;
static_assert(Config::threads == 1 << place_bits);
// Lengths are clamped so that a chunk's sum cannot overflow.
constexpr u32 most_steps = (1 << 21) - 1;
// A swizzle group holds at least this many times its longest tile for each block, or that tile could start too late.
constexpr float least_group_depth = 3.0f;
// Lengths count as even if their mean is at least this much of the longest.
constexpr float even_mean = 0.75f;
// `HALVED_TILE` in `cost.rs`.
constexpr float halved_tile = 0.68f;

// The steps that a tile takes, and one more for its start and its end.
INLINE inline u32 length_of(const Work& work, const Tile& tile) {
    if (tile.is_empty() || work.uses_stream_k(tile.sequence)) return 0;
    u32 steps = tile.steps.count();
    if (Config::has_masks && work.classes) {
        constexpr u32 visible_bits = visible * 0x01010101;
        const uint4* classes = reinterpret_cast<const uint4*>(work.classes + u64(tile.class_row) * work.class_stride);
        steps = 0;
#pragma unroll 4
        for (int piece = tile.steps.first / 16; 16 * piece < tile.steps.end; ++piece) {
            const auto [x, y, z, w] = classes[piece];
            steps += __popc(x & visible_bits) + __popc(y & visible_bits) + __popc(z & visible_bits) + __popc(w & visible_bits);
        }
    }
    return min(steps + 1, most_steps);
}

// A bitonic sort of one key from each thread, largest first. Threads from `count` on must give zero.
INLINE inline u32 sort_across_block(u32 key, u32 count) {
    __shared__ u32 keys[2][Config::threads];
    int side = 0;
    for (u32 run = 2; run < 2 * count; run *= 2) {
        for (u32 distance = run / 2; distance > 0; distance /= 2) {
            u32 other;
            if (distance < 32) {
                other = __shfl_xor_sync(all_lanes, key, distance);
            } else {
                // The two sides alternate, so one barrier is enough.
                keys[side][threadIdx.x] = key;
                __syncthreads();
                other = keys[side][threadIdx.x ^ distance];
                side ^= 1;
            }
            const bool keeps_larger = !(threadIdx.x & run) == !(threadIdx.x & distance);
            key = keeps_larger ? max(key, other) : min(key, other);
        }
    }
    return key;
}

// As `Halving::of_last_wave` in `strategy.rs`.
INLINE inline Halving halve_last_wave(u32 tiles, u32 blocks) {
    const u32 last_wave = tiles % blocks;
    return {tiles - last_wave, 2 * last_wave <= blocks ? last_wave : 0};
}

extern "C" __global__ void __launch_bounds__(Config::threads) order_tiles(const __grid_constant__ OrderParams params) {
    pdl_wait();
    const Work& work = params.work;
    const LptOrder& order = work.order;
    // Later rows see more keys, so the last row tiles are in the first chunk.
    const u32 first_row = (order.chunk_count - 1 - blockIdx.x) * order.chunk_capacity;
    const u32 count = min(order.chunk_capacity, params.class_rows - min(first_row, params.class_rows));
    const bool offsets_fit = work.batch.expect_query_offsets();
    u32 length = 0;
    u32 new_steps = 0;
    if (threadIdx.x < count) {
        const Tile tile = work.tile_of_class_row(first_row + threadIdx.x, offsets_fit);
        length = length_of(work, tile);
        const bool starts_sequence = tile.first_position == 0 || threadIdx.x == 0;
        if (length > 0 && starts_sequence) new_steps = min(ceil_div(tile.sequence.keys, Config::tile_keys), most_steps);
    }

    // For each warp: its row tiles, their lengths, the steps of their sequences' keys, and the longest length.
    __shared__ u32 of_warps[4][32];
    const u32 of_warp[4] = {warp_sum(length > 0), warp_sum(length), warp_sum(new_steps), warp_max(length)};
    UNROLL
    for (int kind = 0; kind < 4; ++kind) {
        if (lane_index() == 0) of_warps[kind][threadIdx.x / 32] = of_warp[kind];
    }
    __syncthreads();
    const u32 head_tiles = work.tiles_in_class_row();
    const float total_length = max(1u, warp_sum(of_warps[1][lane_index()]));
    const float longest = warp_max(of_warps[3][lane_index()]);

    // A tile ends late if it is longer than a block's mean load, and than the longest tile will be once halved.
    __shared__ u32 late_of_warps[32];
    const u32 late_of_warp = warp_sum(length > fmaxf(__fdividef(total_length * head_tiles, params.blocks), halved_tile * longest));
    if (lane_index() == 0) late_of_warps[threadIdx.x / 32] = late_of_warp;
    __syncthreads();

    const u32 key = sort_across_block(length ? length << place_bits | (last_place - threadIdx.x) : 0, count);
    if (key > 0) {
        const Tile tile = work.tile_of_class_row(first_row + last_place - (key & last_place), offsets_fit);
        order.entries[blockIdx.x * order.chunk_capacity + threadIdx.x] = {
            tile.sequence.index, tile.first_position / tile_positions, tile.first_head / Config::packed_heads, offsets_fit};
    }
    if (threadIdx.x >= 32) return;
    const u32 row_tiles = warp_sum(of_warps[0][threadIdx.x]);
    const u32 key_steps = max(1u, warp_sum(of_warps[2][threadIdx.x]));
    const u32 late_row_tiles = warp_sum(late_of_warps[threadIdx.x]);
    if (threadIdx.x > 0) return;
    const float fit_l2 = float(params.l2_keys / Config::tile_keys / key_steps) * params.head_tiles_per_kv_head;
    const float deep_enough = 1.0f + __fdividef(least_group_depth * params.blocks * longest, total_length);
    Halving halving = {};
    if (params.may_halve && order.chunk_count == 1) {
        const bool lengths_are_even = total_length >= even_mean * longest * row_tiles;
        halving = lengths_are_even ? halve_last_wave(row_tiles * head_tiles, params.blocks) : Halving{0, late_row_tiles * head_tiles};
    }
    order.chunks[blockIdx.x] = {row_tiles, u32(fminf(fmaxf(fit_l2, deep_enough), head_tiles)), halving};
    if (blockIdx.x == 0) *order.tile_counter = 0;
}
