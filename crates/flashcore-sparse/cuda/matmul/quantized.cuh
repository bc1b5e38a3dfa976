// Where a quantized factor's codes and scales lie, and how a kernel applies the scales. Such a factor is always side 0.
//
// A weight is code × block scale × matrix scale. No kernel rounds it: see `Scaling`.
#pragma once
#include "matmul/tile.cuh"

// Numbered as in `gpu/scaling.rs`, which chooses among them.
enum class Scaling {
    // In f32 arithmetic, each product of a code and an activation is scaled.
    each_term,
    // The tensor cores sum unscaled codes over a block, and that partial sum is scaled and added to the total in f32.
    partial_sums,
    // Code × scale is exact in 16 bits, so the scale is folded into the widened weight. A block runs along k.
    folded_by_line,
    // The same for a block that runs across the lines, as in the gradient of the tokens. Each k has its own scale.
    folded_by_k,
};

constexpr Scaling scaling = Scaling(Config::scaling);
constexpr bool scales_partial_sums = scaling == Scaling::partial_sums;
constexpr bool folds_scales = scaling == Scaling::folded_by_line || scaling == Scaling::folded_by_k;

// An E8M0 scale times a code may pass the largest bf16, but a quarter of it never does, and the least such quarter is
// still exact. So folded weights are divided by this, and the epilogue multiplies by it.
constexpr float folding_headroom = folds_scales && is_same<Scale, e8m0> ? 4.0f : 1.0f;

constexpr u32 codes_per_byte = Config::quantized ? 8 / Side<0>::bits : 1;

// The byte that holds a weight. The strides of the codes count bytes.
inline const u8* code_address(const Params& params, int batch, int plane, u32 row, u32 k) {
    const auto& strides = params.factors[0];
    const Operand<const u8> codes{reinterpret_cast<const u8*>(strides.data), strides.batch_stride, strides.plane_stride,
                                  strides.row_stride, strides.column_stride};
    return Side<0>::k_major ? codes.at(batch, plane, row, k / codes_per_byte) : codes.at(batch, plane, row / codes_per_byte, k);
}

// The scales of one row of weights, at plane 0 and k = 0. A stored block has one scale.
inline const Scale* scales_of_row(const Params& params, const Tile& tile, u32 row) {
    return params.scales.row(tile.batch, 0, Side<0>::blocked ? 0 : row / Config::scale_lines);
}

// How far on from there the scale of a weight is.
inline i64 scale_offset(const Params& params, int plane, u32 k) {
    return Side<0>::blocked ? plane * params.scales.plane_stride : k / Config::scale_depth * params.scales.column_stride;
}

// A scale on its way from memory. Held as a byte, the compiler would wait for it at once, to pack it beside others.
struct LoadedScale {
    u32 bits;

    float value() const { return widen_scale<Scale>(bits); }
};

// Neighbouring scales are wanted a little later, so their sector stays in L1.
inline LoadedScale load_scale(const Scale* from) {
    u32 bits;
    if constexpr (sizeof(Scale) == 1) {
        asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
    } else {
        asm volatile("ld.global.L2::128B.b32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
    }
    return {bits};
}

// Keeps a value in a register. The compiler would otherwise work it out again in each turn of a mainloop.
template <class T> inline T kept(T value) {
    if constexpr (sizeof(T) == 8) {
        asm volatile("" : "+l"(value));
    } else {
        asm volatile("" : "+r"(value));
    }
    return value;
}

// An element of side 0, for the kernels that work in f32. It has the scale 1 unless it is quantized.
struct ScaledValue {
    float value, scale;
};

inline ScaledValue load_left(const Params& params, const Tile& tile, int plane, int row, int k) {
    if constexpr (Config::quantized) {
        const u32 pair = Codes<Code>::widen_pair<f16>(*code_address(params, tile.batch, plane, row, k), 0);
        const bool is_second = (Side<0>::k_major ? k : row) % codes_per_byte;
        const float2 values = unpack<f16>(pair);
        const LoadedScale scale = load_scale(scales_of_row(params, tile, row) + scale_offset(params, plane, k));
        return {is_second ? values.y : values.x, scale.value()};
    } else {
        return {widen(*params.factors[0].at(tile.batch, plane, row, k)), 1.0f};
    }
}

// Two scales as the pair by which widened codes are multiplied.
inline u32 pack_for_folding(LoadedScale first, LoadedScale second) {
    return pack<Element>(first.value() * (1.0f / folding_headroom), second.value() * (1.0f / folding_headroom));
}

// Adds `Count` registers of a fragment of partial sums to the totals. Each of a thread's two rows has its own scale.
template <int Count> INLINE inline void add_scaled(float* totals, const float (&partial)[Count], float2 scales) {
    UNROLL
    for (int at = 0; at < Count; ++at) totals[at] = fmaf(partial[at], at / 2 % 2 ? scales.y : scales.x, totals[at]);
}
