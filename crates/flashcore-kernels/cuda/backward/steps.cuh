// Walks a unit's steps, skips those that the masks hide, and knows each one's turn. Every lane of a warp must take part.
//
// All heads of a tile of queries go together, and the walk starts at the end that the earlier key tiles reach first.
#pragma once
#include "backward/params.cuh"
#include "flashcore/warp.cuh"

// Beside the bits of a `Class`. A step that `has_row_max` also counts as crossing an edge, which spares other steps a test.
enum StepFlag : u32 { crosses_an_edge = 0x100, has_stray_rows = 0x200, is_last_step = 0x400, has_row_max = 0x800 };
constexpr bool steps_may_have_row_max = Facts::has_row_max && !Facts::row_max_is_finite;

struct alignas(16) Step {
    int first_position, head;
    u32 flags;
    // How many key tiles add to its record before this one.
    u32 turn;

    u32 record(const Params& params, const Unit& unit) const {
        return params.record(head, unit.first_slot + u32(first_position) / Config::tile_rows);
    }
};

// Counts the steps from `first` to `end` of a slot's classes that the masks do not hide.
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

    INLINE static Step describe(const Params& params, const Unit& unit, u32 index) {
        const Work& work = params.work;
        const u32 row_tiles_before = index / unit.heads;
        const int row_tile = Config::last_keys_first ? unit.row_tiles.first + row_tiles_before : unit.row_tiles.end - 1 - row_tiles_before;
        const int head = unit.first_head + index - row_tiles_before * unit.heads;
        const Tile tile = work.tile(unit.sequence, row_tile, head);
        const Steps earlier = Config::last_keys_first ? Steps{unit.key_tile + 1, tile.steps.end} : Steps{tile.steps.first, unit.key_tile};
        Step step{tile.first_position, head, visible | needs_all_masks, u32(earlier.count())};

        const bool sees_start = work.window.first_key(unit.sequence, tile.last_position()) <= unit.first_key();
        const bool sees_end = work.window.end_key(unit.sequence, tile.first_position) >= unit.first_key() + Config::tile_keys;
        u32 flags = sees_start && sees_end ? 0 : crosses_an_edge;
        // A rule may give anything for a row past the end.
        if (Config::score_rule && tile.rows() < Config::tile_rows) flags |= crosses_an_edge;
        if (queries_are_ragged && tile.rows() < Config::tile_rows) flags |= has_stray_rows;
        if (steps_may_have_row_max && params.coarse_marks[step.record(params, unit)]) flags |= has_row_max | crosses_an_edge;
        if (Config::has_masks && work.classes) {
            const u8* classes = work.classes + u64(tile.slot) * work.class_stride;
            step.flags = classes[unit.key_tile];
            if (step.flags & visible) step.turn = count_visible(classes, earlier.first, earlier.end);
        }
        step.flags |= flags;
        return step;
    }

  public:
    // Whether there is another step.
    INLINE bool has_next(const Params& params, const Unit& unit) {
        const int count = unit.heads * unit.row_tiles.count();
        NO_UNROLL
        for (; wanted == 0 && looked_at < count; looked_at += 32) {
            const int index = looked_at + lane_index();
            own = describe(params, unit, min(index, count - 1));
            wanted = __ballot_sync(all_lanes, index < count && own.flags & visible);
        }
        return wanted != 0;
    }

    // There must be one.
    INLINE Step take() {
        const int lane = lowest_lane(wanted);
        wanted &= wanted - 1;
        const auto of_lane = [&](auto value) { return __shfl_sync(all_lanes, value, lane); };
        return {of_lane(own.first_position), of_lane(own.head), of_lane(own.flags), of_lane(own.turn)};
    }
};
