// For kernels in which a team of warps shares 16 rows, and each warp accumulates one slice of the output's columns.
#pragma once
#include "forward/softmax.cuh"

constexpr int team_size = Config::column_slices;
constexpr int slice_columns = Config::value_columns / team_size;

// Gives each warp the combination of all the team's values for its two rows. `table` has `team_size` entries for each of
// the team's rows, and `sync` waits for the team.
template <class Sync, class Combine>
INLINE inline void combine_across_team(float (&values)[2], float* table, int slice, Sync sync, Combine combine) {
    struct alignas(team_size * sizeof(float)) Entries {
        float of_slices[team_size];
    };
    Entries* rows = reinterpret_cast<Entries*>(table);
    UNROLL
    for (int half = 0; half < 2; ++half) {
        if (Output::first_column() == 0) rows[Output::row(half)].of_slices[slice] = values[half];
    }
    sync();
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const Entries entries = rows[Output::row(half)];
        values[half] = entries.of_slices[0];
        UNROLL
        for (int other = 1; other < team_size; ++other) values[half] = combine(values[half], entries.of_slices[other]);
    }
}

// Each warp has summed the weights of its own keys. Afterwards each has the sum of all.
template <class Sync> INLINE inline void add_up_team(Softmax& softmax, float* table, int slice, Sync sync) {
    float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
    combine_across_team(sums, table, slice, sync, [](float a, float b) { return a + b; });
    softmax.set_row_sums(sums);
}

// How a thread's four values of each 16 columns of a row lie.
enum class ColumnOrder {
    // As tensor cores leave them: columns 2t and 2t + 1, then 2t + 8 and 2t + 9.
    pairs,
    // As from values that were widened crosswise: columns 4t and 4t + 2, then 4t + 1 and 4t + 3.
    crosswise
};

// Columns 4t to 4t + 3 of the 16 from `16 * step`, so that the four lanes of a row write whole sectors.
template <ColumnOrder Order> INLINE inline float4 four_neighbours(const Output& out, int half, int step) {
    const auto own = [&](int at) INLINE { return out.in_row(half, 4 * step + at); };
    if constexpr (Order == ColumnOrder::crosswise) return {own(0), own(2), own(1), own(3)};
    // Even lanes keep their first pairs and odd ones their second, and they swap the others.
    const bool is_odd = lane_index() % 2;
    const float first = __shfl_xor_sync(all_lanes, is_odd ? own(0) : own(2), 1);
    const float second = __shfl_xor_sync(all_lanes, is_odd ? own(1) : own(3), 1);
    return is_odd ? float4{first, second, own(2), own(3)} : float4{own(0), own(1), first, second};
}

template <ColumnOrder Order> inline int first_of_four_neighbours() {
    const int lane = lane_index() % 4;
    return Order == ColumnOrder::crosswise ? 4 * lane : 8 * (lane % 2) + 4 * (lane / 2);
}

// Writes one warp's slice of the finished rows from `first_row` of the tile. It needs no shared memory.
template <ColumnOrder Order>
INLINE inline void store_slice(const Params& params, const Tile& tile, int first_row, int slice, const Output& out,
                               const float (&lse)[2]) {
    const Results& results = params.results;
    const StreamK& stream_k = params.work.stream_k;
    const int first_column = slice * slice_columns + first_of_four_neighbours<Order>();
    // Values wider than a tile are divided among blocks.
    const int columns_before = Config::value_slices > 1 ? tile.slice * Config::value_columns : 0;
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const int row = first_row + Output::row(half);
        const bool has_row = row < tile.rows();
        const bool is_split = tile.is_split();
        const u32 place = tile.split * stream_k.split_rows + row;
        if (has_row && first_column == 0) {
            if (is_split) stream_k.lse[place] = lse[half];
            if (!is_split && results.lse.data && columns_before == 0) *row_in(results.lse, tile, row) = lse[half];
        }
        // The branches come first, which keeps the code short. All lanes take part in the shuffles.
        const auto for_each_four = [&](auto store) INLINE {
            UNROLL
            for (int step = 0; step < slice_columns / 16; ++step) store(16 * step, four_neighbours<Order>(out, half, step));
        };
        const int column = columns_before + first_column;
        const int columns = has_row ? Config::value_dim - column : 0;
        Element* whole = row_in(results.out, tile, row) + column * results.out.column_stride;
        if (Config::split_kv && uniform(is_split)) {
            float* part = stream_k.values + place * Config::value_columns + first_column;
            for_each_four([&](int offset, float4 values) INLINE {
                if (has_row) store_global(part + offset, values);
            });
        } else if (Config::value_dim % 4 == 0 && results.out_is_aligned) {
            for_each_four([&](int offset, float4 values) INLINE {
                if (offset < columns) store_aligned_four(whole + offset, values);
            });
        } else {
            for_each_four([&](int offset, float4 values) INLINE {
                store_first_of_four(whole + offset * results.out.column_stride, results.out.column_stride, values, columns - offset);
            });
        }
    }
}
