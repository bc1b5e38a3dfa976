// The warps and the stages of `matmul_sm90.cu`. `gpu/sm90/shared_layout.rs` lays out its shared memory.
//
// A stage is 64 deep. It holds one chunk of a wide block, or several narrow blocks. The two blocks of a cluster have
// neighbouring tiles along one side, and each multicasts half of the other side.
#pragma once
#include "flashcore/shared_memory.cuh"
#include "flashcore/tma.cuh"
#include "flashcore/wgmma.cuh"
#include "matmul/tile.cuh"

constexpr int cluster_blocks = Config::cluster_blocks;
constexpr int consumer_warps = 4 * Config::consumers;
constexpr int warps_of_a_tile = Config::pingpong ? 4 : consumer_warps;

constexpr int box_depth = Config::box_depth;
constexpr int stage_steps = 64 / box_depth;
// What is left of a block after its whole boxes: 48 of 112.
constexpr int tail_depth = Config::depth % box_depth;

constexpr u32 stage_bytes = Config::stage_bytes;

using Stages = Pipeline<Config::stages, cluster_blocks>;
using StageCursor = PipelineState<Config::stages>;

// A ping-pong consumer may multiply once the other has arrived here.
inline MBarrier pingpong_barrier(int consumer) { return {shared_base() + Config::pingpong_barriers_at + 8 * consumer}; }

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

template <int Fragments, int Count> INLINE inline void pin_all(float (&sums)[Fragments][Count]) {
    UNROLL
    for (int fragment = 0; fragment < Fragments; ++fragment) pin(sums[fragment]);
}

// How one side's boxes lie in a stage.
template <int Which> struct Boxes : Side<Which> {
    using Side<Which>::tile, Side<Which>::k_major, Side<Which>::bits;
    static constexpr int loaders = Which == Config::cluster_side ? 1 : cluster_blocks;
    static constexpr int box_lines = Which ? Config::right_box_lines : Config::left_box_lines;
    static constexpr int row_bytes = (k_major ? box_depth : box_lines) * bits / 8;
    static constexpr u32 at = Which ? Config::right_at : 0;
    static constexpr u32 line_bytes = box_depth * bits / 8;
    static constexpr u32 slot_bytes = tile * line_bytes;
    // A map of 4-bit codes counts bytes along its rows.
    static constexpr u32 values_per_element = bits == 4 ? 2 : 1;

    // A K-major box cannot be narrower than its swizzle, so only the others have a map for the tail.
    static constexpr u32 loaded_bytes(bool tail) { return tile * (tail && !k_major ? tail_depth : 64) * bits / 8; }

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
            const int x = (k_major ? k : row) / values_per_element;
            map.load<loaders>(to + at + line * line_bytes, done, x, k_major ? row : k, plane, batch);
        }
    }

    INLINE static auto describe_stage(u32 stage, int first_line) {
        constexpr Major major = k_major ? Major::K : Major::MN;
        return describe<major, row_bytes>(stage + at + first_line * line_bytes, box_depth * row_bytes);
    }

    static constexpr u32 step_offset(int step) {
        return 16 * step / box_depth * slot_bytes + 16 * step % box_depth * (k_major ? 2 : row_bytes);
    }
};
