// SpMM with short blocks on Hopper: outᵀ = epilogue(Σ dense · blockᵀ). Alone, a block row would use each value of the dense
// factor too few times to pay for loading it. So a job is a row window: up to 16 block rows, which share each dense tile
// that any of them meets.
//
// Warps: one producer warp issues TMA. Each consumer warpgroup has 64 lines of the dense factor, which is side 0, and reads
// them into registers once. Each stored block is the narrow side of a wgmma into its own block row's sums.
//
// Pipeline: stages of up to 64 values of k, each with a full and an empty mbarrier. `gpu/row_windows.rs` lists the dense
// tiles and the stored blocks that each stage holds.
//
// Row windows follow TC-GNN (Wang et al., 2023), and the transposed product FlashSparse (Shi et al., 2025).
#include "flashcore/mma.cuh"
#include "flashcore/tma.cuh"
#include "flashcore/wgmma.cuh"
#include "matmul/warp_sums.cuh"

constexpr int consumer_warps = Config::tile_rows / 16;
constexpr int depth = Config::depth;
constexpr int block_rows = Config::block_rows;
constexpr int window_blocks = Config::tile_columns / block_rows;
// The dense tiles in a stage, which is 64 deep.
constexpr int slots = 64 / depth;

constexpr u32 slot_bytes = 2 * Config::tile_rows * depth;
constexpr u32 block_bytes = 2 * block_rows * depth;

using Stages = Pipeline<Config::stages>;
using StageCursor = PipelineState<Config::stages>;

// The words of a stage's record. The masks have 16 bits for each slot, one for each block row that meets it. Its
// blocks are in the order of those bits.
enum Word { masks = 0, slot_count = 2, block_count = 3, places = 4, numbers = 8, record_words = 32 };

struct RowWindowParams {
    TensorMap factors[2];
    Params common;
    int batched[2];
};

inline const u32* record(const Params& params, const Tile& tile, int stage) {
    const u32 at = min(tile.job.first_step + stage, tile.job.end_step - 1);
    return reinterpret_cast<const u32*>(params.steps) + u64(at) * record_words;
}

INLINE inline void load_dense(const RowWindowParams& all, const Tile& tile, u32 to, MBarrier done, int k) {
    const int batch = tile.batch * all.batched[0];
    if constexpr (Side<0>::k_major) {
        all.factors[0].load(to, done, k, tile.first[0], 0, batch);
    } else {
        UNROLL
        for (int line = 0; line < Config::tile_rows; line += 64) {
            all.factors[0].load(to + 2 * line * depth, done, tile.first[0] + line, k, 0, batch);
        }
    }
}

// Each lane holds one word of a record, and fetches the next record's meanwhile.
INLINE inline void produce(const RowWindowParams& all, const Stages& pipeline, StageCursor& at, const Tile& tile) {
    if (tile.steps() == 0) return;
    u32 next = load_constant(record(all.common, tile, 0) + lane_index());
    NO_UNROLL
    for (int stage = 0; stage < tile.steps(); ++stage) {
        const u32 own = next;
        next = load_constant(record(all.common, tile, stage + 1) + lane_index());
        const auto word = [&](int at) { return __shfl_sync(all_lanes, own, at); };
        const int used_slots = word(slot_count);
        const int blocks = word(block_count);
        const u32 base = shared_base() + at.stage * Config::stage_bytes;
        const MBarrier done = pipeline.full(at);
        pipeline.fill(at, used_slots * slot_bytes + blocks * block_bytes, [](u32, MBarrier) {});
        NO_UNROLL
        for (int slot = 0; slot < used_slots; ++slot) {
            const int k = word(places + slot) * depth;
            if (elect_one()) load_dense(all, tile, base + slot * slot_bytes, done, k);
        }
        NO_UNROLL
        for (int block = 0; block < blocks; ++block) {
            const int number = word(numbers + block);
            const u32 to = base + Config::blocks_at + block * block_bytes;
            if (elect_one()) all.factors[1].load(to, done, 0, 0, number, tile.batch * all.batched[1]);
        }
    }
}

