// Rounds and writes the first `rows` and `columns` of a warp's fragment. `row_at(row)` says where each row starts, so a
// tile never runs into the next sequence.
#pragma once
#include "config.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/shared_memory.cuh"

// For 16-bit rows that start at multiples of 16 bytes, and have a multiple of 8 columns. They go through shared memory,
// so that each eight lanes write 128 bytes of one row.
template <int Width, class RowAt>
INLINE inline void store_lines(const Fragment<Width>& fragment, int rows, int columns, RowAt row_at, u32 staging) {
    const int lane = lane_index();
    Config::Element* lines[4];
    UNROLL
    for (int pass = 0; pass < 4; ++pass) lines[pass] = row_at(lane / 8 + 4 * pass) + 8 * (lane % 8);
    UNROLL
    for (int chunk = 0; 64 * chunk < Width; ++chunk) {
        stage_rows<Config::Element>(staging, fragment.values, chunk);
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

template <int Width, class RowAt>
INLINE inline void store_elements(const Fragment<Width>& fragment, int rows, int columns, RowAt row_at, i64 column_stride) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
        if (fragment.row(half) >= rows) continue;
        Config::Element* first = row_at(fragment.row(half)) + fragment.first_column() * column_stride;
        UNROLL
        for (int at = 0; at < fragment.values_in_row; ++at) {
            if (fragment.first_column() + fragment.offset(at) >= columns) continue;
            first[fragment.offset(at) * column_stride] = narrow<Config::Element>(fragment.in_row(half, at));
        }
    }
}
