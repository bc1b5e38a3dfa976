// Copies rows from anywhere in global memory into a swizzled tile, by `cp.async`. Values of 8 bits may be widened there.
#pragma once
#include "flashcore/float8.cuh"
#include "flashcore/mma.cuh"

// Eight 8-bit values as a piece of 16-bit ones.
template <class Held, class Stored> inline uint4 widen_eight(u32 first_four, u32 second_four) {
    const uint2 first = widen_four<Held, Stored>(first_four);
    const uint2 second = widen_four<Held, Stored>(second_four);
    return {first.x, first.y, second.x, second.y};
}

template <class Held, class Stored> inline void store_widened(u32 address, u32 first_four, u32 second_four) {
    store_shared_piece(address, widen_eight<Held, Stored>(first_four, second_four));
}

// 16 bytes that are read once. The condition is a predicate, since the compiler would branch around each load.
inline uint4 load_piece_or_zeros(const void* from, bool exists) {
    uint4 piece = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(piece.x), "+r"(piece.y), "+r"(piece.z), "+r"(piece.w) : "l"(from), "r"(int(exists)) : "memory");
    return piece;
}

// Each of `Warps` warps copies a run of the rows. They are `Stored` in global memory, and end up as `Held`.
template <class Stored, class Held, int Rows, int Columns, int Warps> struct RowTile {
    static constexpr bool widens = sizeof(Stored) < sizeof(Held);
    static constexpr int columns = Columns;
    static constexpr int rows_of_warp = Rows / Warps;
    // A lane copies a piece of 16 bytes, and these many lanes one row of a chunk.
    static constexpr int piece_columns = 16 / sizeof(Stored);
    static constexpr int lanes_in_row = is_8_bit<Stored> && (widens || Columns <= 64) ? 4 : 8;
    static constexpr int chunk_columns = lanes_in_row * piece_columns;
    static constexpr int chunks = ceil_div(Columns, chunk_columns);
    static constexpr int rows_in_pass = 32 / lanes_in_row;
    static constexpr int passes = ceil_div(rows_of_warp, rows_in_pass);
    static constexpr u32 row_bytes = chunk_columns * sizeof(Held);
    static constexpr u32 chunk_bytes = Rows * row_bytes;
    static constexpr u32 bytes = chunks * chunk_bytes;

    // Of a row's piece of 16 held bytes.
    static u32 offset(u32 row, u32 piece) {
        if constexpr (row_bytes == 128) return piece / 8 * chunk_bytes + swizzled(row, piece % 8);
        return piece / 4 * chunk_bytes + row * 64 + (piece % 4 ^ row / 2 % 4) * 16;
    }

    // `row_at(pass's first row, row)` gives one of the warp's rows, or null for zeros. All lanes call it together. Columns
    // from `valid_columns` on become zeros too.
    template <class RowAt> INLINE static void start_copy(u32 tile, int warp, int valid_columns, RowAt row_at) {
        UNROLL
        for (int pass = 0; pass < passes; ++pass) {
            const Stored* row = row_at(pass * rows_in_pass, min(own_row(pass), rows_of_warp - 1));
            if (!has_row(pass)) continue;
            UNROLL
            for (int chunk = 0; chunk < chunks; ++chunk) {
                const int column = own_column(chunk);
                const int count = max(0, min(piece_columns, valid_columns - column));
                copy_piece(tile + own_offset(warp, pass, chunk), row + column, row ? count * sizeof(Stored) : 0);
            }
        }
    }

    // Once this thread's copies have landed, each of its pieces becomes two. No other thread is involved.
    INLINE static void widen_own_pieces(u32 tile, int warp) {
        if constexpr (widens) {
            // Loads that go together share their latency.
            constexpr int batch = 4;
            UNROLL
            for (int first = 0; first < passes * chunks && has_row(0); first += batch) {
                const auto address = [&](int at) INLINE { return tile + own_offset(warp, (first + at) / chunks, (first + at) % chunks); };
                uint4 pieces[batch];
                UNROLL
                for (int at = 0; at < batch && first + at < passes * chunks; ++at) pieces[at] = load_shared_piece(address(at));
                UNROLL
                for (int at = 0; at < batch && first + at < passes * chunks; ++at) {
                    store_widened<Held, Stored>(address(at), pieces[at].x, pieces[at].y);
                    store_widened<Held, Stored>(address(at) ^ 16, pieces[at].z, pieces[at].w);
                }
            }
        }
    }

    // A thread's 8-bit pieces on their way through registers. Their loads can start before the tile is free.
    struct Pieces {
        static_assert(widens && rows_of_warp % rows_in_pass == 0);
        uint4 each[passes][chunks];

        // As `start_copy`, but `valid_columns` must be whole pieces.
        template <class RowAt> INLINE void load(int valid_columns, RowAt row_at) {
            UNROLL
            for (int pass = 0; pass < passes; ++pass) {
                const Stored* row = row_at(pass * rows_in_pass, own_row(pass));
                UNROLL
                for (int chunk = 0; chunk < chunks; ++chunk) {
                    each[pass][chunk] = load_piece_or_zeros(row + own_column(chunk), row && own_column(chunk) < valid_columns);
                }
            }
        }

        // Calls `store(base, offset, piece)` with each widened piece. Its address is the sum, and the compiler knows the offset.
        template <class Store> INLINE void widen_into(u32 tile, int warp, Store store) const {
            const u32 base = tile + own_offset(warp, 0, 0);
            UNROLL
            for (int at = 0; at < passes * chunks; ++at) {
                const uint4 piece = each[at / chunks][at % chunks];
                const u32 offset = at / chunks * rows_in_pass * row_bytes + at % chunks * chunk_bytes;
                store(base, offset, widen_eight<Held, Stored>(piece.x, piece.y));
                store(base ^ 16, offset, widen_eight<Held, Stored>(piece.z, piece.w));
            }
        }
    };

  private:
    static int own_row(int pass) { return pass * rows_in_pass + lane_index() / lanes_in_row; }

    static int own_column(int chunk) { return chunk * chunk_columns + lane_index() % lanes_in_row * piece_columns; }

    static bool has_row(int pass) { return rows_of_warp >= rows_in_pass || own_row(pass) < rows_of_warp; }

    // A piece that will be widened lands where its first half belongs. The swizzle repeats after eight rows.
    static u32 own_offset(int warp, int pass, int chunk) {
        const int rows_before = pass * rows_in_pass;
        const u32 piece = lane_index() % lanes_in_row * (widens ? 2 : 1);
        const u32 row = warp * rows_of_warp + rows_before % 8 + own_row(0);
        return offset(row, piece) + rows_before / 8 * 8 * row_bytes + chunk * chunk_bytes;
    }
};
