// Classes each step of each row tile by its masks: hidden, open, or in need of a look at each score. The heads that share a
// mask then neither load what it hides nor read it where it changes nothing.
//
// With a dense mask to read, a block takes one step. With a block mask alone, a thread does.
#include "attention/masks.cuh"
#include "flashcore/pdl.cuh"
#include "schedule/work.cuh"

struct ClassifyParams {
    Work work;
    Masks masks;
    Divisor steps;
    u32 count;
    // A dense mask that differs between heads is mostly a bias, and reading it twice would gain nothing.
    u32 reads_dense;
};

struct Findings {
    bool any_visible = false;
    bool any_change = false;
    bool any_partial = Config::mask_rule;
};

INLINE inline Findings look_at_blocks(const Masks& masks, const Tile& tile, int first_key, int last_key) {
    Findings found{false, false, false};
    const int heads = masks.blocks.plane_stride == 0 && masks.full_blocks.plane_stride == 0 ? 1 : Config::packed_heads;
    const int first_column = masks.block_column(tile.sequence, first_key);
    const int last_column = masks.block_column(tile.sequence, last_key);
    for (int head = tile.first_head; head < tile.first_head + heads; ++head) {
        for (int row = masks.block_row(tile.first_position); row <= masks.block_row(tile.last_position()); ++row) {
            for (int column = first_column; column <= last_column; ++column) {
                const bool is_open = masks.is_open(tile.sequence, head, row, column);
                found.any_visible |= is_open;
                found.any_change |= !is_open;
                found.any_partial |= Config::mask_rule && is_open && !masks.is_full(tile.sequence, head, row, column);
            }
        }
    }
    return found;
}

// By the whole block: a warp for each row, and a lane for each key.
INLINE inline Findings look_at_entries(const Masks& masks, const Tile& tile, int first_key, int last_key) {
    Findings found;
    const int last_position = masks.dense.row_stride == 0 ? tile.first_position : tile.last_position();
#pragma unroll 4
    for (int position = tile.first_position + threadIdx.x / 32; position <= last_position; position += Config::threads / 32) {
        UNROLL
        for (int offset = 0; offset < Config::tile_keys; offset += 32) {
            const int key = min(first_key + offset + lane_index(), last_key);
            const float bias = bias_of(*masks.entry(tile.sequence, 0, position, key));
            found.any_visible |= bias != -infinity();
            found.any_change |= bias != 0.0f;
        }
    }
    __shared__ u32 of_warps[Config::threads / 32];
    const u32 of_warp = __reduce_or_sync(all_lanes, found.any_visible | found.any_change << 1);
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const u32 of_block = __reduce_or_sync(all_lanes, of_warps[lane_index() % (Config::threads / 32)]);
    return {bool(of_block & 1), bool(of_block & 2)};
}

extern "C" __global__ void __launch_bounds__(Config::threads, 1) classify_tiles(const __grid_constant__ ClassifyParams params) {
    pdl_wait();
    const bool reads_dense = has_dense_mask && params.reads_dense;
    const u32 index = reads_dense ? blockIdx.x : blockIdx.x * Config::threads + threadIdx.x;
    if (index >= params.count) return;
    u32 class_row = index;
    const int step = params.steps.take(class_row);
    const Tile tile = params.work.tile_of_class_row(class_row);
    u32 found_class = 0;
    if (!tile.is_empty() && tile.steps.first <= step && step < tile.steps.end) {
        const int first_key = step * Config::tile_keys;
        const int last_key = min(first_key + Config::tile_keys, tile.sequence.keys) - 1;
        Findings blocks{true, false};
        if (Config::block_mask) blocks = look_at_blocks(params.masks, tile, first_key, last_key);
        Findings entries{true, has_dense_mask};
        if (reads_dense && blocks.any_visible) entries = look_at_entries(params.masks, tile, first_key, last_key);
        if (blocks.any_visible && entries.any_visible) {
            found_class = visible | (blocks.any_change ? needs_block_mask : 0) | (entries.any_change ? needs_dense_mask : 0);
            found_class |= blocks.any_partial ? needs_mask_rule : 0;
        }
    }
    if (!reads_dense || threadIdx.x == 0) params.work.classes[index] = found_class;
}
