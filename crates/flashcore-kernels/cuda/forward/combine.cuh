// Combines the splits of a tile, and writes its rows of the output. `schedule/partials.cuh` has the equations.
#pragma once
#include "flashcore/global_sync.cuh"
#include "forward/results.cuh"
#include "schedule/work.cuh"

constexpr u32 pieces_in_row = Config::value_columns / 4;
// Up to this many lanes share the splits of a piece. The warp's other lanes then still write a whole sector together.
constexpr u32 most_lanes_for_piece = 8;
// `MOST_ROWS_TO_COMBINE` and `SEMAPHORES_PER_RANGE` in `schedule/strategy.rs`.
constexpr bool may_combine_in_kernel = Config::split_kv && Config::tile_rows <= 64;
constexpr int semaphores_per_range = 16;

INLINE inline void store_piece(const Results& results, const SplitInfo& info, u32 row, u32 column_in_slice, const Piece& piece) {
    const int head = info.first_head + row % Config::packed_heads;
    const int position = info.first_position + row / Config::packed_heads;
    const int column = info.slice * Config::value_columns + column_in_slice;
    if (results.lse.data && column == 0) *results.lse.row(info.batch, head, position) = piece.lse;
    const auto [x, y, z, w] = piece.values;
    store_four(results, results.out.row(info.batch, head, position), column, {x, y, z, w});
}

// The pieces of a tile that one of several warps combines.
struct PiecesOfWarp {
    u32 first, end;

    // They come in fours, which fill a sector of a 16-bit output.
    PiecesOfWarp(int rows, u32 warp, u32 warps) {
        const u32 pieces = rows * pieces_in_row;
        const u32 each = 4 * ceil_div(pieces, 4 * warps);
        first = warp * each;
        end = min(pieces, first + each);
    }

    bool is_empty() const { return first >= end; }

    INLINE void combine(const StreamK& stream_k, const Results& results, const SplitInfo& info, u32 first_partial) const {
        const Partials partials{stream_k.values, stream_k.lse, stream_k.split_rows, Config::value_columns};
        // The fewer pieces there are, the more lanes can share the splits of each.
        u32 lanes_for_piece = 1;
        while (lanes_for_piece < most_lanes_for_piece && 2 * lanes_for_piece * (end - first) <= 32) lanes_for_piece *= 2;
        const u32 pieces_at_once = 32 / lanes_for_piece;
        NO_UNROLL
        for (u32 start = first; start < end; start += pieces_at_once) {
            const u32 own = start + lane_index() % pieces_at_once;
            const u32 row = min(own, end - 1) / pieces_in_row;
            const u32 column = 4 * (min(own, end - 1) % pieces_in_row);
            const RowSplits splits{first_partial * partials.rows + row, u32(info.count)};
            SplitSum sum;
            sum.add_splits(partials, splits, column, lane_index() / pieces_at_once, lanes_for_piece);
            NO_UNROLL
            for (u32 distance = pieces_at_once; distance < 32; distance *= 2) sum.add_lane(distance);
            if (lane_index() < pieces_at_once && own < end) store_piece(results, info, row, column, sum.finish());
        }
    }
};

// The last block to finish a split of a tile combines them all, as in TensorRT-LLM's XQA, so decoding needs one launch.
//
// All `Warps` warps that compute call this after they have stored the tile, and `sync` is a barrier for them. Each then has
// its own pieces and its own semaphore, so no warp has to tell another that it came last.
template <int Warps, class Sync>
INLINE inline void combine_if_last(const StreamK& stream_k, const Results& results, const Tile& tile, int warp, Sync sync) {
    if constexpr (may_combine_in_kernel) {
        static_assert(Warps <= semaphores_per_range);
        if (!uniform(tile.is_split()) || !stream_k.semaphores) return;
        sync();
        // If ptxas cannot see that a warp stays together here, it keeps the main loop out of the uniform registers.
        SplitInfo info = split_info_of(tile);
        info.count = uniform(info.count);
        const PiecesOfWarp pieces(uniform(info.rows), warp, Warps);
        if (pieces.is_empty()) return;
        const u32 first_range = tile.split / 2 - tile.split_rank;
        if (!is_last_to_arrive(stream_k.semaphores + first_range * semaphores_per_range + warp, stream_k.semaphore_tag, info.count)) return;
        pieces.combine(stream_k, results, info, 2 * first_range + 1);
    }
}
