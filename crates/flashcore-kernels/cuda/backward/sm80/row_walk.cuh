// Takes one record's queries through their keys, for the kernels around the main one that compute scores again.
#pragma once
#include "backward/sm80/tiles.cuh"

constexpr int tile_columns = Config::mask_columns;
using Operands = Tiles<tile_columns>;
static_assert(Operands::end + RowStats::bytes == Config::shared_bytes);
static_assert(Config::tile_keys % tile_columns == 0 && Config::tile_rows <= Config::threads);

struct RowWalk {
    const Params& params;
    const Tile tile;

    INLINE static RowWalk of_record(const Params& params, u32 record) {
        const u32 slot = params.work.total_row_tiles.take(record);
        return {params, params.work.tile_at(slot, record)};
    }

    // Calls `visit(operands)` for each tile of keys, with its first panel in shared memory.
    template <class Visit> INLINE void for_each_key_tile(Visit visit) const {
        const u8* classes = params.work.classes ? params.work.classes + u64(tile.class_row) * params.work.class_stride : nullptr;
        Step step{tile.first_position, tile.first_head, needs_all_masks | crosses_an_edge};
        const int end_key = min(tile.steps.end * Config::tile_keys, tile.sequence.keys);
        bool has_queries = false;
        NO_UNROLL
        for (int first_key = tile.steps.first * Config::tile_keys; first_key < end_key; first_key += tile_columns) {
            if (classes && !(classes[first_key / Config::tile_keys] & visible)) continue;
            // The compiler would otherwise keep each query's addresses in registers for the whole walk, and spill them.
            asm volatile("" : "+r"(step.first_position), "+r"(step.head));
            const Operands operands{params, tile.sequence, tile.kv_head, first_key, step, Operands::end};
            operands.load(0, has_queries ? Operands::Needed::keys_and_values : Operands::Needed::all);
            has_queries = panels == 1;
            visit(operands);
            __syncthreads();
        }
    }

    // Two floats for each of the queries that a thread has of each of its squares.
    template <class Sums> using ThreadSums = Sums[Operands::Scores::across][4];

    // Adds up the threads' sums in a fixed order, and calls `finish(position, total)` for each query, in one thread.
    template <class Sums, class Finish> INLINE void gather(const ThreadSums<Sums>& sums, Finish finish) const {
        using Scores = Operands::Scores;
        Sums* of_warps = shared_array<Sums>(0);
        __syncthreads();
        UNROLL
        for (int at = 0; at < 4 * Scores::across; ++at) {
            Sums total = sums[at / 4][at % 4];
            UNROLL
            for (int distance = 4; distance < 32; distance *= 2) {
                const auto [first, second] = total;
                total.add({__shfl_xor_sync(all_lanes, first, distance), __shfl_xor_sync(all_lanes, second, distance)});
            }
            const int row = Scores::first_column(at / 4) + Fragment<16>::first_column() + Fragment<16>::offset(at % 4);
            if (lane_index() < 4) of_warps[Scores::row_warp() * Config::tile_rows + row] = total;
        }
        __syncthreads();
        if (threadIdx.x < tile.rows()) {
            Sums total;
            UNROLL
            for (int warp = 0; warp < Scores::row_warps; ++warp) total.add(of_warps[warp * Config::tile_rows + threadIdx.x]);
            finish(tile.position(threadIdx.x), total);
        }
        __syncthreads();
    }
};
