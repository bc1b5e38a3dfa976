// Writes a warp's 16 finished rows. Each row is addressed on its own, so a tile never runs into the next sequence.
#pragma once
#include "flashcore/fragment.cuh"
#include "flashcore/shared_memory.cuh"
#include "forward/params.cuh"

// Mostly a warp has all columns. `team.cuh` is for kernels in which it has a slice.
using Output = Fragment<Config::value_columns / Config::column_slices>;

// The shared memory that each warp needs to turn accumulators into whole lines.
constexpr u32 staging_bytes = 16 * 128;

template <class T> inline T* row_in(const Operand<T>& result, const Tile& tile, int row) {
    return result.row(tile.sequence.query_batch(), tile.head(row), tile.sequence.query_start + tile.position(row));
}

// Through shared memory, so that each eight lanes write 128 bytes of one row.
INLINE inline void store_lines(const Results& results, const Tile& tile, int first_row, const Output& out, u32 staging) {
    const int lane = lane_index();
    const int first_column = tile.slice * Config::value_columns;
    const int columns = min(Config::value_dim - first_column, Config::value_columns);
    Element* lines[4];
    UNROLL
    for (int pass = 0; pass < 4; ++pass) {
        lines[pass] = row_in(results.out, tile, first_row + lane / 8 + 4 * pass) + first_column + 8 * (lane % 8);
    }
    const int rows = tile.rows() - first_row;
    UNROLL
    for (int chunk = 0; 64 * chunk < Config::value_columns; ++chunk) {
        stage_rows<Element>(staging, out.values, chunk);
        __syncwarp();
        UNROLL
        for (int pass = 0; pass < 4; ++pass) {
            const int row = lane / 8 + 4 * pass;
            const uint4 piece = load_shared_piece(staging + swizzled(row, lane % 8));
            if (row < rows && 64 * chunk + 8 * (lane % 8) < columns) store_global(lines[pass] + 64 * chunk, piece);
        }
        __syncwarp();
    }
}

INLINE inline void store_elements(const Results& results, const Tile& tile, int row, const Output& out, int half) {
    const int first_column = tile.slice * Config::value_columns + Output::first_column();
    Element* first = row_in(results.out, tile, row) + first_column * results.out.column_stride;
    UNROLL
    for (int at = 0; at < Output::values_in_row; ++at) {
        if (first_column + Output::offset(at) >= Config::value_dim) continue;
        first[Output::offset(at) * results.out.column_stride] = narrow<Element>(out.in_row(half, at));
    }
}

INLINE inline void store_part(const StreamK& stream_k, const Tile& tile, int row, const Output& out, int half, float lse) {
    const u32 place = tile.split * stream_k.split_rows + row;
    if (Output::first_column() == 0) stream_k.lse[place] = lse;
    float* first = stream_k.values + place * Config::value_columns + Output::first_column();
    UNROLL
    for (int at = 0; at < Output::values_in_row; at += 2) {
        store_global(first + Output::offset(at), out.in_row(half, at), out.in_row(half, at + 1));
    }
}

// The rows start at `first_row` of the tile.
INLINE inline void store_rows(const Params& params, const Tile& tile, int first_row, const Output& out,
                              const float (&lse)[2], u32 staging) {
    const Results& results = params.results;
    const bool is_in_lines = Config::value_dim % 8 == 0 && results.out_is_aligned;
    if (is_in_lines && !tile.is_split()) store_lines(results, tile, first_row, out, staging);
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const int row = first_row + Output::row(half);
        if (row >= tile.rows()) continue;
        if (tile.is_split()) {
            store_part(params.work.stream_k, tile, row, out, half, lse[half]);
            continue;
        }
        if (results.lse.data && Output::first_column() == 0 && tile.slice == 0) *row_in(results.lse, tile, row) = lse[half];
        if (!is_in_lines) store_elements(results, tile, row, out, half);
    }
}

// For a tile whose sequence has a bad length, or that met a page or a selected key out of range.
INLINE inline void spoil_rows(Output& out, float (&lse)[2]) {
    UNROLL
    for (int at = 0; at < Output::count; ++at) out.values[at] = not_a_number();
    lse[0] = lse[1] = not_a_number();
}
