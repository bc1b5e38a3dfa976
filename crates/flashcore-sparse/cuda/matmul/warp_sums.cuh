// Writes a warp's 16 rows of tensor-core sums straight from its registers, in whole 32-byte sectors.
#pragma once
#include "matmul/epilogue.cuh"

// If the product is gated, the second half of the sums are the partners of the first.
template <int Total> struct WarpSums {
    static constexpr int count = Config::gated ? Total / 2 : Total;
    const Params& params;
    const Tile& tile;
    int first_row, first_column;
    float (&sums)[Total];

    // Applies the epilogue, or stores the partial sums of split-K. Returns whether outputs are left to store.
    INLINE bool finish_sums() {
        if (!tile.has(first_row, first_column)) return false;
        if (is_part(tile)) {
            store_each(part_element(params, tile, tile.job.part, row(0), column(0)), params.parts);
            return false;
        }
        float2 biases[count];
        UNROLL
        for (int at = 0; at < count; ++at) {
            // The first of this thread's sums with the same bias. An expert's tokens share theirs.
            const int first = !Config::row_groups ? at : Config::swapped ? at & 2 : at & ~2;
            biases[at] = first == at ? load_biases(params, tile, row(at), column(at)) : biases[first];
            sums[at] = finish(params, tile, row(at), column(at), sums[at], sums[Total - count + at], biases[at]);
        }
        // Lanes store what their neighbours have just read.
        if (Config::reads_output) __syncwarp();
        return true;
    }

    INLINE void store() {
        Output* corner = element(params.out, tile, first_row, first_column);
        const int group = lane_index() / 4;
        const int within = lane_index() % 4;
        if constexpr (Config::swapped && sizeof(Output) == 2) {
            const bool has_all_rows = params.out_is_aligned && tile.has(first_row + 15, first_column);
            if (has_all_rows) return store_down_columns(corner, group, within);
        } else if constexpr (!Config::swapped && (sizeof(Output) == 4 || count % 8 == 0)) {
            const int columns = min(tile.size[1] - first_column, 2 * count);
            if (params.out_is_aligned && columns % columns_of_a_store == 0) {
                return store_along_rows(corner + row_in_fragment(0) * params.out.row_stride, within, columns);
            }
        }
        store_each(element(params.out, tile, row(0), column(0)), params.out);
    }

  private:
    // How far a thread's second row is from its first.
    static constexpr int row_gap = rows_are_paired ? 1 : 8;

    // Along a row, a lane stores eight bytes at a time.
    static constexpr int columns_of_a_store = 8 / sizeof(Output);

    int row(int at) const { return first_row + row_in_fragment(at / 2 % 2); }

    int column(int at) const { return first_column + 2 * (lane_index() % 4) + 8 * (at / 4) + at % 2; }

    template <class T> INLINE void store_each(T* to, const Operand<T>& strides) {
        UNROLL
        for (int at = 0; at < count; ++at) {
            if (tile.has(row(at), column(at))) {
                to[at / 2 % 2 * row_gap * strides.row_stride + at % 2 * strides.column_stride] = narrow<T>(sums[at]);
            }
            if (at % 4 == 3) to += 8 * strides.column_stride;
        }
    }

    INLINE void store_along_rows(Output* to, int within, int columns) {
        const bool odd = within % 2;
        const int own_column = 2 * within + (sizeof(Output) == 2 ? 6 * odd : 0);
        // The columns from this lane's first to the tile's edge, in each of its two rows.
        const int left[2] = {row(0) < tile.size[0] ? columns - own_column : 0, row(2) < tile.size[0] ? columns - own_column : 0};
        UNROLL
        for (int at = 0; at < count; at += 2) {
            Output* place = to + at / 2 % 2 * row_gap * params.out.row_stride + 8 * (at / 4) + own_column;
            const bool is_inside = 8 * (at / 4) < left[at / 2 % 2];
            if constexpr (sizeof(Output) == 4) {
                if (is_inside) store_global(place, sums[at], sums[at + 1]);
            } else if (at % 8 < 4) {
                // Neighbours trade pairs, so that each has four adjacent columns.
                const u32 near = pack<Output>(sums[at], sums[at + 1]);
                const u32 far = pack<Output>(sums[at + 4], sums[at + 5]);
                const u32 traded = __shfl_xor_sync(all_lanes, odd ? near : far, 1);
                if (is_inside) store_global(place, odd ? traded : near, odd ? far : traded);
            }
        }
    }

    // Each lane stores two adjacent rows of two columns at a time.
    INLINE void store_down_columns(Output* to, int group, int within) {
        const bool odd = group % 2;
        to += (rows_are_paired ? 2 * group : group + 7 * odd) + 2 * within * params.out.column_stride;
        UNROLL
        for (int at = 0; at < count; at += 4, to += 8 * params.out.column_stride) {
            u32 upper = pack<Output>(sums[at], sums[at + 1]);
            u32 lower = pack<Output>(sums[at + 2], sums[at + 3]);
            if (!rows_are_paired) {
                // Neighbouring rows trade pairs.
                const u32 traded = __shfl_xor_sync(all_lanes, odd ? upper : lower, 4);
                upper = odd ? traded : upper;
                lower = odd ? lower : traded;
            }
            if (column(at) < tile.size[1]) *reinterpret_cast<u32*>(to) = __byte_perm(upper, lower, 0x5410);
            if (column(at + 1) < tile.size[1]) {
                *reinterpret_cast<u32*>(to + params.out.column_stride) = __byte_perm(upper, lower, 0x7632);
            }
        }
    }
};

// Applies the epilogue to a warp's fragments, whose first rows are `spacing` apart, and calls `store` with each `WarpSums`
// that has outputs. Where the rows are gated, the second of two fragments holds the partners of the first.
template <int Fragments, int Count, class Store>
INLINE inline void finish_fragments(const Params& params, const Tile& tile, float (&sums)[Fragments][Count], int first_row,
                                    int spacing, int first_column, Store store) {
    static_assert(!Side<0>::gated || Fragments == 2);
    constexpr int together = Side<0>::gated ? 2 : 1;
    UNROLL
    for (int fragment = 0; fragment < Fragments; fragment += together) {
        auto& own = reinterpret_cast<float (&)[together * Count]>(sums[fragment]);
        WarpSums<together * Count> rows{params, tile, first_row + fragment * spacing, first_column, own};
        if (rows.finish_sums()) store(rows);
    }
}
