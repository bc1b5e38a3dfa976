// Copies by all threads of a block, for kernels without TMA.
#pragma once
#include "config.cuh"
#include "flashcore/mma.cuh"

// Starts to copy 16-bit rows into swizzled chunks of 64 columns. `row_at(row)` is null for a row of zeros, and the
// columns from `valid_columns` on become zeros too.
template <int Rows, int Columns, class RowAt>
INLINE inline void copy_tile(u32 to, int valid_columns, i64 column_stride, RowAt row_at) {
    constexpr int rows_per_pass = Config::threads / 8;
    static_assert(Rows % rows_per_pass == 0 && rows_per_pass % 8 == 0);
    const int piece = threadIdx.x % 8;
    const int first_row = threadIdx.x / 8;
    to += swizzled(first_row, piece);
#pragma unroll(Config::aligned ? Rows / rows_per_pass : 1)
    for (int pass = 0; pass < Rows / rows_per_pass; ++pass) {
        const auto* from = row_at(first_row + pass * rows_per_pass);
#pragma unroll(Config::aligned ? ceil_div(Columns, 64) : 1)
        for (int chunk = 0; chunk < ceil_div(Columns, 64); ++chunk) {
            const int column = 64 * chunk + 8 * piece;
            const int count = from ? max(0, min(8, valid_columns - column)) : 0;
            const u32 address = to + (chunk * Rows + pass * rows_per_pass) * 128;
            copy_elements<Config::aligned>(address, from + column * (Config::aligned ? 1 : column_stride), column_stride, count);
        }
    }
}
