// Tiles of 16 rows in shared memory or in the workspace, and how one warp moves them.
//
// A tile is a run of 16-byte pieces of columns, each with its 16 rows together. A swizzle of the rows keeps copies,
// `ldmatrix`, and f32 loads in either orientation free of bank conflicts, at any width.
#pragma once
#include "delta/params.cuh"
#include "delta/square.cuh"

// Of 16 columns.
template <class T> constexpr u32 square_bytes = 256 * sizeof(T);

// The place of an element. It is linear in the bits of `row` and `column`, under exclusive or.
template <class T> constexpr u32 tile_offset(u32 row, u32 column) {
    const u32 byte = column * sizeof(T), piece = byte / 16;
    const u32 swizzle = (piece & 1) * 5 ^ (piece & 2) ^ (piece >> 2 & 1);
    return piece * 256 + (row ^ swizzle) * 16 + byte % 16;
}

// The place of the element `row` and `column` further on from a lane's own, with which they share no bits. All but the
// swizzle then becomes the instruction's constant offset.
template <class T> inline u32 moved(u32 lane_offset, u32 row, u32 column) {
    constexpr u32 swizzle_bits = 7 * 16;
    const u32 offset = tile_offset<T>(row, column);
    return (lane_offset ^ (offset & swizzle_bits)) + (offset & ~swizzle_bits);
}

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts to copy the corner of `from` to a tile in shared memory, with zeros beyond its edges.
template <int Columns, class T, bool Aligned> INLINE inline void copy_tile(u8* tile, const Matrix<T, Aligned>& from) {
    if constexpr (Aligned) {
        constexpr int piece_columns = 16 / sizeof(T), pieces = Columns / piece_columns;
        // Neighbouring lanes take up to a whole line of one row.
        constexpr int across = pieces % 8 == 0 ? 8 : pieces % 4 == 0 ? 4 : 2, down = 32 / across;
        const int lane_row = lane_index() / across, lane_column = lane_index() % across * piece_columns;
        const u32 lane_offset = tile_offset<T>(lane_row, lane_column);
        const auto own = from.from(lane_row, lane_column);
        UNROLL
        for (int row = 0; row < 16; row += down) {
            UNROLL
            for (int column = 0; column < Columns; column += across * piece_columns) {
                const bool is_inside = row < own.rows && column < own.columns;
                copy_piece(shared_address(tile) + moved<T>(lane_offset, row, column), &own.at(row, column), is_inside ? 16 : 0);
            }
        }
    } else {
        _Pragma("unroll 8")
        for (int at = lane_index(); at < 16 * Columns; at += 32) {
            const int row = at / Columns, column = at % Columns;
            const bool is_inside = row < from.rows && column < from.columns;
            *reinterpret_cast<T*>(tile + tile_offset<T>(row, column)) = is_inside ? from.at(row, column) : T{};
        }
    }
}

// Starts to copy whole pieces to shared memory, or zeros if `from` does not exist.
template <int Bytes> inline void copy_bytes(u8* to, const u8* from, bool exists = true) {
    const int own = 16 * lane_index();
    UNROLL
    for (int first = 0; first < Bytes; first += 16 * 32) {
        if (first + own < Bytes) copy_piece(shared_address(to) + own + first, from + own + first, exists ? 16 : 0);
    }
}

enum class Orientation { as_stored, transposed };

// The operand that a factor will be. Either works as both, but `mma.sync` wants their registers in different orders.
enum class Side { a, b };

// Columns `16 * step` and up of a tile of 16-bit values in shared memory.
template <Orientation Turn, Side Use = Side::a> inline void load_pairs(u32 (&pairs)[4], const u8* tile, int step) {
    // `ldmatrix` fills its registers in the order of the addresses, and transposes each quarter in its place.
    constexpr bool goes_down_first = (Turn == Orientation::as_stored) == (Use == Side::a);
    const int second = lane_index() / 8 % 2, third = lane_index() / 16;
    const u32 lane_offset = tile_offset<u16>(lane_index() % 8 + 8 * (goes_down_first ? second : third), 8 * (goes_down_first ? third : second));
    const u32 address = shared_address(tile) + moved<u16>(lane_offset, 0, 16 * step);
    u32 loaded[4];
    if constexpr (Turn == Orientation::as_stored) {
        load_matrices(loaded, address);
    } else {
        load_matrices_transposed(loaded, address);
    }
    UNROLL
    for (int pair = 0; pair < 4; ++pair) pairs[pair] = loaded[Use == Side::a ? pair : pair / 2 + pair % 2 * 2];
}

