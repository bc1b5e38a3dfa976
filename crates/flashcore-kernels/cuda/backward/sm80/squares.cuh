// Products of tiles in shared memory by `mma.sync`, in squares of 16x16 that the block's warps share out.
#pragma once
#include "backward/params.cuh"
#include "flashcore/fragment.cuh"
#include "sm80/terms.cuh"

constexpr int warps = Config::threads / 32;
using Factor = OnTensorCores<Element>::Factor;
constexpr int terms = OnTensorCores<Element>::terms;

// An operand's place in `mma`: A or B.
enum class Side { left, right };
enum class Sign { plus, minus };

// An operand whose terms lie in swizzled chunks of 64 columns, with `Rows` rows each. The product sums over its columns,
// or if it is transposed, over its rows.
template <int Rows, Transpose Order> struct SharedTile {
    u32 address;
    u32 term_bytes;
    // Where the operand starts among the tile's columns, in sixteens.
    int first_column_group = 0;

    // Loads the square at `depth` along the summed axis, and `first + offset` along the other, both in sixteens. No bit
    // is set in both `first` and `offset`, and the compiler knows the latter.
    template <Side Place> INLINE void load(u32 (&to)[terms][4], int first, int offset, int depth) const {
        // The four 8x8 matrices go down and then across, or the other way.
        constexpr bool down_first = (Place == Side::left) != (Order == Transpose::yes);
        const int lane = lane_index();
        const u32 lane_address = address + (down_first ? swizzled(lane % 16, lane / 16) : swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2));
        const u32 square = Order == Transpose::yes
                               ? fragment_address<Rows>(fragment_address<Rows>(lane_address, 0, first), 16 * depth, first_column_group + offset)
                               : fragment_address<Rows>(lane_address + first * 16 * 128, 16 * offset, first_column_group + depth);
        load_terms<Order>(to, square, term_bytes);
    }
};

// Whether warps that take these groups of 16 in turn stay within the chunks that the groups fill.
constexpr bool stays_in_chunks(int groups, int takers) { return ceil_div(groups, takers) * takers <= 4 * ceil_div(groups, 4); }

// The axis of a product that runs along a head's columns. Only there may a warp's square lie past the end.
enum class HeadAxis { rows, columns };

// How many of the `takers` warps go side by side: so that each has the fewest squares, and then the fewest to load.
constexpr int warps_across(int row_groups, int column_groups, int takers, HeadAxis head_axis) {
    int best = 1;
    int least = 1 << 30;
    for (int across = 1; across <= takers; across *= 2) {
        if (head_axis == HeadAxis::rows ? across > column_groups : takers / across > row_groups) continue;
        if (!stays_in_chunks(row_groups, takers / across) || !stays_in_chunks(column_groups, across)) continue;
        const int rows = ceil_div(row_groups, takers / across);
        const int columns = ceil_div(column_groups, across);
        const int cost = 64 * rows * columns + rows + columns;
        best = cost < least ? across : best;
        least = cost < least ? cost : least;
    }
    return best;
}

// A warp's share of a product of `Rows` by `Columns`. The first `Warps` warps take the squares in turn along each axis. A
// few may lie past a head's last column, within its chunk.
template <int Rows, int Columns, HeadAxis Axis = HeadAxis::columns, int Warps = warps> struct Squares {
    static constexpr int column_warps = warps_across(ceil_div(Rows, 16), ceil_div(Columns, 16), Warps, Axis);
    static constexpr int row_warps = Warps / column_warps;
    static constexpr int down = ceil_div(Rows, 16 * row_warps);
    static constexpr int across = ceil_div(Columns, 16 * column_warps);
    static constexpr int values = 8 * down * across;
    static_assert(stays_in_chunks(ceil_div(Rows, 16), row_warps) && stays_in_chunks(ceil_div(Columns, 16), column_warps));

    Fragment<16> squares[down][across] = {};

    static bool has_share() { return Warps == warps || threadIdx.x < 32 * Warps; }

    static int row_warp() { return threadIdx.x / 32 % row_warps; }

    static int column_warp() { return threadIdx.x / 32 / row_warps; }

    static int first_row(int i) { return 16 * (row_warp() + i * row_warps); }

    static int first_column(int j) { return 16 * (column_warp() + j * column_warps); }

    // Calls `visit(square, i, j)`.
    template <class Visit> INLINE void for_each(Visit visit) {
        UNROLL
        for (int at = 0; at < down * across; ++at) visit(squares[at / across][at % across], at / across, at % across);
    }

    template <int Depth, Sign Scale = Sign::plus, class Left, class Right> INLINE void add_product(Left left, Right right) {
        // ptxas would spill to load a long product's fragments early: beside the largest dK and dV, or with half as many warps.
        constexpr bool is_long = (Config::tile_keys >= 128 && Depth > 64) || (Config::for_logits && Depth > 128);
        constexpr int most_steps = is_long ? 4 : ceil_div(Depth, 16);
        // Many panels' sums leave only half the room for those of a product.
        constexpr int weighed_values = Config::panels > 2 ? 2 * values : values;
#pragma unroll(unrolled_steps(terms, most_steps, weighed_values))
        for (u32 depth = 0; 16 * depth < Depth; ++depth) {
            u32 a[down][terms][4];
            UNROLL
            for (int i = 0; i < down; ++i) {
                left.template load<Side::left>(a[i], row_warp(), i * row_warps, depth);
                if (Scale == Sign::minus) negate_terms<Factor>(a[i]);
            }
            UNROLL
            for (int j = 0; j < across; ++j) {
                u32 b[terms][4];
                right.template load<Side::right>(b, column_warp(), j * column_warps, depth);
                UNROLL
                for (int i = 0; i < down; ++i) {
                    multiply_add<Factor>(squares[i][j].values, a[i], b, 0);
                    multiply_add<Factor>(squares[i][j].values + 4, a[i], b, 2);
                }
            }
        }
    }
};
