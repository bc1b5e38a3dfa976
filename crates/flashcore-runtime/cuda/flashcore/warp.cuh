// Sums and searches by a whole warp. Every lane must take part, and all get the same result.
#pragma once
#include "flashcore/common.cuh"

inline u32 warp_sum(u32 value) { return __reduce_add_sync(all_lanes, value); }

inline float warp_float_sum(float value) {
    UNROLL
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(all_lanes, value, distance);
    return value;
}

inline u32 warp_min(u32 value) { return __reduce_min_sync(all_lanes, value); }

inline u32 warp_max(u32 value) { return __reduce_max_sync(all_lanes, value); }

inline int lowest_lane(u32 lanes) { return 31 - __clz(lanes & -lanes); }

// A place in items that lie end to end. Past the last, `index` is their count and `offset` what is left over.
struct PlaceInItems {
    int index;
    u32 offset;
};

// Moves `place` on to the item that holds it, looking at 32 of the `count` items' `length`s at a time.
template <class Length> INLINE inline PlaceInItems settle(PlaceInItems place, int count, Length length) {
    NO_UNROLL
    for (; place.index < count; place.index += 32) {
        const int item = place.index + lane_index();
        const u32 own = item < count ? length(item) : 0;
        u32 end = own;
        UNROLL
        for (int distance = 1; distance < 32; distance *= 2) {
            const u32 before = __shfl_up_sync(all_lanes, end, distance);
            end += lane_index() >= distance ? before : 0;
        }
        if (const u32 ends_later = __ballot_sync(all_lanes, place.offset < end)) {
            const int lane = lowest_lane(ends_later);
            return {place.index + lane, place.offset - __shfl_sync(all_lanes, end - own, lane)};
        }
        place.offset -= __shfl_sync(all_lanes, end, 31);
    }
    return {count, place.offset};
}
