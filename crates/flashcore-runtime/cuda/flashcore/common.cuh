// Scalar types, conversions and warp helpers. Kernels include no toolkit header, and are compiled with
// -default-device, so every function here is a device function.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;

struct f16 {
    u16 bits;
};

struct bf16 {
    u16 bits;
};

// `float8.cuh` converts these two.
struct e4m3 {
    u8 bits;
};

struct e5m2 {
    u8 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// A constant as an argument, for lambdas that differ at compile time.
template <int Value> struct Constant {
    static constexpr int value = Value;
};

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INLINE __attribute__((always_inline))

constexpr u32 all_lanes = 0xffffffff;
constexpr float log2_e = 1.4426950408889634f;
constexpr float ln_2 = 0.6931471805599453f;

inline float infinity() { return __int_as_float(0x7f800000); }

constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

inline int lane_index() { return threadIdx.x % 32; }

// The shuffle shows ptxas that the value is the same in every lane, so that it can use uniform registers.
inline int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

inline int warp_index() { return uniform(threadIdx.x / 32); }

inline float widen(float value) { return value; }

inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

inline float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// Two values rounded to a 16-bit type, the first in the low half.
template <class T> inline u32 pack(float first, float second) {
    u32 pair;
    if constexpr (is_same<T, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

template <class T> inline T narrow(float value) {
    if constexpr (is_same<T, float>) {
        return value;
    } else {
        return T{u16(pack<T>(value, 0.0f))};
    }
}

inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Division of a number below 2^31 by one that the host knows, as a multiplication.
struct Divisor {
    u32 value;
    u32 multiplier;
    u32 shift;

    u32 divide(u32 number) const { return (__umulhi(number, multiplier) + number) >> shift; }

    // Returns the remainder, and leaves the quotient in `number`.
    u32 take(u32& number) const {
        const u32 quotient = divide(number), remainder = number - quotient * value;
        number = quotient;
        return remainder;
    }
};

// Vector stores to global memory. Written as assignments, the compiler may split them into words.
inline void store_global(void* to, u32 first, u32 second) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" :: "l"(to), "r"(first), "r"(second) : "memory");
}

inline void store_global(void* to, float first, float second) {
    store_global(to, __float_as_uint(first), __float_as_uint(second));
}

inline void store_global(void* to, float x, float y, float z, float w) {
    asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(to), "f"(x), "f"(y), "f"(z), "f"(w) : "memory");
}

inline void store_global(void* to, uint4 piece) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "l"(to), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w) : "memory");
}

inline void store_global(void* to, float4 values) {
    store_global(to, uint4{__float_as_uint(values.x), __float_as_uint(values.y), __float_as_uint(values.z), __float_as_uint(values.w)});
}
