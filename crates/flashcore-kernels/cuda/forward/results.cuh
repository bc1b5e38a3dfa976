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
};

// The log-sum-exp of a part that met a page out of range, which makes the whole row zeros. No arithmetic gives this NaN.
constexpr u32 stray_page_mark = 0xffc0bad0;
