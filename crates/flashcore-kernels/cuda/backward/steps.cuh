// Walks a work tile's steps, skips those that the masks hide, and knows each one's place in the order of dQ's
// additions. Every lane of a warp must take part.
//
// All heads of a tile of queries go together, and the planner says in which order the tiles of queries go.
#pragma once
#include "backward/params.cuh"
#include "flashcore/warp.cuh"

// Beside the bits of a `Class`. A step that `has_row_max` also counts as crossing an edge, which spares other steps a test.
enum StepFlag : u32 { crosses_an_edge = 0x100, has_stray_rows = 0x200, is_last_step = 0x400, has_row_max = 0x800 };
constexpr bool steps_may_have_row_max = RowStats::has_row_max && !RowStats::row_max_is_finite;

struct alignas(16) Step {
    int first_position, head;
    u32 flags;
    // How many key tiles add to its record before this one.
    u32 dq_order;

    u32 record(const Params& params, const WorkTile& work_tile) const {
        return params.record(head, work_tile.row_tile_offset + u32(first_position) / Config::tile_rows);
    }
};

// Counts the steps from `first` to `end` of a row tile's classes that the masks do not hide.
inline u32 count_visible(const u8* classes, int first, int end) {
    u32 count = 0;
    NO_UNROLL
    for (int step = first & ~3; step < end; step += 4) {
        u32 four = *reinterpret_cast<const u32*>(classes + step) & visible * 0x01010101u;
        if (step < first) four >>= 8 * (first - step);
        if (step + 4 > end) four <<= 8 * (max(step, first) + 4 - end);
        count += __popc(four);
    }
    return count;
}

class StepWalk {
    // Each lane works out one of 32 steps, so that the latency of their classes is paid once.
    Step own;
    u32 wanted = 0;
    int looked_at = 0;

    // Of the key tiles that a tile of queries sees.
    INLINE static Steps listed_before(const WorkTile& work_tile, Steps seen) {
        if (Config::last_keys_first) return {work_tile.key_tile + 1, seen.end};
        const bool is_reversed = is_triangular && work_tile.key_tile < work_tile.reversed_key_tiles;
        return {is_reversed ? work_tile.key_tile + 1 : seen.first, is_reversed ? min(seen.end, work_tile.reversed_key_tiles) : work_tile.key_tile};
    }

    INLINE static Step describe(const Params& params, const WorkTile& work_tile, u32 index) {
        const Work& work = params.work;
        u32 row_tiles_before = index;
        const int head = work_tile.first_head + work.heads_per_kv_head.take(row_tiles_before);
        const int past_the_turn = row_tiles_before - (is_triangular ? work_tile.ascending_row_tiles : 0);
        const bool ascends = Config::last_keys_first || (is_triangular && past_the_turn < 0);
        const int row_tile = ascends ? work_tile.row_tiles.first + row_tiles_before : work_tile.row_tiles.end - 1 - past_the_turn;
        const Tile tile = work.tile(work_tile.sequence, row_tile, head);
        const Steps earlier = listed_before(work_tile, tile.steps);
        Step step{tile.first_position, head, visible | needs_all_masks, u32(earlier.count())};

        const bool sees_start = work.window.first_key(work_tile.sequence, tile.last_position()) <= work_tile.first_key();
        const bool sees_end = work.window.end_key(work_tile.sequence, tile.first_position) >= work_tile.first_key() + Config::tile_keys;
        u32 flags = sees_start && sees_end ? 0 : crosses_an_edge;
        // A rule may give anything for a row past the end.
        if (Config::score_rule && tile.rows() < Config::tile_rows) flags |= crosses_an_edge;
        if (queries_are_ragged && tile.rows() < Config::tile_rows) flags |= has_stray_rows;
        if (steps_may_have_row_max && params.coarse_marks[step.record(params, work_tile)]) flags |= has_row_max | crosses_an_edge;
        if (Config::has_masks && work.classes) {
            const u8* classes = work.classes + u64(tile.class_row) * work.class_stride;
            step.flags = classes[work_tile.key_tile];
            if (step.flags & visible) step.dq_order = count_visible(classes, earlier.first, earlier.end);
        }
        step.flags |= flags;
        return step;
    }

  public:
    // Whether there is another step.
    INLINE bool has_next(const Params& params, const WorkTile& work_tile) {
        const int count = params.work.heads_per_kv_head.value * work_tile.row_tiles.count();
        NO_UNROLL
        for (; wanted == 0 && looked_at < count; looked_at += 32 * work_tile.splits) {
            const int index = looked_at + lane_index() * work_tile.splits + work_tile.split;
            own = describe(params, work_tile, min(index, count - 1));
            wanted = __ballot_sync(all_lanes, index < count && own.flags & visible);
        }
        return wanted != 0;
    }

    // There must be one.
    INLINE Step take() {
        const int lane = lowest_lane(wanted);
        wanted &= wanted - 1;
        const auto of_lane = [&](auto value) { return __shfl_sync(all_lanes, value, lane); };
        return {of_lane(own.first_position), of_lane(own.head), of_lane(own.flags), of_lane(own.dq_order)};
    }
};
