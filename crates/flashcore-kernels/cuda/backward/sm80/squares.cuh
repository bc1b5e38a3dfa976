// Products of tiles in shared memory by mma.sync, in squares of 16x16 that the block's warps share out.
#pragma once
#include "backward/params.cuh"
#include "flashcore/fragment.cuh"
#include "flashcore/mma.cuh"

constexpr int warps = Config::threads / 32;

// An operand that lies in swizzled chunks of 64 columns, with `Rows` rows each. The product sums over its columns, or
// if it is `Transposed`, over its rows.
template <int Rows, bool Transposed> struct SharedTile {
    u32 address;
    // Where the operand starts among the tile's columns, in sixteens.
    int first_column_group = 0;

    // Loads the square at `depth` along the summed axis, and `first + offset` along the other, both in sixteens. No bit
    // is set in both `first` and `offset`, and the compiler knows the latter.
    template <bool IsLeft> INLINE void load(u32 (&to)[4], int first, int offset, int depth) const {
        // The four 8x8 matrices go down and then across, or the other way.
        constexpr bool down_first = IsLeft != Transposed;
        const int lane = lane_index();
        const u32 lane_address = address + (down_first ? swizzled(lane % 16, lane / 16) : swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2));
        if constexpr (Transposed) {
            load_matrices_transposed(to, fragment_address<Rows>(fragment_address<Rows>(lane_address, 0, first), 16 * depth, first_column_group + offset));
        } else {
            load_matrices(to, fragment_address<Rows>(lane_address + first * 16 * 128, 16 * offset, first_column_group + depth));
        }
    }
};

// Whether warps that take these groups of 16 in turn stay within the chunks that the groups fill.
constexpr bool stays_in_chunks(int groups, int takers) { return ceil_div(groups, takers) * takers <= 4 * ceil_div(groups, 4); }

// How many of the warps go side by side: so that each has the fewest squares, and then the fewest to load.
constexpr int warps_across(int row_groups, int column_groups) {
    int best = 1;
    int least = 1 << 30;
    for (int across = 1; across <= warps; across *= 2) {
        if (!stays_in_chunks(row_groups, warps / across) || !stays_in_chunks(column_groups, across)) continue;
        const int rows = ceil_div(row_groups, warps / across);
        const int columns = ceil_div(column_groups, across);
        const int cost = 64 * rows * columns + rows + columns;
        best = cost < least ? across : best;
        least = cost < least ? cost : least;
    }
    return best;
}

// A warp's share of a product of `Rows` by `Columns`. The warps take the squares in turn along each axis. A few may lie
// past a head's last column, within its chunk.
template <int Rows, int Columns> struct Squares {
    static constexpr int column_warps = warps_across(ceil_div(Rows, 16), ceil_div(Columns, 16));
    static constexpr int row_warps = warps / column_warps;
    static constexpr int down = ceil_div(Rows, 16 * row_warps);
    static constexpr int across = ceil_div(Columns, 16 * column_warps);
    static constexpr int values = 8 * down * across;
    static_assert(stays_in_chunks(ceil_div(Rows, 16), row_warps) && stays_in_chunks(ceil_div(Columns, 16), column_warps));

    Fragment<16> squares[down][across] = {};

    static int row_warp() { return threadIdx.x / 32 % row_warps; }

    static int column_warp() { return threadIdx.x / 32 / row_warps; }

    static int first_row(int i) { return 16 * (row_warp() + i * row_warps); }

    static int first_column(int j) { return 16 * (column_warp() + j * column_warps); }

    // Calls `visit(square, i, j)`.
    template <class Visit> INLINE void for_each(Visit visit) {
        UNROLL
        for (int at = 0; at < down * across; ++at) visit(squares[at / across][at % across], at / across, at % across);
    }

    template <int Depth, bool Negates = false, class Left, class Right> INLINE void add_product(Left left, Right right) {
        UNROLL
        for (int depth = 0; 16 * depth < Depth; ++depth) {
            u32 a[down][4];
            UNROLL
            for (int i = 0; i < down; ++i) {
                left.template load<true>(a[i], row_warp(), i * row_warps, depth);
                UNROLL
                for (int r = 0; Negates && r < 4; ++r) a[i][r] ^= 0x80008000;
            }
            UNROLL
            for (int j = 0; j < across; ++j) {
                u32 b[4];
                right.template load<false>(b, column_warp(), j * column_warps, depth);
                UNROLL
                for (int i = 0; i < down; ++i) {
                    mma<Element>(squares[i][j].values, a[i], b[0], b[1]);
                    mma<Element>(squares[i][j].values + 4, a[i], b[2], b[3]);
                }
            }
        }
    }
};
