// Products on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address:
// out = epilogue(Σ left · rightᵀ), summed over a job's steps.
//
// Warps: every warp copies, and multiplies its own rectangle of the block's tile.
//
// Pipeline: cp.async fills stages of 64 values of k, up to three ahead, and ldmatrix reads them. One barrier for each stage
// both publishes the newest and frees the oldest.
//
// Quantized weights are side 0. Their codes go through the same stages, and each warp widens its own rows into the A
// registers of mma.sync.
//
// It follows CUTLASS's multistage kernel ("Efficient GEMM in CUDA"), and for quantized weights Marlin (Frantar et al., 2024).
#include "matmul/copier.cuh"
#include "matmul/warp_sums.cuh"
#include "matmul/widener.cuh"

constexpr int stages = Config::stages;
constexpr int warps_across = Config::threads / 32 / Config::warps_down;
// A warp has this many fragments of 16 rows.
constexpr int fragments = Config::tile_rows / Config::warps_down / 16;
constexpr int fragment_spacing = Config::quantized ? Widener<fragments>::fragment_spacing : 16;
constexpr int warp_columns = Config::tile_columns / warps_across;
// A warp has the same share of a tile's gates as of their partners.
constexpr int warp_outputs = Side<1>::outputs / warps_across;

using Right = Copier<1, Config::threads>;
using Sums = float[fragments][warp_columns / 2];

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

// Gives a `Reader` of side 0 the interface of a `Widener`.
struct PlainFragments {
    Reader<0> reader;

    INLINE PlainFragments(const Params&, const Tile&, int first_row) : reader(0, first_row) {}

    void start_stage(u32) {}

    INLINE void load(u32 (&to)[1][4], u32 stage, int fragment, int step) const {
        reader.load(to[0], stage, 16 * fragment, step);
    }
};

template <class Lefts>
INLINE inline void multiply_stage(Sums& sums, const Lefts& lefts, const Reader<1>& rights, u32 stage, int columns_inside) {
    // The k-steps whose left operands are in registers together: those of a partial sum, or two that share a folded scale.
    constexpr int steps = !Config::quantized ? 1 : scales_partial_sums ? scale_steps : 2;
    UNROLL
    for (int first = 0; first < 4; first += steps) {
        u32 left[fragments][steps][4];
        float2 scales[fragments];
        UNROLL
        for (int fragment = 0; fragment < fragments; ++fragment) {
            lefts.load(left[fragment], stage, fragment, first);
            if constexpr (scales_partial_sums) scales[fragment] = lefts.scales_of_sums(fragment, first);
        }
        UNROLL
        for (int column = 0; column < warp_columns; column += 16) {
            // Besides skipping padding, this branch keeps ptxas from holding all the partial sums at once, which spills.
            if (scales_partial_sums && column > 0 && column >= columns_inside) break;
            float partial[fragments][8] = {};
            UNROLL
            for (int step = 0; step < steps; ++step) {
                u32 right[4];
                rights.load(right, stage, column % warp_outputs + column / warp_outputs * Side<1>::outputs, first + step);
                UNROLL
                for (int fragment = 0; fragment < fragments; ++fragment) {
                    float* to = scales_partial_sums ? partial[fragment] : sums[fragment] + column / 2;
                    mma<Element>(to, left[fragment][step], right[0], right[1]);
                    mma<Element>(to + 4, left[fragment][step], right[2], right[3]);
                }
            }
            UNROLL
            for (int fragment = 0; scales_partial_sums && fragment < fragments; ++fragment) {
                add_scaled(sums[fragment] + column / 2, partial[fragment], scales[fragment]);
            }
        }
    }
}

template <Pieces Kind, class Left, class Lefts>
INLINE inline void mainloop(Sums& sums, Left& left, Right& right, Lefts& lefts, int terms, int first_column) {
    constexpr u32 stage_bytes = Left::bytes + Right::bytes;
    static_assert(stages * stage_bytes == Config::shared_bytes);
    const int stage_count = ceil_div(terms, 64);
    const u32 base = shared_base();
    const Reader<1> rights(Left::bytes, first_column);
    const auto next = [&](u32 stage) { return stage == base + (stages - 1) * stage_bytes ? base : stage + stage_bytes; };

    u32 writing = base;
    const auto copy_stage = [&](int stage) INLINE {
        if (stage < stage_count) {
            left.template copy_stage<Kind>(stage, terms, writing);
            right.copy_stage<Kind>(stage, terms, writing + Left::bytes);
        }
        commit_copies();
        writing = next(writing);
    };
    NO_UNROLL
    for (int stage = 0; stage < stages - 1; ++stage) copy_stage(stage);
    u32 reading = base;
    NO_UNROLL
    for (int stage = 0; stage < stage_count; ++stage) {
        wait_for_groups<stages - 2>();
        __syncthreads();
        copy_stage(stage + stages - 1);
        lefts.start_stage(stage);
        multiply_stage(sums, lefts, rights, reading, right.of.size[1] - first_column);
        reading = next(reading);
    }
}

// `Left` copies side 0 to shared memory, and `Lefts` takes it from there to registers.
template <class Left, class Lefts>
INLINE inline void multiply_tile(Sums& sums, const Params& params, const Tile& tile, int first_row, int first_column) {
    const int terms = job_terms(params, tile);
    if (terms == 0) return;
    Left left(params, tile, threadIdx.x);
    Right right(params, tile, threadIdx.x);
    Lefts lefts(params, tile, first_row);
    if (left.has_whole_pieces(terms) && right.has_whole_pieces(terms)) {
        mainloop<Pieces::whole>(sums, left, right, lefts, terms, first_column);
    } else {
        mainloop<Pieces::ragged>(sums, left, right, lefts, terms, first_column);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_sm80(const __grid_constant__ Params params) {
    if (Config::row_groups && blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    if (!tile.is_wanted()) return;
    const int warp = warp_index();
    const int first_row = warp % Config::warps_down * (Config::quantized ? 16 : 16 * fragments);
    const int first_column = warp / Config::warps_down * warp_outputs;

    Sums sums = {};
    if constexpr (Config::quantized) {
        multiply_tile<CodeCopier<Config::threads>, Widener<fragments>>(sums, params, tile, first_row, first_column);
    } else {
        multiply_tile<Copier<0, Config::threads>, PlainFragments>(sums, params, tile, first_row, first_column);
    }
    finish_fragments(params, tile, sums, first_row, fragment_spacing, first_column, [](auto& rows) INLINE { rows.store(); });
}
