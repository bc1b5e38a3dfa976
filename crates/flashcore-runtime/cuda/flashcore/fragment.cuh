// A warp's share of a tensor-core accumulator: 16 rows of `Columns` f32 values, as both mma.sync and wgmma lay them out.
#pragma once
#include "flashcore/common.cuh"

// Each thread holds two rows, its `half` 0 and 1, and of each row two neighbouring columns in every eight.
template <int Columns> struct Fragment {
    static constexpr int count = Columns / 2;
    static constexpr int values_in_row = Columns / 4;
    float values[count];

    static int row(int half) { return lane_index() / 4 + 8 * half; }

    // The columns of a thread are this one plus each `offset`, which the compiler knows.
    static int first_column() { return 2 * (lane_index() % 4); }

    static constexpr int offset(int at) { return 8 * (at / 2) + at % 2; }

    float& in_row(int half, int at) { return values[4 * (at / 2) + 2 * half + at % 2]; }

    float in_row(int half, int at) const { return values[4 * (at / 2) + 2 * half + at % 2]; }

    // Replaces each value of a row by `change(value, offset)`.
    template <class Change> INLINE void change_row(int half, Change change) {
        UNROLL
        for (int at = 0; at < values_in_row; ++at) in_row(half, at) = change(in_row(half, at), offset(at));
    }

    INLINE void scale_rows(const float (&factors)[2]) {
        UNROLL
        for (int at = 0; at < count; ++at) values[at] *= factors[at / 2 % 2];
    }

    // Rounds it into the A operand of a following product: four registers for each 16 columns.
    template <class T, int Steps> INLINE void round_into(u32 (&operand)[Steps][4]) const {
        static_assert(16 * Steps == Columns);
        UNROLL
        for (int at = 0; at < count / 2; ++at) operand[at / 4][at % 4] = pack<T>(values[2 * at], values[2 * at + 1]);
    }
};

// The four lanes that share a row of a fragment each get the sum, or the largest, of their values.
inline float sum_across_row(float value) {
    value += __shfl_xor_sync(all_lanes, value, 1);
    return value + __shfl_xor_sync(all_lanes, value, 2);
}

inline float max_across_row(float value) {
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}
