// Warpgroup matrix products (sm_90a).
//
// Of a 64xN accumulator, register r of a thread holds row 16 * (warp % 4) + lane / 4 + 8 * (r / 2 % 2) and column
// 8 * (r / 4) + 2 * (lane % 4) + r % 2.
#pragma once
#include "flashcore/common.cuh"

// The axis along which an operand's elements are adjacent.
enum class Major { K, MN };

// Describes an operand in shared memory.
template <Major> struct Descriptor {
    u64 bits;

    // Hopper adds 64 uniform bits in one instruction. The compiler would split the sum, and set both words each time.
    Descriptor operator+(u32 bytes) const {
        u64 moved;
        asm("add.s64 %0, %1, %2;" : "=l"(moved) : "l"(bits), "l"(u64(bytes / 16)));
        return {moved};
    }

    Descriptor operator-(u32 bytes) const { return {bits - bytes / 16}; }
};

// A tile as TMA writes it, in swizzled rows of `RowBytes`. An MN-major operand wider than a row continues in further
// tiles, `tile_bytes` apart.
template <Major Axis, int RowBytes = 128> inline Descriptor<Axis> describe(u32 address, u32 tile_bytes = 16) {
    constexpr u64 swizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3, eight_rows = 8 * RowBytes;
    return {swizzle << 62 | eight_rows / 16 << 32 | (tile_bytes / 16 << 16 | (address & 0x3ffff) / 16)};
}

// `Wgmma<T, N>::issue<Sign>(d, a, b, accumulate)` starts d = Sign * a * b + (accumulate ? d : 0) for 32 bytes of k.
template <class T, int Columns> struct Wgmma;
#include "flashcore/wgmma_shapes.cuh"

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

// Keeps the compiler from moving work on these registers across a neighbouring fence or wait.
template <int Count> inline void pin(float (&registers)[Count]) {
    UNROLL
    for (int r = 0; r < Count; ++r) asm volatile("" : "+f"(registers[r]) :: "memory");
}

template <int Steps> inline void pin(u32 (&registers)[Steps][4]) {
    UNROLL
    for (int r = 0; r < 4 * Steps; ++r) asm volatile("" : "+r"(registers[r / 4][r % 4]) :: "memory");
}
