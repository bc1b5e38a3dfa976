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

    // Applies the epilogue, or stores the sums of a split job. Returns whether outputs are left to store.
    INLINE bool finish_sums() {
        if (!tile.has(first_row, first_column)) return false;
        if (is_part(tile)) {
            store_each(part_element(params, tile, tile.job.part, row(0), column(0)), params.parts);
            return false;
        }
        UNROLL
        for (int at = 0; at < count; ++at) {
            sums[at] = finish(params, tile, row(at), column(at), sums[at], sums[Total - count + at]);
        }
        // Lanes store what their neighbours have just read.
        if (Config::reads_output) __syncwarp();
        return true;
    }

    INLINE void store() {
        Output* corner = element(params.out, tile, first_row, first_column);
        const int group = lane_index() / 4;
        const int within = lane_index() % 4;
        const bool whole = params.out_is_aligned && tile.has(first_row + 15, first_column + 2 * count - 1);
        if constexpr (Config::swapped && sizeof(Output) == 2) {
            if (whole) return store_down_columns(corner, group, within);
        } else if constexpr (!Config::swapped && (sizeof(Output) == 4 || count % 8 == 0)) {
            if (whole) return store_along_rows(corner + group * params.out.row_stride, within);
        }
        store_each(element(params.out, tile, row(0), column(0)), params.out);
    }

  private:
    int row(int at) const { return first_row + lane_index() / 4 + 8 * (at / 2 % 2); }

    int column(int at) const { return first_column + 2 * (lane_index() % 4) + 8 * (at / 4) + at % 2; }

    template <class T> INLINE void store_each(T* to, const Operand<T>& strides) {
        UNROLL
        for (int at = 0; at < count; ++at) {
            if (tile.has(row(at), column(at))) {
                to[at / 2 % 2 * 8 * strides.row_stride + at % 2 * strides.column_stride] = narrow<T>(sums[at]);
            }
            if (at % 4 == 3) to += 8 * strides.column_stride;
        }
    }

    INLINE void store_along_rows(Output* to, int within) {
        UNROLL
        for (int at = 0; at < count; at += 2) {
            Output* line = to + at / 2 % 2 * 8 * params.out.row_stride + 8 * (at / 4);
            if constexpr (sizeof(Output) == 4) {
                store_global(line + 2 * within, sums[at], sums[at + 1]);
            } else if (at % 8 < 4) {
                // Neighbours trade pairs, so that each has four adjacent columns.
                const u32 near = pack<Output>(sums[at], sums[at + 1]);
                const u32 far = pack<Output>(sums[at + 4], sums[at + 5]);
                const bool odd = within % 2;
                const u32 traded = __shfl_xor_sync(all_lanes, odd ? near : far, 1);
                store_global(line + 2 * within + 6 * odd, odd ? traded : near, odd ? far : traded);
            }
        }
    }

    INLINE void store_down_columns(Output* to, int group, int within) {
        const bool odd = group % 2;
        to += group + 7 * odd + 2 * within * params.out.column_stride;
        UNROLL
        for (int at = 0; at < count; at += 4, to += 8 * params.out.column_stride) {
            // Neighbouring rows trade pairs, so that each lane has two adjacent rows of two columns.
            const u32 top = pack<Output>(sums[at], sums[at + 1]);
            const u32 bottom = pack<Output>(sums[at + 2], sums[at + 3]);
            const u32 traded = __shfl_xor_sync(all_lanes, odd ? top : bottom, 4);
            const u32 upper = odd ? traded : top;
            const u32 lower = odd ? bottom : traded;
            *reinterpret_cast<u32*>(to) = __byte_perm(upper, lower, 0x5410);
            *reinterpret_cast<u32*>(to + params.out.column_stride) = __byte_perm(upper, lower, 0x7632);
        }
    }
};