// A warp's 16 lines of a dense tile, at one of its steps of 16, as wgmma takes them from registers.
INLINE inline void read_dense(u32 (&to)[4], u32 slot, int warp, int step) {
    const int lane = lane_index();
    const int line = 16 * warp + lane / 8 % 2 * 8;
    const int k = 16 * step + lane / 16 * 8;
    if constexpr (Side<0>::k_major) {
        constexpr u32 row_bytes = 2 * depth;
        const u32 offset = (line + lane % 8) * row_bytes + 2 * k;
        load_matrices(to, slot + (offset ^ offset / 128 % (row_bytes / 16) * 16));
    } else {
        load_matrices_transposed(to, slot + line / 64 * 128 * depth + swizzled(k + lane % 8, line % 64 / 8));
    }
}

using Sums = float[window_blocks][block_rows / 2];

INLINE inline void multiply_stage(Sums& sums, u32 stage, int warp, const u32 (&slot_masks)[2]) {
    constexpr int steps = depth / 16;
    constexpr Major major = Side<1>::k_major ? Major::K : Major::MN;
    constexpr int row_bytes = 2 * (Side<1>::k_major ? depth : block_rows);
    const auto mask_of = [&](int slot) { return slot_masks[slot / 2] >> slot % 2 * 16 & 0xffff; };
    u32 dense[4][4] = {};
    UNROLL
    for (int step = 0; step < 4; ++step) {
        if (mask_of(step / steps) != 0) read_dense(dense[step], stage + step / steps * slot_bytes, warp, step % steps);
    }
    auto block = describe<major, row_bytes>(stage + Config::blocks_at);
    pin(dense);
    UNROLL
    for (int slot = 0; slot < slots; ++slot) {
        UNROLL
        for (int row = 0; row < window_blocks; ++row) {
            if (mask_of(slot) >> row & 1) {
                // ptxas ends a group at every branch. It would add these two itself, and an empty group after the last.
                wgmma_fence();
                UNROLL
                for (int step = 0; step < steps; ++step) {
                    const u32 offset = 16 * step * (Side<1>::k_major ? 2 : row_bytes);
                    Wgmma<Element, block_rows>::issue(sums[row], dense[slot * steps + step], block + offset, true);
                }
                wgmma_commit();
                block = block + block_bytes;
            }
        }
    }
    // The next stage needs these registers. Meanwhile the other consumer has the tensor cores.
    wgmma_wait<0>();
    pin(dense);
}

INLINE inline void consume(const Params& params, const Stages& pipeline, StageCursor& at, const Tile& tile, int warp) {
    Sums sums = {};
    auto& all_sums = reinterpret_cast<float (&)[Config::tile_columns / 2]>(sums);
    const auto fetch = [&](int stage) {
        return load_constant(reinterpret_cast<const uint2*>(record(params, tile, stage) + masks));
    };
    uint2 next = tile.steps() > 0 ? fetch(0) : uint2{};
    pin(all_sums);
    NO_UNROLL
    for (int stage = 0; stage < tile.steps(); ++stage) {
        const u32 slot_masks[2] = {u32(uniform(next.x)), u32(uniform(next.y))};
        next = fetch(stage + 1);
        pipeline.wait_full(at);
        multiply_stage(sums, shared_base() + at.stage * Config::stage_bytes, warp, slot_masks);
        // One lane releases what all have read.
        __syncwarp();
        pipeline.release(at);
    }
    pin(all_sums);
    WarpSums<Config::tile_columns / 2> rows{params, tile, 16 * warp, 0, all_sums};
    if (rows.finish_sums()) rows.store();
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_row_window_sm90(const __grid_constant__ RowWindowParams all) {
    const int warp = warp_index();
    const Stages pipeline{shared_base() + Config::barriers_at, "pipeline of row windows"};
    if (warp == consumer_warps && elect_one()) {
        pipeline.init(consumer_warps);
        publish_barriers();
    }
    __syncthreads();

    StageCursor at;
    if (warp < consumer_warps) {
        claim_registers<Config::consumer_registers>();
        for_each_tile(all.common, [&](const Tile& tile) INLINE { consume(all.common, pipeline, at, tile, warp); });
    } else {
        release_registers<Config::producer_registers>();
        if (warp == consumer_warps) {
            for_each_tile(all.common, [&](const Tile& tile) INLINE { produce(all, pipeline, at, tile); });
        }
    }
}
