// An operand of `mma.sync` in shared memory, and the copy by all of a block's threads that fills it.
//
// Each term of the operand lies in chunks of 128 bytes by `Rows` rows, under the 128-byte swizzle. Eight lanes copy one
// row of a chunk. Aligned values that need no conversion, and f32 values, go by `cp.async`; others go through registers.
#pragma once
#include "config.cuh"
#include "sm80/terms.cuh"

// A row in global memory. One that is not valid is never read, and becomes zeros.
template <class Stored> struct SourceRow {
    const Stored* start;
    bool is_valid;
};

template <class Stored, class Factor, int Terms, int Rows, int Columns> class OperandTile {
    static constexpr int piece_columns = 16 / sizeof(Factor);
    static constexpr int chunk_columns = 8 * piece_columns;
    static constexpr int chunks = ceil_div(Columns, chunk_columns);
    // A block with more eights of lanes than the tile has rows takes several chunks at once.
    static constexpr int rows_at_once = Rows < Config::threads / 8 ? Rows : Config::threads / 8;
    static constexpr int chunks_at_once = Config::threads / 8 / rows_at_once;
    static_assert(Rows % rows_at_once == 0 && rows_at_once % 8 == 0);

    static constexpr bool splits_in_place = Config::aligned && is_same<Stored, float>;
    static constexpr bool is_asynchronous = splits_in_place || (Config::aligned && is_same<Stored, Factor> && Terms == 1);

    // A chunk's row of f32 has two halves, which land in the places of the first two terms. Odd rows swap them, so that
    // two rows' stores in `finish_copy` fall in different banks.
    static int half_landing_in(int term) { return term ^ threadIdx.x / 8 % 2; }

    // Copies this lane's share of one row of a chunk. `valid_columns` counts from the chunk's start.
    INLINE static void copy_share(u32 to, const Stored* from, bool is_valid, i64 column_stride, int valid_columns) {
        const int lane = threadIdx.x % 8;
        const int first = piece_columns * lane;
        const auto count_from = [&](int column, int most) INLINE { return is_valid ? max(0, min(most, valid_columns - column)) : 0; };
        const int count = count_from(first, piece_columns);
        if constexpr (splits_in_place) {
            UNROLL
            for (int term = 0; term < 2; ++term) {
                const int column = 32 * half_landing_in(term) + 4 * lane;
                copy_piece(to + term * term_bytes, from + column, sizeof(float) * count_from(column, 4));
            }
        } else if constexpr (is_asynchronous) {
            copy_piece(to, from + first, sizeof(Stored) * count);
        } else if constexpr (is_same<Stored, Factor> && Terms == 1) {
            copy_elements<false>(to, from + first * column_stride, column_stride, count);
        } else {
            float values[8];
            UNROLL
            for (int at = 0; at < 8; ++at) values[at] = widen(at < count ? from[(first + at) * column_stride] : Stored{});
            u32 pairs[Terms][4];
            split_values<Factor, Range::any>(values, pairs);
            UNROLL
            for (int term = 0; term < Terms; ++term) {
                store_shared_piece(to + term * term_bytes, {pairs[term][0], pairs[term][1], pairs[term][2], pairs[term][3]});
            }
        }
    }

  public:
    static constexpr u32 term_bytes = chunks * Rows * 128;
    static constexpr u32 bytes = Terms * term_bytes;

    // `row_at(base, offset)` gives the `SourceRow` for their sum, of which the compiler knows `offset`.
    // The columns from `valid_columns` on become zeros.
    template <class RowAt> INLINE static void start_copy(u32 to, int valid_columns, i64 column_stride, RowAt row_at) {
        const int first_row = chunks_at_once == 1 ? threadIdx.x / 8 : threadIdx.x / 8 % rows_at_once;
        const int first_chunk = chunks_at_once == 1 ? 0 : threadIdx.x / 8 / rows_at_once;
        if (Config::aligned) column_stride = 1;
        to += own_piece();
#pragma unroll(is_asynchronous ? Rows / rows_at_once : 1)
        for (int row = 0; row < Rows; row += rows_at_once) {
            const SourceRow<Stored> source = row_at(first_row, row);
#pragma unroll(is_asynchronous ? chunks : 1)
            for (int chunk = 0; chunk < chunks; chunk += chunks_at_once) {
                if (chunks % chunks_at_once != 0 && first_chunk + chunk >= chunks) break;
                const int column = (first_chunk + chunk) * chunk_columns;
                copy_share(to + (chunk * Rows + row) * 128, source.start + column * column_stride, source.is_valid, column_stride,
                           valid_columns - column);
            }
        }
    }

    // Splits f32 values into their terms, where they have landed. It follows the thread's wait for its copies.
    INLINE static void finish_copy(u32 tile) {
        if constexpr (splits_in_place) {
            const int lane = threadIdx.x % 8;
            const u32 landed = tile + own_piece();
            const u32 split = tile + swizzled(threadIdx.x / 8, 4 * half_landing_in(0) + lane / 2) + 8 * (lane % 2);
#pragma unroll 2
            for (u32 at = 0; at < term_bytes; at += 16 * Config::threads) {
                if (term_bytes % (16 * Config::threads) != 0 && at + own_piece() >= term_bytes) break;
                float values[8];
                load_shared_four(values, landed + at);
                load_shared_four(values + 4, landed + at + term_bytes);
                __syncwarp();
                u32 pairs[Terms][4];
                split_values<Factor, Range::any>(values, pairs);
                UNROLL
                for (int term = 0; term < Terms; ++term) {
                    store_shared_words(split + at + term * term_bytes, pairs[term][0], pairs[term][1]);
                    store_shared_words((split ^ 64) + at + term * term_bytes, pairs[term][2], pairs[term][3]);
                }
            }
        }
    }
};
