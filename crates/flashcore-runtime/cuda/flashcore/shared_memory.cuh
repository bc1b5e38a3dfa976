// Shared memory by its 32-bit addresses, which is how the tensor-core and copy instructions take it.
#pragma once
#include "flashcore/common.cuh"

// Swizzled tiles repeat every 1024 bytes. A kernel with no static shared memory starts at such a multiple.
extern __shared__ __align__(1024) u8 dynamic_shared[];

inline u32 shared_base() { return u32(__cvta_generic_to_shared(dynamic_shared)); }

// For ordinary loads and stores, `offset` bytes from the base.
template <class T> inline T* shared_array(u32 offset) { return reinterpret_cast<T*>(dynamic_shared + offset); }

// The offset of a 16-byte piece in a tile of 128-byte rows, under the 128-byte swizzle.
inline u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }

// A thread's first piece of a swizzled tile that threads go through together. Its others follow at 16 bytes for each thread.
inline u32 own_piece() { return swizzled(threadIdx.x / 8, threadIdx.x % 8); }

// Four 8x8 matrices of 16-bit values. Lane 8j + y gives the address of row y of matrix j (sm_90).
inline void store_matrices(u32 address, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Writes 16x16 rounded values from an accumulator's layout to columns 16 * step and up of a swizzled tile.
inline void store_square(u32 tile, int step, const u32 (&pairs)[4]) {
    const int lane = lane_index();
#if __CUDA_ARCH__ >= 900
    store_matrices(tile + swizzled(lane % 16, 2 * step + lane / 16), pairs);
#else
    UNROLL
    for (int r = 0; r < 4; ++r) {
        const u32 address = tile + swizzled(lane / 4 + 8 * (r % 2), 2 * step + r / 2) + 4 * (lane % 4);
        asm volatile("st.shared.b32 [%0], %1;" :: "r"(address), "r"(pairs[r]) : "memory");
    }
#endif
}

// As `store_square`, with the accumulator's rows as the tile's columns (sm_90).
inline void store_square_transposed(u32 tile, int step, const u32 (&pairs)[4]) {
    const int lane = lane_index();
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(tile + swizzled(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2)), "r"(pairs[0]), "r"(pairs[1]),
                    "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

inline void store_shared_four(u32 address, const float* four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

inline void load_shared_four(float* four, u32 address) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3]) : "r"(address) : "memory");
}

inline float2 load_shared_two(u32 address) {
    float2 two;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(two.x), "=f"(two.y) : "r"(address) : "memory");
    return two;
}

inline void store_shared(u32 address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" :: "r"(address), "f"(first), "f"(second) : "memory");
}

inline void store_shared_words(u32 address, u32 first, u32 second) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" :: "r"(address), "r"(first), "r"(second) : "memory");
}

inline void store_shared_piece(u32 address, uint4 piece) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w) : "memory");
}

inline uint4 load_shared_piece(u32 address) {
    uint4 piece;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w) : "r"(address) : "memory");
    return piece;
}

constexpr u32 line_staging_bytes = 16 * 128;

// Writes one 128-byte chunk of each of a warp's 16 accumulator rows, rounded to T, as a swizzled tile of that size.
template <class T, int Count> inline void stage_rows(u32 tile, const float (&rows)[Count], int chunk) {
    if constexpr (sizeof(T) == 2) {
        UNROLL
        for (int step = 0; step < 4 && 32 * chunk + 8 * step < Count; ++step) {
            const float* x = rows + 32 * chunk + 8 * step;
            store_square(tile, step,
                         {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])});
        }
    } else {
        const int lane = lane_index();
        const bool odd_row = lane / 4 % 2;
        UNROLL
        for (int at = 0; at < 16; at += 2) {
            // Odd rows take their columns in another order, or they would share banks with the even rows.
            const float *own = rows + 16 * chunk + at, *other = rows + 16 * chunk + (at ^ 8);
            const u32 piece = 2 * (at / 4 ^ 2 * odd_row) + lane % 4 / 2;
            store_shared(tile + swizzled(lane / 4 + 4 * (at % 4), piece) + 8 * (lane % 2), odd_row ? other[0] : own[0],
                         odd_row ? other[1] : own[1]);
        }
    }
}
