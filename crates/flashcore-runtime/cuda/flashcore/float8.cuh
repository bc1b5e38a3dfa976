// Conversions to and from the 8-bit types. Widening is exact, NaN included. Ada and later convert E4M3 in hardware.
#pragma once
#include "flashcore/common.cuh"

template <class T> constexpr bool is_8_bit = is_same<T, e4m3> || is_same<T, e5m2>;

// Each digit of `selectors` picks a byte of the eight. One from 8 up spreads that byte's top bit instead.
inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
    return picked;
}

// The two values of a pair that `pack` made.
template <class T> inline float2 unpack(u32 pair) { return {widen(T{u16(pair)}), widen(T{u16(pair >> 16)})}; }

// Two of a word's bytes as a pair of f16 or bf16, with no instruction for it: their bits go to the low end of the
// exponent's field, and a multiplication corrects the bias. The addend is a NaN for a NaN, and else zero.
template <class To, int First, int Second> inline u32 widen_e4m3_by_bits(u32 bytes) {
    const u32 with_signs = permute_bytes(bytes, 0, 0x8080 | First * 0x0011 | Second * 0x1100);
    const u32 nans = permute_bytes((bytes & 0x7f7f7f7f) + 0x01010101, 0, 0x8888 | First * 0x0011 | Second * 0x1100);
    u32 pair;
    if constexpr (is_same<To, f16>) {
        constexpr u32 two_to_the_8 = 0x5c005c00;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(with_signs << 7 & 0xbf80bf80), "r"(two_to_the_8), "r"(nans));
    } else {
        constexpr u32 two_to_the_120 = 0x7b807b80;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(with_signs << 4 & 0x87f087f0), "r"(two_to_the_120), "r"(nans));
    }
    return pair;
}

// Which of a word's four bytes make up its two pairs.
enum class Pairing { neighbours, crosswise };

// Four 8-bit values as two pairs of f16 or bf16.
template <class To, class From, Pairing Pairs = Pairing::neighbours> inline uint2 widen_four(u32 bytes) {
    constexpr int second = Pairs == Pairing::neighbours ? 1 : 2;
    constexpr int third = 3 - second;
    uint2 halves;
    if constexpr (is_same<From, e5m2>) {
        halves = {permute_bytes(bytes, 0, 0x0404 | second << 12), permute_bytes(bytes, 0, 0x3404 | third << 4)};
    } else if constexpr (__CUDA_ARCH__ >= 890) {
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
            "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
            : "=r"(halves.x), "=r"(halves.y) : "r"(Pairs == Pairing::neighbours ? bytes : permute_bytes(bytes, 0, 0x3120)));
    } else {
        return {widen_e4m3_by_bits<To, 0, second>(bytes), widen_e4m3_by_bits<To, third, 3>(bytes)};
    }
    if constexpr (is_same<To, f16>) return halves;
    const float2 low = unpack<f16>(halves.x);
    const float2 high = unpack<f16>(halves.y);
    return {pack<bf16>(low.x, low.y), pack<bf16>(high.x, high.y)};
}

inline float widen(e4m3 value) { return unpack<f16>(widen_four<f16, e4m3>(value.bits).x).x; }

inline float widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }

// As `Float8::narrow` on the host.
template <class T> inline u32 narrow_by_bits(float value) {
    constexpr bool is_e4m3 = is_same<T, e4m3>;
    constexpr u32 dropped_bits = is_e4m3 ? 20 : 21;
    constexpr u32 rebias = (127 - (is_e4m3 ? 7 : 15)) << 23;
    constexpr float least_normal = is_e4m3 ? 0x1p-6f : 0x1p-14f;
    constexpr float aligner = least_normal * (1 << dropped_bits);
    const float magnitude = fminf(fabsf(value), is_e4m3 ? 448.0f : 57344.0f);
    const u32 bits = __float_as_uint(magnitude);
    const u32 subnormal = __float_as_uint(__fadd_rn(magnitude, aligner)) - __float_as_uint(aligner);
    const u32 normal = (bits - rebias + (1 << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1)) >> dropped_bits;
    const u32 code = (magnitude < least_normal ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
    return value != value ? 0x7f : code;
}

// Four values rounded to an 8-bit type, the first in the low byte. Beyond the largest finite value they become that.
template <class T> inline u32 pack_four(float a, float b, float c, float d) {
    u32 bytes;
#define FLASHCORE_PACK_FOUR(type)                                                                             \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." type ".f32 low, %2, %1;\n"                                 \
        "cvt.rn.satfinite." type ".f32 high, %4, %3; mov.b32 %0, {low, high}; }"                              \
        : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d))
    if constexpr (__CUDA_ARCH__ < 890) {
        bytes = narrow_by_bits<T>(a) | narrow_by_bits<T>(b) << 8 | narrow_by_bits<T>(c) << 16 | narrow_by_bits<T>(d) << 24;
    } else if constexpr (is_same<T, e4m3>) {
        FLASHCORE_PACK_FOUR("e4m3x2");
    } else {
        FLASHCORE_PACK_FOUR("e5m2x2");
    }
#undef FLASHCORE_PACK_FOUR
    return bytes;
}
