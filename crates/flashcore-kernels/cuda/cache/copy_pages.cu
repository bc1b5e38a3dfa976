// Copies whole pages within a cache. Each row of the grid has one pair of pages.
#include "config.cuh"
#include "flashcore/pdl.cuh"

struct CopyPagesParams {
    u8* cache;
    const int* pairs;
    u32* fault_word;
    // In bytes: of pages, then of a page's three axes.
    i64 page_stride, strides[3];
    i64 pair_stride, side_stride;
    // A page is `units` units of `unit_bytes`. These are the extents of its two inner axes.
    Divisor middle, inner;
    u32 units, unit_bytes, pages;
};

constexpr int no_page = -1;

struct Pair {
    int from, to;

    Pair(const CopyPagesParams& params, u32 index)
        : from(params.pairs[index * params.pair_stride]), to(params.pairs[index * params.pair_stride + params.side_stride]) {}

    bool is_idle() const { return from == no_page || to == no_page || from == to; }
};

// Copies run in no order, so none may write a page that another uses. Each warp looks for itself.
INLINE inline bool is_disturbed(const CopyPagesParams& params, Pair own) {
    bool found = false;
    for (u32 index = lane_index(); index < gridDim.y; index += 32) {
        const Pair other(params, index);
        found |= index != blockIdx.y && !other.is_idle() && (other.to == own.to || other.from == own.to);
    }
    return __any_sync(all_lanes, found);
}

template <class Unit> INLINE inline void copy_units(const CopyPagesParams& params, Pair pair) {
    for (u32 unit = blockIdx.x * Config::threads + threadIdx.x; unit < params.units; unit += gridDim.x * Config::threads) {
        u32 outer = unit;
        const u32 inner = params.inner.take(outer);
        const u32 middle = params.middle.take(outer);
        u8* first = params.cache + outer * params.strides[0] + middle * params.strides[1] + inner * params.strides[2];
        *reinterpret_cast<Unit*>(first + pair.to * params.page_stride) = *reinterpret_cast<const Unit*>(first + pair.from * params.page_stride);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) copy_pages(const __grid_constant__ CopyPagesParams params) {
    pdl_wait();
    const Pair pair(params, blockIdx.y);
    if (pair.is_idle()) return;
    if (u32(pair.from) >= params.pages || u32(pair.to) >= params.pages || is_disturbed(params, pair)) {
        atomicMax(params.fault_word, blockIdx.y + 1);
        return;
    }
    if (params.unit_bytes == 16) return copy_units<uint4>(params, pair);
    if (params.unit_bytes == 4) return copy_units<u32>(params, pair);
    if (params.unit_bytes == 2) return copy_units<u16>(params, pair);
    copy_units<u8>(params, pair);
}
