// Products on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address.
//
// A job's steps are laid end to end along k, each padded with zeros to a multiple of 8, and cut into stages of 64. So
// blocks of any width fill the tensor cores, and no row of a dense factor is read unless a stored block meets it.
#include "flashcore/mma.cuh"
#include "matmul/fragment.cuh"

constexpr int stages = Config::stages, warps_across = Config::threads / 32 / Config::warps_down;
constexpr int warp_rows = Config::tile_rows / Config::warps_down, warp_columns = Config::tile_columns / warps_across;
constexpr u32 padded_depth = has_steps ? 8 * ceil_div(Config::depth, 8) : 1u << 31;
static_assert(sizeof(Params) == Config::params_bytes);

// One side of a stage: K-major, a swizzled row for each row of the tile; else chunks of 64 of those, a row for each k.
template <int Which> struct Factor : Side<Which> {
    using Side<Which>::tile, Side<Which>::k_major, Side<Which>::aligned;
    static constexpr u32 bytes = 128 * (k_major ? tile : 64 * ceil_div(tile, 64));
    static constexpr int group_threads = Config::threads / 8;

    // Each thread copies eight values of k in a stage, so it needs one step.
    static int group() { return k_major ? threadIdx.x % 8 : threadIdx.x / group_threads; }

    INLINE static Step fetch(const Params& params, const Tile& of, int stage) {
        return load_step(params, of.job.first_step + min(u32(64 * stage + 8 * group()) / padded_depth, of.steps() - 1));
    }

    INLINE static void copy(const Params& params, const Tile& of, const Step& step, int stage, u32 to) {
        const Operand<const Element>& factor = params.factors[Which];
        const u32 position = 64 * stage + 8 * group();
        const int k = position % padded_depth, index = step.index[Which];
        const int depth = position / padded_depth < of.steps() ? max(0, min(8, step_depth(params, step) - k)) : 0;
        const Element* corner =
            factor.at(of.batch, factor_plane<Which>(index), of.factor_row<Which>(), factor_k<Which>(index) + k);
        constexpr int pieces = tile < 64 ? tile / 8 : 8;
        const int member = k_major ? threadIdx.x / 8 : threadIdx.x % group_threads;
#pragma unroll(aligned ? 16 : 1)
        for (int pass = 0; pass < tile; pass += group_threads) {
            const int at = member + pass;
            if (tile % group_threads != 0 && at >= tile) break;
            if constexpr (k_major) {
                copy_elements<aligned>(to + swizzled(member, group()) + 128 * pass, corner + at * factor.row_stride,
                                       factor.column_stride, at < of.size[Which] ? depth : 0);
            } else {
                // The short lines that eight threads write together are `pieces` apart, or their banks would clash.
                const int turn = (member / pieces + pass / pieces) % 8, chunk = pass / 64;
                const int piece = member % pieces, line = turn % (8 / pieces) * pieces + turn / (8 / pieces);
                const int row = 64 * chunk + 8 * piece, count = line < depth ? max(0, min(8, of.size[Which] - row)) : 0;
                copy_elements<aligned>(to + chunk * 64 * 128 + group() * 8 * 128 + swizzled(line, piece),
                                       corner + line * factor.column_stride + row * (aligned ? 1 : factor.row_stride),
                                       factor.row_stride, count);
            }
        }
    }

    // mma wants the left side's four matrices to run along the tile first, and the right side's along k first.
    INLINE static u32 lane_address(int first) {
        const int lane = lane_index(), along_tile = Which ? lane / 16 : lane / 8 % 2,
                  along_k = Which ? lane / 8 % 2 : lane / 16;
        if (k_major) return swizzled(first + 8 * along_tile + lane % 8, along_k);
        return first / 64 * 64 * 128 + swizzled(8 * along_k + lane % 8, first % 64 / 8 + along_tile);
    }

    INLINE static void load(u32 (&to)[4], u32 address, int offset, int step) {
        if (k_major) return load_matrices(to, fragment_address<tile>(address, offset, step));
        load_matrices_transposed(to, fragment_address<64>(address, 16 * step, offset / 16));
    }
};

constexpr u32 stage_bytes = Factor<0>::bytes + Factor<1>::bytes;
static_assert(stages * stage_bytes == Config::shared_bytes);

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_sm80(const __grid_constant__ Params params) {
    const Tile tile = locate_tile(params, blockIdx.x);
    if (!tile.is_wanted()) return;
    const int warp = warp_index(), first_row = warp % Config::warps_down * warp_rows;
    const int first_column = warp / Config::warps_down * warp_columns;
    const int stage_count = ceil_div(has_steps ? tile.steps() * padded_depth : tile.steps() * params.inner, 64);
    const u32 base = shared_base(), left_lane = base + Factor<0>::lane_address(first_row);
    const u32 right_lane = base + Factor<0>::bytes + Factor<1>::lane_address(first_column);

    float sums[warp_rows / 16][warp_columns / 2] = {};
    if (stage_count > 0) {
        // Steps are fetched a stage ahead of their copies.
        Step left_step = Factor<0>::fetch(params, tile, 0), right_step = Factor<1>::fetch(params, tile, 0);
        u32 writing = 0, reading = 0;
        const auto advance = [](u32& offset) {
            offset = offset == (stages - 1) * stage_bytes ? 0 : offset + stage_bytes;
        };
        const auto copy_stage = [&](int stage) INLINE {
            if (stage < stage_count) {
                Factor<0>::copy(params, tile, left_step, stage, base + writing);
                Factor<1>::copy(params, tile, right_step, stage, base + writing + Factor<0>::bytes);
                left_step = Factor<0>::fetch(params, tile, stage + 1);
                right_step = Factor<1>::fetch(params, tile, stage + 1);
            }
            commit_copies();
            advance(writing);
        };
        NO_UNROLL
        for (int stage = 0; stage < stages - 1; ++stage) copy_stage(stage);
        NO_UNROLL
        for (int stage = 0; stage < stage_count; ++stage, advance(reading)) {
            wait_for_groups<stages - 2>();
            __syncthreads();
            copy_stage(stage + stages - 1);
            UNROLL
            for (int step = 0; step < 4; ++step) {
                u32 left[warp_rows / 16][4], right[4];
                UNROLL
                for (int row = 0; row < warp_rows; row += 16)
                    Factor<0>::load(left[row / 16], left_lane + reading, row, step);
                UNROLL
                for (int column = 0; column < warp_columns; column += 16) {
                    Factor<1>::load(right, right_lane + reading, column, step);
                    UNROLL
                    for (int group = 0; group < warp_rows / 16; ++group) {
                        mma<Element>(sums[group] + column / 2, left[group], right[0], right[1]);
                        mma<Element>(sums[group] + column / 2 + 4, left[group], right[2], right[3]);
                    }
                }
            }
        }
    }
    UNROLL
    for (int group = 0; group < warp_rows / 16; ++group) {
        Fragment<warp_columns / 2> fragment{params, tile, first_row + 16 * group, first_column, sums[group]};
        if (fragment.finish_sums()) fragment.store();
    }
}
