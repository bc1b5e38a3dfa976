// Sums that any thread may add to in any order, and that come out the same. `src/backward/fixed_point.rs` describes them.
#pragma once
#include "flashcore/common.cuh"

struct FixedPoint {
    static constexpr float high_units = 0x1p24f;
    static constexpr float low_units = 0x1p32f;
    static constexpr float largest = 0x1p30f;

    // Whether any value was out of range, and then two words for each sum.
    u64* words;

    INLINE void add(u32 place, float value) const {
        if (!(fabsf(value) <= largest)) {
            atomicOr(words, 1ull);
            return;
        }
        const float high = rintf(value * high_units);
        const float low = fmaf(value, high_units, -high) * low_units;
        if (high != 0.0f) atomicAdd(words + 1 + 2 * u64(place), u64(__float2ll_rn(high)));
        if (low != 0.0f) atomicAdd(words + 2 + 2 * u64(place), u64(__float2ll_rn(low)));
    }

    INLINE float total(u32 place) const {
        const i64 all_low = words[2 + 2 * u64(place)];
        // With the carry moved, the two no longer cancel.
        const int low = int(all_low);
        const i64 high = i64(words[1 + 2 * u64(place)]) + ((all_low - low) >> 32);
        return words[0] ? infinity() - infinity() : fmaf(float(low), 1.0f / low_units, float(high)) * (1.0f / high_units);
    }
};
