// Hopper products: one warp walks a job's stored blocks and points TMA at them and at the rows that they meet, for
// warpgroups of 64 output rows each. It runs ahead into the next tile while they write the last.
//
// A stage is 64 deep. It holds one chunk of a wide block, or several narrow blocks. The two blocks of a cluster have
// neighbouring tiles along one side, and each loads half of the other side for both.
#include "flashcore/shared_memory.cuh"
#include "flashcore/tma.cuh"
#include "flashcore/wgmma.cuh"
#include "matmul/fragment.cuh"

constexpr int consumers = Config::tile_rows / 64, consumer_warps = 4 * consumers,
              cluster_blocks = Config::cluster_blocks;
constexpr int box_depth = Config::box_depth, stage_steps = 64 / box_depth;
// What is left of a block after its whole boxes: 48 of 112.
constexpr int tail_depth = Config::depth % box_depth;
constexpr u32 stage_bytes = 128 * (Config::tile_rows + Config::tile_columns);
constexpr u32 staging_bytes = Config::stores_by_tma ? 2 * 16 * 128 : 0;
constexpr u32 staging_at = Config::stages * stage_bytes, barriers_at = staging_at + consumer_warps * staging_bytes;

using Stages = Ring<Config::stages, cluster_blocks>;
static_assert(barriers_at + Stages::barrier_bytes == Config::shared_bytes);

struct Sm90Params {
    TensorMap factors[2], tails[2], out;
    Params common;
    // The batch coordinate's factor: 0 for an operand that all batches share.
    int batched[2];
    u32 has_loads, out_has_map;
};
static_assert(sizeof(Sm90Params) == Config::params_bytes);

// How one side's boxes lie in a stage.
template <int Which> struct Boxes : Side<Which> {
    using Side<Which>::tile, Side<Which>::k_major;
    static constexpr int loaders = Which == Config::fast_side ? 1 : cluster_blocks;
    static constexpr int box_outer = k_major ? tile / loaders : tile < 64 ? tile : 64;
    static constexpr int row_bytes = 2 * (k_major ? box_depth : box_outer);
    static constexpr u32 at = Which * 128 * Config::tile_rows, slot_bytes = 2 * tile * box_depth;

    // A K-major box cannot be narrower than its swizzle, so only the others have a map for the tail.
    static constexpr u32 loaded_bytes(bool tail) { return 2 * tile * (tail && !k_major ? tail_depth : 64); }

    INLINE static void load(const Sm90Params& all, const Tile& of, u32 stage, MBarrier done, int slot, int index, int k,
                            bool tail) {
        const TensorMap& map = tail && !k_major ? all.tails[Which] : all.factors[Which];
        const int plane = factor_plane<Which>(index), batch = of.batch * all.batched[Which];
        k += factor_k<Which>(index);
        UNROLL
        for (int box = 0; box < tile / loaders; box += box_outer) {
            const int offset = box + (loaders > 1 ? cluster_rank() * (tile / loaders) : 0),
                      row = of.factor_row<Which>() + offset;
            const u32 to = stage + at + slot * slot_bytes + 2 * offset * box_depth;
            map.load<loaders>(to, done, k_major ? k : row, k_major ? row : k, plane, batch);
        }
    }

    INLINE static auto describe_stage(u32 stage, int first_row) {
        return describe<k_major ? Major::K : Major::MN, row_bytes>(stage + at + 2 * first_row * box_depth,
                                                                   box_depth * row_bytes);
    }

    static constexpr u32 step_offset(int step) {
        return 16 * step / box_depth * slot_bytes + 16 * step % box_depth * (k_major ? 2 : row_bytes);
    }
};

inline int whole_boxes(const Params& params) {
    return has_steps ? Config::depth / box_depth : ceil_div(params.inner, 64);
}

INLINE inline void produce(const Sm90Params& all, const Stages& ring, Cursor<Config::stages>& at, const Tile& tile) {
    // Each lane fetches one step, so that the latency is paid once in 32.
    Step fetched;
    NO_UNROLL
    for (int first = 0; first < tile.steps(); first += stage_steps) {
        if (first % 32 == 0)
            fetched = load_step(all.common, tile.job.first_step + min(first + lane_index(), tile.steps() - 1));
        Step steps[stage_steps];
        UNROLL
        for (int slot = 0; slot < stage_steps; ++slot) {
            UNROLL
            for (int side = 0; side < 2; ++side)
                steps[slot].index[side] = __shfl_sync(all_lanes, fetched.index[side], first + slot);
        }
        const auto fill = [&](int k, bool tail) INLINE {
            ring.fill(at, Boxes<0>::loaded_bytes(tail) + Boxes<1>::loaded_bytes(tail),
                      [&](u32 stage, MBarrier done) INLINE {
                UNROLL
                for (int slot = 0; slot < stage_steps; ++slot) {
                    // A slot past the job's end is loaded from outside both tensors, which gives zeros.
                    const int from = slot == 0 || first + slot < tile.steps() ? k : 1 << 30;
                    const u32 base = shared_base() + stage * stage_bytes;
                    Boxes<0>::load(all, tile, base, done, slot, steps[slot].index[0], from, tail);
                    Boxes<1>::load(all, tile, base, done, slot, steps[slot].index[1], from, tail);
                }
            });
        };
        NO_UNROLL
        for (int box = 0; box < whole_boxes(all.common); ++box) fill(box * box_depth, false);
        if (tail_depth > 0) fill(Config::depth - tail_depth, true);
    }
}

