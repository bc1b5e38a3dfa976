// Shared memory by its 32-bit addresses, which is how the tensor-core and copy instructions take it.
#pragma once
#include "flashcore/common.cuh"

// Swizzled tiles repeat every 1024 bytes. A kernel with no static shared memory starts at such a multiple.
inline u32 shared_base() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return u32(__cvta_generic_to_shared(dynamic_shared));
}

// The offset of a 16-byte piece in a tile of 128-byte rows, under the 128-byte swizzle.
inline u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }

// Four 8x8 matrices from an accumulator's layout. Lane 8j + y gives the address of row y of matrix j.
inline void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

inline void store_shared(u32 address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" :: "r"(address), "f"(first), "f"(second) : "memory");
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

// Writes columns 64 * chunk and up of a warp's 16 accumulator rows, rounded to T, as a swizzled tile of 2 KiB.
template <class T, int Count> inline void stage_rows(u32 tile, const float (&rows)[Count], int chunk) {
    const int lane = lane_index();
    UNROLL
    for (int step = 0; step < 4 && 32 * chunk + 8 * step < Count; ++step) {
        const float* x = rows + 32 * chunk + 8 * step;
        store_matrices(tile + swizzled(lane % 16, 2 * step + lane / 16), pack<T>(x[0], x[1]), pack<T>(x[2], x[3]),
                       pack<T>(x[4], x[5]), pack<T>(x[6], x[7]));
    }
}
