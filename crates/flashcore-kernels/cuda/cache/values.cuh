// Reads and writes a few neighbouring values as f32, in a type that is known only at run time. That costs a kernel which
// memory bounds nothing, and lets one compilation serve every mix of types.
#pragma once
#include "flashcore/float8.cuh"

// Numbered as in `append/gpu.rs`.
enum class Type : u32 { f16, bf16, f32, e4m3, e5m2 };

// Calls `visit` with `data` as a pointer to its type.
template <class Visit> INLINE inline void with_type(Type type, void* data, Visit visit) {
    if (type == Type::f16) return visit(static_cast<f16*>(data));
    if (type == Type::bf16) return visit(static_cast<bf16*>(data));
    if (type == Type::f32) return visit(static_cast<float*>(data));
    if (type == Type::e4m3) return visit(static_cast<e4m3*>(data));
    visit(static_cast<e5m2*>(data));
}

// One value, or eight at a multiple of their size or of 16 bytes.
template <int Count> struct Values {
    float each[Count];

    INLINE static Values read(Type type, void* data, i64 offset) {
        Values values;
        with_type(type, data, [&](auto* first) INLINE { values.read_from(first + offset); });
        return values;
    }

    INLINE void write(Type type, void* data, i64 offset) const {
        with_type(type, data, [&](auto* first) INLINE { write_to(first + offset); });
    }

  private:
    INLINE void set_pair(int at, float2 pair) {
        each[2 * at] = pair.x;
        each[2 * at + 1] = pair.y;
    }

    template <class T> INLINE void read_from(const T* from) {
        if constexpr (Count == 1) {
            each[0] = widen(*from);
        } else if constexpr (is_8_bit<T>) {
            const uint2 words = *reinterpret_cast<const uint2*>(from);
            UNROLL
            for (int word = 0; word < 2; ++word) {
                const uint2 pairs = widen_four<f16, T>(word == 0 ? words.x : words.y);
                set_pair(2 * word, unpack<f16>(pairs.x));
                set_pair(2 * word + 1, unpack<f16>(pairs.y));
            }
        } else if constexpr (is_same<T, float>) {
            const float4 low = reinterpret_cast<const float4*>(from)[0];
            const float4 high = reinterpret_cast<const float4*>(from)[1];
            *this = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        } else {
            const uint4 words = *reinterpret_cast<const uint4*>(from);
            const u32 pairs[4] = {words.x, words.y, words.z, words.w};
            UNROLL
            for (int at = 0; at < 4; ++at) set_pair(at, unpack<T>(pairs[at]));
        }
    }

    template <class T> INLINE void write_to(T* to) const {
        const float* x = each;
        if constexpr (Count == 1 && is_8_bit<T>) {
            to->bits = pack_four<T>(x[0], 0.0f, 0.0f, 0.0f);
        } else if constexpr (Count == 1) {
            *to = narrow<T>(x[0]);
        } else if constexpr (is_8_bit<T>) {
            store_global(to, pack_four<T>(x[0], x[1], x[2], x[3]), pack_four<T>(x[4], x[5], x[6], x[7]));
        } else if constexpr (is_same<T, float>) {
            store_global(to, float4{x[0], x[1], x[2], x[3]});
            store_global(to + 4, float4{x[4], x[5], x[6], x[7]});
        } else {
            store_global(to, uint4{pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])});
        }
    }
};
