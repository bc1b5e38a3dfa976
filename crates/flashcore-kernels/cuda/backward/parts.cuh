// Adds up the parts of a key tile that was cut. Each warp goes its own way, with the same warp of the other parts' blocks.
// The one that ends last adds them all in the order of their numbers, so nothing waits and the bits are always the same.
#pragma once
#include "backward/params.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/global_sync.cuh"

class PartsOfWarp {
    const WorkList& work_list;
    const WorkTile& work_tile;
    const int warp;

    // For four of this thread's values, from `first` on.
    float* in_place(int part, int first) const {
        const u64 values_before = (u64(work_tile.first_partial + part) * summing_warps + warp) * Config::place_values + first;
        return work_list.partials + 32 * values_before + 4 * lane_index();
    }

  public:
    PartsOfWarp(const WorkList& work_list, const WorkTile& work_tile, int warp) : work_list(work_list), work_tile(work_tile), warp(warp) {}

    // `for_each_fragment(visit)` calls `visit` on each of the warp's accumulators. If this returns true, they hold the
    // whole tile's sums.
    template <class ForEachFragment> INLINE bool gather(ForEachFragment for_each_fragment) const {
        if (work_tile.splits == 1) return true;
        const auto for_each_four = [&](auto visit) INLINE {
            int first = 0;
            for_each_fragment([&](auto& fragment) INLINE {
                UNROLL
                for (int at = 0; at < fragment.count; at += 4) visit(fragment.values + at, first + at);
                first += fragment.count;
            });
        };
        for_each_four([&](float* four, int first) INLINE { store_global(in_place(work_tile.split, first), four[0], four[1], four[2], four[3]); });
        if (!is_last_to_arrive(work_list.split_semaphores + work_tile.first_partial * summing_warps + warp, work_tile.splits)) return false;
        for_each_fragment([](auto& fragment) INLINE { fragment = {}; });
        NO_UNROLL
        for (int part = 0; part < work_tile.splits; ++part) {
            for_each_four([&](float* four, int first) INLINE { add_four(four, load_from_l2(in_place(part, first))); });
        }
        return true;
    }
};
