// Products with at most 8 tokens, which only have to read their weights once, as fast as memory gives them.
//
// The weights are side 0. They go from global memory straight into the registers of mma.sync, 16 bytes a lane: the
// order of a sum's terms is free, so a lane may take eight neighbours if it takes the same of the tokens. A block has
// 16 rows of a job. Its warps share out the job's steps, laid end to end, and add up their sums in a fixed order.
#include "flashcore/mma.cuh"
#include "matmul/epilogue.cuh"

constexpr int warps = Config::threads / 32;
// Gates and their partners are a layer each.
constexpr int layers = Config::tile_rows / 16;
// A warp takes this many rounds of 32 terms at once, so that it has 4 KiB of weights on their way.
constexpr int rounds = 4 / layers;
constexpr u32 depth = has_steps ? Config::depth : 1u << 31;
static_assert(Config::shared_bytes == layers * Config::threads * sizeof(uint4));

using Sums = float[layers][4];

// They are read once, so they would only push the tokens out of L1.
inline uint4 load_weights(const Element* from) {
    uint4 piece;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w) : "l"(from) : "memory");
    return piece;
}

// The first `count` of eight values of one token, and then zeros.
inline uint4 load_token(const Element* from, i64 stride, int count) {
    if (Side<1>::k_major && Side<1>::aligned && count >= 8) return *reinterpret_cast<const uint4*>(from);
    u32 pairs[4] = {};
    UNROLL
    for (int at = 0; at < 8; ++at) {
        if (at < count) pairs[at / 2] |= u32(from[at * stride].bits) << at % 2 * 16;
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

INLINE inline void add_up(const Params& params, const Tile& tile, Sums& sums) {
    const auto& weights = params.factors[0];
    const auto& tokens = params.factors[1];
    const int line = lane_index() / 4;
    const u32 terms = tile.steps() * (has_steps ? depth : tile.inner);
    if (terms == 0) return;
    const bool has_token = line < tile.size[1];
    const Element* token = tokens.row(tile.batch, 0, has_token ? row_of_line<1>(params, tile, line) : 0);
    const Element* rows[layers][2];
    UNROLL
    for (int at = 0; at < 2 * layers; ++at) {
        rows[at / 2][at % 2] = weights.row(tile.batch, 0, row_of_line<0>(params, tile, 8 * at + line));
    }

    Step steps[rounds];
    const auto fetch_steps = [&](u32 first) INLINE {
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            steps[round] = load_step(params, tile.job.first_step + min(first + 32 * round, terms - 1) / depth);
        }
    };
    constexpr u32 stride = 32 * rounds * warps;
    const u32 own_terms = 8 * (lane_index() % 4);
    u32 first = 32 * rounds * warp_index();
    fetch_steps(first + own_terms);
    NO_UNROLL
    for (; first < terms; first += stride) {
        uint4 left[rounds][layers][2] = {};
        uint4 right[rounds];
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            const u32 term = first + 32 * round + own_terms;
            // Blocks in the order of their rows need not wait for their steps.
            const int block = Config::blocks_in_order ? tile.job.first_step + term / depth : steps[round].index[0];
            const i64 offset = factor_plane<0>(block) * weights.plane_stride + term % depth;
            UNROLL
            for (int at = 0; at < 2 * layers; ++at) {
                const bool is_inside = term < terms && line + at % 2 * 8 < tile.size[0];
                if (is_inside) left[round][at / 2][at % 2] = load_weights(rows[at / 2][at % 2] + offset);
            }
        }
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            const u32 term = first + 32 * round + own_terms;
            const int k = tile.factor_k<1>(steps[round].index[1]) + term % depth;
            const int count = has_token && term < terms ? tile.inner - k : 0;
            right[round] = load_token(token + k * tokens.column_stride, tokens.column_stride, count);
        }
        fetch_steps(first + stride + own_terms);
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            UNROLL
            for (int layer = 0; layer < layers; ++layer) {
                const auto& [top, bottom] = left[round][layer];
                mma<Element>(sums[layer], {top.x, bottom.x, top.y, bottom.y}, right[round].x, right[round].y);
                mma<Element>(sums[layer], {top.z, bottom.z, top.w, bottom.w}, right[round].z, right[round].w);
            }
        }
    }
}

// Leaves the whole block's sums in its first warp.
INLINE inline void add_warps(Sums& sums) {
    const auto place = [](int layer, int thread) { return shared_base() + 16 * (layer * Config::threads + thread); };
    UNROLL
    for (int layer = 0; layer < layers; ++layer) {
        store_shared_piece(place(layer, threadIdx.x), reinterpret_cast<uint4&>(sums[layer]));
    }
    __syncthreads();
    if (warp_index() != 0) return;
    UNROLL
    for (int layer = 0; layer < layers; ++layer) {
        UNROLL
        for (int warp = 1; warp < warps; ++warp) {
            const uint4 other = load_shared_piece(place(layer, 32 * warp + lane_index()));
            sums[layer][0] += __uint_as_float(other.x);
            sums[layer][1] += __uint_as_float(other.y);
            sums[layer][2] += __uint_as_float(other.z);
            sums[layer][3] += __uint_as_float(other.w);
        }
    }
}

// One of the warp's sums, from the lane that has it.
inline float sum_at(const float (&sums)[4], int row, int column) {
    float found = 0.0f;
    UNROLL
    for (int at = 0; at < 4; ++at) {
        const float sum = __shfl_sync(all_lanes, sums[at], row % 8 * 4 + column / 2);
        if (at == row / 8 * 2 + column % 2) found = sum;
    }
    return found;
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_stream(const __grid_constant__ Params params) {
    pdl_wait();
    if (Config::row_groups && blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    if (!tile.is_wanted()) return;
    Sums sums = {};
    add_up(params, tile, sums);
    add_warps(sums);
    if (warp_index() != 0) return;

    // Neighbouring lanes take neighbouring outputs, so that they write whole sectors.
    const int columns = min(tile.size[1], Config::tile_columns);
    NO_UNROLL
    for (int first = 0; first < 16 * columns; first += 32) {
        const int at = first + lane_index();
        const int row = Config::swapped ? at % 16 : at / columns;
        const int column = Config::swapped ? at / 16 : at % columns;
        const float sum = sum_at(sums[0], row, column);
        const float partner = Config::gated ? sum_at(sums[layers - 1], row, column) : 0.0f;
        if (at < 16 * columns) store_sum(params, tile, row, column, sum, partner);
    }
}
