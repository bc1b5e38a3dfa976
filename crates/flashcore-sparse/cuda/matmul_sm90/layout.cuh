// The warps and the shared memory of `matmul_sm90.cu`.
//
// A stage is 64 deep. It holds one chunk of a wide block, or several narrow blocks. The two blocks of a cluster have
// neighbouring tiles along one side, and each loads half of the other side for both.
#pragma once
#include "flashcore/shared_memory.cuh"
#include "flashcore/tma.cuh"
#include "flashcore/wgmma.cuh"
#include "matmul/tile.cuh"

constexpr int cluster_blocks = Config::cluster_blocks;
// Consumers either share each tile, 64 rows each, or take whole tiles in turn.
constexpr int consumers = Config::takes_turns ? 2 : Config::tile_rows / 64;
constexpr int consumer_warps = 4 * consumers;
constexpr int warps_of_a_tile = Config::takes_turns ? 4 : consumer_warps;

constexpr int box_depth = Config::box_depth;
constexpr int stage_steps = 64 / box_depth;
// What is left of a block after its whole boxes: 48 of 112.
constexpr int tail_depth = Config::depth % box_depth;

constexpr u32 stage_bytes = 128 * (Config::tile_rows + Config::tile_columns);
constexpr u32 staging_buffer_bytes = 16 * 128;
// A wgmma of 8 columns may read 16, which must not run past the end of shared memory.
constexpr u32 padding_bytes = Config::tile_columns < 16 ? 128 * (16 - Config::tile_columns) : 0;
constexpr u32 staging_at = Config::stages * stage_bytes + padding_bytes;
constexpr u32 barriers_at = staging_at + consumer_warps * Config::staging_buffers * staging_buffer_bytes;

using Stages = Pipeline<Config::stages, cluster_blocks>;
using StageCursor = PipelineState<Config::stages>;

constexpr u32 turns_at = barriers_at + Stages::barrier_bytes;
static_assert(turns_at + 16 == Config::shared_bytes);

// A consumer may multiply once the other has arrived here.
inline MBarrier turn_of(int consumer) { return {shared_base() + turns_at + 8 * consumer}; }

struct Sm90Params {
    TensorMap factors[2], tails[2], out;
    Params common;
    // The batch coordinate's factor: 0 for a tensor that all batches share.
    int batched[2], out_is_batched;
    u32 has_loads, out_has_map;
};

inline int whole_boxes(const Tile& tile) { return has_steps ? Config::depth / box_depth : ceil_div(tile.inner, 64); }

inline int stage_count(const Tile& tile) {
    return ceil_div(tile.steps(), stage_steps) * (whole_boxes(tile) + (tail_depth > 0));
}

// How one side's boxes lie in a stage.
template <int Which> struct Boxes : Side<Which> {
    using Side<Which>::tile, Side<Which>::k_major;
    static constexpr int loaders = Which == Config::cluster_side ? 1 : cluster_blocks;
    static constexpr int box_lines = Which ? Config::right_box_lines : Config::left_box_lines;
    static constexpr int row_bytes = 2 * (k_major ? box_depth : box_lines);
    static constexpr u32 at = Which * 128 * Config::tile_rows;
    static constexpr u32 slot_bytes = 2 * tile * box_depth;

    // A K-major box cannot be narrower than its swizzle, so only the others have a map for the tail.
    static constexpr u32 loaded_bytes(bool tail) { return 2 * tile * (tail && !k_major ? tail_depth : 64); }

    INLINE static void load(const Sm90Params& all, const Tile& of, u32 to, MBarrier done, int index, int k, bool tail) {
        const TensorMap& map = tail && !k_major ? all.tails[Which] : all.factors[Which];
        const int plane = factor_plane<Which>(index);
        const int batch = of.batch * all.batched[Which];
        k += of.factor_k<Which>(index);
        UNROLL
        for (int first = 0; first < tile; first += loaders * box_lines) {
            const int line = first + (loaders > 1 ? cluster_rank() * box_lines : 0);
            if (tile % (loaders * box_lines) != 0 && line >= tile) break;
            const int row = row_of_line<Which>(all.common, of, line);
            map.load<loaders>(to + at + 2 * line * box_depth, done, k_major ? k : row, k_major ? row : k, plane, batch);
        }
    }

    INLINE static auto describe_stage(u32 stage, int first_line) {
        constexpr Major major = k_major ? Major::K : Major::MN;
        return describe<major, row_bytes>(stage + at + 2 * first_line * box_depth, box_depth * row_bytes);
    }

    static constexpr u32 step_offset(int step) {
        return 16 * step / box_depth * slot_bytes + 16 * step % box_depth * (k_major ? 2 : row_bytes);
    }
};
