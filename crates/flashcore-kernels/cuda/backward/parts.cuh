// Combines the partial dK and dV of a key tile whose queries were split among blocks. Each warp works on its own, with the
// same warp of the other blocks. The last to arrive adds all partial results in order, so nothing waits and the sum is deterministic.
#pragma once
#include "backward/params.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/global_sync.cuh"

class PartsOfWarp {
    const WorkList& work_list;
    const WorkTile& work_tile;
    const int warp;

    // For four of this thread's values, from `first` on.
    float* partial_result(int split, int first) const {
        const u64 values_before = (u64(work_tile.first_partial + split) * summing_warps + warp) * Config::place_values + first;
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
        for_each_four([&](float* four, int first) INLINE { store_global(partial_result(work_tile.split, first), four[0], four[1], four[2], four[3]); });
        if (!is_last_to_arrive(work_list.split_semaphores + work_tile.first_partial * summing_warps + warp, work_tile.splits)) return false;
        for_each_fragment([](auto& fragment) INLINE { fragment = {}; });
        NO_UNROLL
        for (int split = 0; split < work_tile.splits; ++split) {
            for_each_four([&](float* four, int first) INLINE { add_four(four, load_from_l2(partial_result(split, first))); });
        }
        return true;
    }
};
