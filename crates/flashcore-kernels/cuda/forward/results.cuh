// Where attention's results go.
#pragma once
#include "config.cuh"
#include "flashcore/operand.cuh"

using Element = Config::Element;

struct Results {
    Operand<Element> out;
    // Null if it is not wanted.
    Operand<float> lse;
    // Whether the rows of `out` are contiguous and start at multiples of 16 bytes.
    u32 out_is_aligned;
    // See `padding.cuh`.
    u32 fills_padding;
};

INLINE inline void store_aligned_four(Element* to, float4 values) {
    if constexpr (is_same<Element, float>) return store_global(to, values);
    store_global(to, pack<Element>(values.x, values.y), pack<Element>(values.z, values.w));
}

INLINE inline void store_first_of_four(Element* to, i64 stride, float4 values, int count) {
    const float each[4] = {values.x, values.y, values.z, values.w};
    UNROLL
    for (int at = 0; at < 4; ++at) {
        if (at < count) to[at * stride] = narrow<Element>(each[at]);
    }
}

// Writes the four columns from `column`, a multiple of four, as far as the row has them.
INLINE inline void store_four(const Results& results, Element* row, int column, float4 values) {
    if (results.out_is_aligned && column + 4 <= Config::value_dim) return store_aligned_four(row + column, values);
    store_first_of_four(row + column * results.out.column_stride, results.out.column_stride, values, Config::value_dim - column);
}
