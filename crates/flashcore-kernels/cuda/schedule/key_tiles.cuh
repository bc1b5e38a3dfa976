// Walks a tile's steps from the last to the first, skips those that the masks hide, and knows which need masking.
// Every lane of a warp must take part.
#pragma once
#include "flashcore/warp.cuh"
#include "schedule/work.cuh"

class KeyTiles {
    static constexpr int width = Config::tile_keys;
    int current, lowest;
    // Every row sees all of the keys in this range.
    int clear_start, clear_end;
    // With masks: a bit for each of the 32 steps from `batch_top` down that is still to come, and that needs each mask.
    int batch_top;
    u32 wanted = 0, dense = 0, blocks = 0, rule = 0;

    // Each lane reads one step's class, so that the latency is paid once in 32 steps.
    INLINE void read_classes(const Work& work, const Tile& tile) {
        const int step = batch_top - lane_index();
        u32 own = step >= lowest ? visible | needs_all_masks : 0;
        if (own && work.classes) own = work.classes[u64(tile.class_row) * work.class_stride + step];
        wanted = __ballot_sync(all_lanes, own & visible);
        dense = __ballot_sync(all_lanes, own & needs_dense_mask);
        blocks = __ballot_sync(all_lanes, own & needs_block_mask);
        if (Config::mask_rule) rule = __ballot_sync(all_lanes, own & needs_mask_rule);
    }

  public:
    INLINE KeyTiles(const Work& work, const Tile& tile)
        : current(tile.steps.end), lowest(tile.steps.first),
          clear_start(work.window.first_key(tile.sequence, tile.last_position())),
          clear_end(work.window.end_key(tile.sequence, tile.first_position)), batch_top(current + 31) {}

    // Moves to the next step, if there is one.
    INLINE bool advance(const Work& work, const Tile& tile) {
        if (!Config::has_masks) return --current >= lowest;
        while (wanted == 0) {
            batch_top -= 32;
            if (batch_top < lowest) return false;
            read_classes(work, tile);
        }
        current = batch_top - lowest_lane(wanted);
        wanted &= wanted - 1;
        return true;
    }

    int first_key() const { return current * width; }

    // That of the step which came last, also once there are no more.
    int last_first_key() const { return max(current, lowest) * width; }

    bool crosses_an_edge() const {
        return first_key() + width > clear_end || (Config::window_left && first_key() < clear_start);
    }

    bool needs_dense() const { return dense >> (batch_top - current) & 1; }

    bool needs_blocks() const { return blocks >> (batch_top - current) & 1; }

    bool needs_rule() const { return rule >> (batch_top - current) & 1; }
};