// `staging` alternates between two buffers, so that TMA reads one while the warp writes the other.
template <int Count>
INLINE inline void store_by_tma(const Sm90Params& all, const Fragment<Count>& fragment, u32& staging) {
    constexpr int chunk_columns = 128 / sizeof(Output);
    const Tile& tile = fragment.tile;
    UNROLL
    for (int chunk = 0; chunk < 2 * Count / chunk_columns; ++chunk, staging ^= staging_bytes / 2) {
        if (chunk * chunk_columns >= tile.size[1]) break;
        const u32 buffer = shared_base() + staging_at + staging;
        if (lane_index() == 0) wait_for_stores<1>();
        __syncwarp();
        stage_rows<Output>(buffer, fragment.sums, chunk);
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) {
            all.out.store(buffer, tile.output_corner(1) + chunk * chunk_columns,
                          tile.output_corner(0) + fragment.first_row, tile.job.plane, tile.batch);
        }
    }
}

INLINE inline void consume(const Sm90Params& all, const Stages& ring, Cursor<Config::stages>& at, const Tile& tile,
                           int warp, u32& staging) {
    float sums[Config::tile_columns / 2] = {};
    // A stage is released one stage late, so that the tensor cores always have the next products queued.
    Cursor<Config::stages> in_use = at;
    bool started = false;
    const auto multiply = [&](auto depth) INLINE {
        const u32 stage = shared_base() + at.stage * stage_bytes;
        const auto left = Boxes<0>::describe_stage(stage, warp / 4 * 64);
        const auto right = Boxes<1>::describe_stage(stage, 0);
        ring.wait_full(at);
        wgmma_fence();
        UNROLL
        for (int step = 0; step < depth.value / 16; ++step) {
            Wgmma<Element, Config::tile_columns>::issue(sums, left + Boxes<0>::step_offset(step),
                                                        right + Boxes<1>::step_offset(step), true);
        }
        wgmma_commit();
        at.advance();
        wgmma_wait<1>();
        if (started) ring.release(in_use);
        started = true;
    };
    pin(sums);
    NO_UNROLL
    for (int first = 0; first < tile.steps(); first += stage_steps) {
        NO_UNROLL
        for (int box = 0; box < whole_boxes(all.common); ++box) multiply(Constant<64>());
        if constexpr (tail_depth > 0) multiply(Constant<tail_depth>());  // Already fenced.
    }
    wgmma_wait<0>();
    pin(sums);
    if (started) ring.release(in_use);

    Fragment<Config::tile_columns / 2> fragment{all.common, tile, 16 * warp, 0, sums};
    if (!fragment.finish_sums()) return;
    if constexpr (Config::stores_by_tma) {
        if (all.out_has_map) return store_by_tma(all, fragment, staging);
    }
    fragment.store();
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    CLUSTER_DIMS matmul_sm90(const __grid_constant__ Sm90Params all) {
    const int warp = warp_index();
    const Stages ring{shared_base() + barriers_at, "ring of factors"};
    if (warp == consumer_warps && elect_one()) {
        if (all.has_loads) {
            all.factors[0].prefetch();
            all.factors[1].prefetch();
        }
        ring.init(consumer_warps);
        publish_barriers();
    }
    sync_cluster<cluster_blocks>();

    Cursor<Config::stages> at;
    const auto for_each_tile = [&](auto work) INLINE {
        NO_UNROLL
        for (u32 unit = blockIdx.x; unit < all.common.units; unit += gridDim.x) {
            const Tile tile = locate_tile(all.common, unit);
            if (tile.is_wanted(unit % cluster_blocks)) work(tile);
        }
    };
    if (warp >= consumer_warps) {
        if (Config::trades_registers) release_registers<40>();
        if (warp == consumer_warps) for_each_tile([&](const Tile& tile) INLINE { produce(all, ring, at, tile); });
    } else {
        if (Config::trades_registers) claim_registers<232>();
        u32 staging = warp * staging_bytes;
        for_each_tile([&](const Tile& tile) INLINE { consume(all, ring, at, tile, warp, staging); });
        if (Config::stores_by_tma && lane_index() == 0) wait_for_stores<0>();
    }
    // A block must outlive its partner's last arrivals at its barriers.
    if (cluster_blocks > 1) sync_cluster<cluster_blocks>();
}
