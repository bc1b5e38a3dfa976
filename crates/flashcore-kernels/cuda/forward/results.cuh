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

// Writes the four columns from `column`, a multiple of four, as far as the row has them.
INLINE inline void store_four(const Results& results, Element* row, int column, float4 values) {
    if (results.out_is_aligned && column + 4 <= Config::value_dim) {
        if constexpr (is_same<Element, float>) return store_global(row + column, values);
        return store_global(row + column, pack<Element>(values.x, values.y), pack<Element>(values.z, values.w));
    }
    const float each[4] = {values.x, values.y, values.z, values.w};
    UNROLL
    for (int at = 0; at < 4; ++at) {
        if (column + at < Config::value_dim) row[(column + at) * results.out.column_stride] = narrow<Element>(each[at]);
    }
}
