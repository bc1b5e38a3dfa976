// Warp matrix products and the copies that feed them (sm_80 and later).
#pragma once
#include "flashcore/shared_memory.cuh"

// d += a * b for a 16x8 tile and 32 bytes of k. `d` has the layout of a warp's part of a wgmma accumulator. E4M3 needs sm_89.
template <class T> inline void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define FLASHCORE_MMA(k, type)                                                                                \
    asm("mma.sync.aligned.m16n8" k ".row.col.f32." type "." type ".f32"                                       \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_same<T, f16>) {
        FLASHCORE_MMA("k16", "f16");
    } else if constexpr (is_same<T, bf16>) {
        FLASHCORE_MMA("k16", "bf16");
    } else {
        static_assert(is_same<T, e4m3>);
        FLASHCORE_MMA("k32", "e4m3");
    }
#undef FLASHCORE_MMA
}

// Four 8x8 matrices. Lane 8j + y gives the address of row y of matrix j.
inline void load_matrices(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

inline void load_matrices_transposed(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// Starts to copy the first `bytes` of a 16-byte piece, and zeroes the rest. With 0, `from` is not read.
inline void copy_piece(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}

inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `Pending` groups of copies.
template <int Pending> inline void wait_for_groups() {
    asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// Copies the first `count` of eight 16-bit elements and zeroes the rest. Only an aligned piece goes asynchronously.
template <bool Aligned, class T> inline void copy_elements(u32 to, const T* from, i64 stride, int count) {
    if constexpr (Aligned) {
        copy_piece(to, from, 2 * count);
    } else {
        u32 pairs[4] = {};
        UNROLL
        for (int at = 0; at < 8; ++at) {
            if (at < count) pairs[at / 2] |= u32(from[at * stride].bits) << at % 2 * 16;
        }
        store_shared_piece(to, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
}

// The address that this lane gives ldmatrix for 16 columns at `step`, in a tile of swizzled chunks of `Rows` rows.
// Moving along a swizzled row is an exclusive or.
template <int Rows> inline u32 fragment_address(u32 lane_address, int first_row, u32 step) {
    return (lane_address ^ step % 4 * 32) + (step / 4 * Rows + first_row) * 128;
}
