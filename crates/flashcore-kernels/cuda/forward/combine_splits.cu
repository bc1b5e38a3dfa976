// The combine kernel of split-KV, for tiles whose partial results are too large for the last block to read alone.
// `schedule/partials.cuh` has the equations.
//
// There is a block for each partial result. The warps of all of a tile's blocks share its pieces equally, so no block reads
// more than about one partial result's worth.
#include "flashcore/pdl.cuh"
#include "forward/combine.cuh"

struct CombineParams {
    StreamK stream_k;
    Results results;
};

extern "C" __global__ void __launch_bounds__(Config::threads) combine_splits(const __grid_constant__ CombineParams params) {
    constexpr int warps = Config::threads / 32;
    pdl_wait();
    const SplitInfo info = params.stream_k.split_infos[blockIdx.x];
    if (info.count == 0) return;
    const PiecesOfWarp pieces(info.rows, info.rank * warps + warp_index(), info.count * warps);
    const u32 first_range = blockIdx.x / 2 - info.rank;
    if (!pieces.is_empty()) pieces.combine(params.stream_k, params.results, info, 2 * first_range + 1);
}