// Columns `16 * step` and up of a tile in shared memory.
template <Orientation Turn = Orientation::as_stored, class T = Element> inline Square load_square(const u8* tile, int step = 0) {
    Square square;
    if constexpr (sizeof(T) == 2) {
        u32 pairs[4];
        load_pairs<Turn>(pairs, tile, step);
        square = Square::of([&](int at) { return at % 2 ? unpack<T>(pairs[at / 2]).y : unpack<T>(pairs[at / 2]).x; });
    } else if constexpr (Turn == Orientation::as_stored) {
        const u32 lane_offset = tile_offset<T>(Square::row(0), Square::column(0));
        UNROLL
        for (int pair = 0; pair < 4; ++pair) {
            const u32 offset = moved<T>(lane_offset, pair % 2 * 8, 16 * step + pair / 2 * 8);
            const float2 two = *reinterpret_cast<const float2*>(tile + offset);
            square.values[2 * pair] = two.x;
            square.values[2 * pair + 1] = two.y;
        }
    } else {
        const u32 lane_offset = tile_offset<T>(Square::column(0), Square::row(0));
        square = Square::of([&](int at) {
            return *reinterpret_cast<const float*>(tile + moved<T>(lane_offset, at / 4 * 8 + at % 2, 16 * step + at / 2 % 2 * 8));
        });
    }
    return square;
}

// The same, as an operand.
template <Side Use, Orientation Turn = Orientation::as_stored, class T = Element>
inline Factor load_factor(const u8* tile, int step = 0) {
    if constexpr (sizeof(T) == 2) {
        Factor factor;
        load_pairs<Turn, Use>(factor.terms[0], tile, step);
        return factor;
    } else {
        return Factor::of(load_square<Turn, T>(tile, step));
    }
}

// Rounds a square into columns `16 * step` and up of a tile, in shared or in global memory.
template <class T = Element> inline void store_in_tile(u8* tile, int step, const Square& square) {
    const u32 lane_offset = tile_offset<T>(Square::row(0), Square::column(0));
    UNROLL
    for (int pair = 0; pair < 4; ++pair) {
        u8* place = tile + moved<T>(lane_offset, pair % 2 * 8, 16 * step + pair / 2 * 8);
        if constexpr (sizeof(T) == 2) {
            *reinterpret_cast<u32*>(place) = pack<T>(square[2 * pair], square[2 * pair + 1]);
        } else {
            *reinterpret_cast<float2*>(place) = {square[2 * pair], square[2 * pair + 1]};
        }
    }
}

// Rounds a square into the corner of `to`, as far as that reaches. Each store writes whole sectors if it is aligned.
template <class T, bool Aligned> inline void store_rows(const Matrix<T, Aligned>& to, const Square& square) {
    if constexpr (Aligned && sizeof(T) == 2) {
        const bool is_odd = lane_index() % 2;
        const auto own = to.from(Square::row(0), is_odd ? Square::column(4) - 2 : Square::column(0));
        UNROLL
        for (int at = 0; at < 4; at += 2) {
            // Even lanes take their neighbour's pair of the left half, and give it theirs of the right.
            const u32 left = pack<T>(square[at], square[at + 1]), right = pack<T>(square[at + 4], square[at + 5]);
            const u32 taken = __shfl_xor_sync(all_lanes, is_odd ? left : right, 1);
            const uint2 four = {is_odd ? taken : left, is_odd ? right : taken};
            if (4 * at < own.rows && own.columns > 0) reinterpret_cast<uint2&>(own.at(4 * at, 0)) = four;
        }
    } else {
        const auto own = to.from(Square::row(0), Square::column(0));
        UNROLL
        for (int at = 0; at < Square::count; at += Aligned ? 2 : 1) {
            const int row = at / 2 % 2 * 8, column = at / 4 * 8 + at % 2;
            if (row >= own.rows || column >= own.columns) continue;
            if constexpr (Aligned) {
                store_global(&own.at(row, column), square[at], square[at + 1]);
            } else {
                own.at(row, column) = narrow<T>(square[at]);
            }
        }
    }
}
