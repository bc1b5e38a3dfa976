// Products on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address.
#include "matmul/copier.cuh"
#include "matmul/warp_sums.cuh"

constexpr int stages = Config::stages;
constexpr int warps_across = Config::threads / 32 / Config::warps_down;
constexpr int warp_rows = Config::tile_rows / Config::warps_down;
constexpr int warp_columns = Config::tile_columns / warps_across;
// A warp has the same share of a tile's gates as of their partners.
constexpr int warp_outputs = Side<1>::outputs / warps_across;

using Left = Copier<0, Config::threads>;
using Right = Copier<1, Config::threads>;
using Sums = float[warp_rows / 16][warp_columns / 2];

constexpr u32 stage_bytes = Left::bytes + Right::bytes;
static_assert(stages * stage_bytes == Config::shared_bytes);

// Reads a warp's part of one side of a stage.
template <int Which> struct Reader {
    u32 lane_address;

    // mma wants the left side's four matrices to run along the tile first, and the right side's along k first.
    INLINE Reader(u32 side, int first) {
        const int lane = lane_index();
        const int along_tile = Which ? lane / 16 : lane / 8 % 2;
        const int along_k = Which ? lane / 8 % 2 : lane / 16;
        if (Side<Which>::k_major) {
            lane_address = side + swizzled(first + 8 * along_tile + lane % 8, along_k);
        } else {
            lane_address = side + first / 64 * 64 * 128 + swizzled(8 * along_k + lane % 8, first % 64 / 8 + along_tile);
        }
    }

    // 16 lines from `line` on, at one of the stage's four steps of 16.
    INLINE void load(u32 (&to)[4], u32 stage, int line, int step) const {
        if (Side<Which>::k_major) {
            load_matrices(to, fragment_address<Side<Which>::tile>(lane_address, line, step) + stage);
        } else {
            load_matrices_transposed(to, fragment_address<64>(lane_address, 16 * step, line / 16) + stage);
        }
    }
};

INLINE inline void multiply_stage(Sums& sums, const Reader<0>& lefts, const Reader<1>& rights, u32 stage) {
    UNROLL
    for (int step = 0; step < 4; ++step) {
        u32 left[warp_rows / 16][4];
        UNROLL
        for (int row = 0; row < warp_rows; row += 16) lefts.load(left[row / 16], stage, row, step);
        UNROLL
        for (int column = 0; column < warp_columns; column += 16) {
            u32 right[4];
            rights.load(right, stage, column % warp_outputs + column / warp_outputs * Side<1>::outputs, step);
            UNROLL
            for (int group = 0; group < warp_rows / 16; ++group) {
                mma<Element>(sums[group] + column / 2, left[group], right[0], right[1]);
                mma<Element>(sums[group] + column / 2 + 4, left[group], right[2], right[3]);
            }
        }
    }
}

template <bool Whole>
INLINE inline void add_up(Sums& sums, const Left& left, const Right& right, int terms, int first_row,
                          int first_column) {
    const int stage_count = ceil_div(terms, 64);
    const u32 base = shared_base();
    const Reader<0> lefts(base, first_row);
    const Reader<1> rights(base + Left::bytes, first_column);
    const auto next = [](u32 offset) { return offset == (stages - 1) * stage_bytes ? 0 : offset + stage_bytes; };

    // Steps are fetched a stage ahead of their copies.
    Step left_step = left.fetch(0);
    Step right_step = right.fetch(0);
    u32 writing = 0;
    const auto copy_stage = [&](int stage) INLINE {
        if (stage < stage_count) {
            if constexpr (Whole) {
                left.copy_whole(left_step, stage, terms, base + writing);
                right.copy_whole(right_step, stage, terms, base + writing + Left::bytes);
            } else {
                left.copy_any(left_step, stage, base + writing);
                right.copy_any(right_step, stage, base + writing + Left::bytes);
            }
            left_step = left.fetch(stage + 1);
            right_step = right.fetch(stage + 1);
        }
        commit_copies();
        writing = next(writing);
    };
    NO_UNROLL
    for (int stage = 0; stage < stages - 1; ++stage) copy_stage(stage);
    u32 reading = 0;
    NO_UNROLL
    for (int stage = 0; stage < stage_count; ++stage) {
        wait_for_groups<stages - 2>();
        __syncthreads();
        copy_stage(stage + stages - 1);
        multiply_stage(sums, lefts, rights, reading);
        reading = next(reading);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_sm80(const __grid_constant__ Params params) {
    if (Config::row_groups && blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    if (!tile.is_wanted()) return;
    const int warp = warp_index();
    const int first_row = warp % Config::warps_down * warp_rows;
    const int first_column = warp / Config::warps_down * warp_outputs;

    Sums sums = {};
    if (const int terms = job_terms(params, tile); terms > 0) {
        const Left left(params, tile, threadIdx.x);
        const Right right(params, tile, threadIdx.x);
        if (left.has_whole_pieces(terms) && right.has_whole_pieces(terms)) {
            add_up<true>(sums, left, right, terms, first_row, first_column);
        } else {
            add_up<false>(sums, left, right, terms, first_row, first_column);
        }
    }
    UNROLL
    for (int group = 0; group < warp_rows / 16; ++group) {
        WarpSums<warp_columns / 2> rows{params, tile, first_row + 16 * group, first_column, sums[group]};
        if (rows.finish_sums()) rows.store();
    }
}
