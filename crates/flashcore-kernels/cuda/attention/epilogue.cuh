// Writes a warp's 16 finished rows. Each row is addressed on its own, so a tile never runs into the next sequence.
#pragma once
#include "attention/softmax.cuh"
#include "flashcore/shared_memory.cuh"

// The shared memory that each warp needs to turn accumulators into whole lines.
constexpr u32 staging_bytes = 16 * 128;

template <class T> inline T* output_row(const Params& params, const Operand<T>& to, const Tile& tile, int row) {
    const int batch = tile.split * (Config::packed_queries ? 1 : params.batch.sequences) + tile.sequence.query_batch();
    return to.row(batch, tile.head(row), tile.sequence.query_start + tile.position(row));
}

template <int Count>
INLINE inline void store_rows(const Params& params, const Tile& tile, int first_row, const float (&rows)[Count],
                              const float (&lse)[2], u32 staging) {
    using Output = Config::Output;
    const int lane = lane_index(), first_column = tile.slice * 2 * Count, columns = Config::value_dim - first_column;
    if constexpr (sizeof(Output) == 2 && Config::value_dim % 8 == 0) {
        if (params.out_is_aligned) {
            Output* lines[4];
            UNROLL
            for (int pass = 0; pass < 4; ++pass) {
                lines[pass] = output_row(params, params.out, tile, first_row + lane / 8 + 4 * pass) + first_column +
                              8 * (lane % 8);
            }
            UNROLL
            for (int chunk = 0; 32 * chunk < Count; ++chunk) {
                stage_rows<Output>(staging, rows, chunk);
                __syncwarp();
                UNROLL
                for (int pass = 0; pass < 4; ++pass) {
                    const int row = lane / 8 + 4 * pass, column = 64 * chunk + 8 * (lane % 8);
                    const uint4 piece = load_shared_piece(staging + swizzled(row, lane % 8));
                    if (tile.has_row(first_row + row) && column < min(columns, 2 * Count))
                        store_global(lines[pass] + 64 * chunk, piece);
                }
                __syncwarp();
            }
        }
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const int row = first_row + lane / 4 + 8 * half;
        if (!tile.has_row(row)) continue;
        if (params.lse.data && lane % 4 == 0 && tile.slice == 0) *output_row(params, params.lse, tile, row) = lse[half];
        if (sizeof(Output) == 2 && Config::value_dim % 8 == 0 && params.out_is_aligned) continue;
        Output* to =
            output_row(params, params.out, tile, row) + (first_column + 2 * (lane % 4)) * params.out.column_stride;
        UNROLL
        for (int at = 0; at < Count / 2; ++at) {
            const int column = 8 * (at / 2) + at % 2;
            const float* value = rows + 4 * (at / 2) + 2 * half + at % 2;
            if (column + 2 * (lane % 4) >= columns) continue;
            if constexpr (Config::split_keys && Config::value_dim % 2 == 0) {
                if (at % 2 == 0) store_global(to + column, value[0], value[1]);
            } else {
                to[column * params.out.column_stride] = narrow<Output>(*value);
            }
        }
    }
}
