// Walks the tiles of keys that a tile of queries can see, from the last to the first, and knows which need masking.
// Every lane of a warp must take part.
#pragma once
#include "attention/scheduler.cuh"

class KeyTiles {
    static constexpr int width = Config::tile_keys;
    int current, lowest;
    // Every row sees all of the keys in this range.
    int clear_start, clear_end;
    // With a block mask: which of the 32 tiles from `batch_top` down have a true block, and which a false one.
    int batch_top;
    u32 wanted, partial;

  public:
    INLINE KeyTiles(const Params& params, const Tile& tile) {
        const int keys = tile.sequence.keys;
        const int top = tile.first_position + tile.sequence.shift(),
                  bottom = tile.last_position() + tile.sequence.shift();
        const int start = Config::window_left ? max(0, top - params.window_left) : 0;
        const int end = Config::window_right ? min(keys, bottom + params.window_right + 1) : keys;
        clear_start = Config::window_left ? bottom - params.window_left : 0;
        clear_end = Config::window_right ? min(keys, top + params.window_right + 1) : keys;
        lowest = u32(start) / width;
        current = start < end ? ceil_div(end, width) : lowest;
        if constexpr (Config::split_keys) {
            const int share = params.splits.divide(current - lowest + params.splits.value - 1);
            lowest += tile.split * share;
            current = min(current, lowest + share);
        }
        batch_top = current + 31;
        wanted = partial = 0;
    }

    // Moves to the next tile, if there is one.
    INLINE bool advance(const Params& params, const Tile& tile) {
        if (!Config::block_mask) return --current >= lowest;
        while (wanted == 0) {
            batch_top -= 32;
            if (batch_top < lowest) return false;
            classify(params, tile, batch_top - lane_index());
        }
        current = batch_top - (31 - __clz(wanted & -wanted));
        wanted &= wanted - 1;
        return true;
    }

    int first_key() const { return current * width; }

    bool crosses_an_edge() const {
        return first_key() + width > clear_end || (Config::window_left && first_key() < clear_start);
    }

    bool has_false_block() const { return Config::block_mask && (partial >> (batch_top - current) & 1); }

  private:
    // Each lane looks at one tile's blocks, so that the latency of reading them is paid once in 32 tiles.
    INLINE void classify(const Params& params, const Tile& tile, int key_tile) {
        bool any_true = false, any_false = false;
        if (key_tile >= lowest) {
            const Divisor rows = params.block_mask_rows, columns = params.block_mask_columns;
            const int last_key = min((key_tile + 1) * width, tile.sequence.keys) - 1 + tile.sequence.skipped_keys;
            const int heads = params.block_mask.plane_stride == 0 ? 1 : Config::packed_heads;
            NO_UNROLL
            for (int head = 0; head < heads; ++head) {
                NO_UNROLL
                for (int row = rows.divide(tile.first_position); row <= rows.divide(tile.last_position()); ++row) {
                    const u8* blocks = params.block_mask.row(tile.sequence.index, tile.first_head + head, row);
                    NO_UNROLL
                    for (int column = columns.divide(key_tile * width + tile.sequence.skipped_keys); column <= columns.divide(last_key); ++column) {
                        const bool open = __ldg(blocks + column * params.block_mask.column_stride);
                        any_true |= open;
                        any_false |= !open;
                    }
                }
            }
        }
        wanted = __ballot_sync(all_lanes, any_true);
        partial = __ballot_sync(all_lanes, any_false);
    }
};
