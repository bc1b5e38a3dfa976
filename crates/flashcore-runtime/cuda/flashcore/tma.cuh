// Copies of four-axis boxes by the tensor memory accelerator (sm_90). Coordinates are innermost first.
#pragma once
#include "flashcore/pipeline.cuh"

// How soon a line leaves L2. These are the values that `createpolicy` gives.
enum class Eviction : u64 { normal = 0x10ull << 56, first = 0x12full << 52, last = 0x14full << 52 };

struct alignas(128) TensorMap {
    u8 opaque[128];

    void prefetch() const { asm volatile("prefetch.tensormap [%0];" :: "l"(this) : "memory"); }

    // Writes the box, and completes its bytes, at the same places in each of `Blocks` blocks of the cluster.
    template <int Blocks = 1>
    void load(u32 to, MBarrier done, int x, int y, int z, int w, Eviction eviction = Eviction::normal) const {
        if constexpr (Blocks == 1) {
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                         " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
                         :: "r"(to), "l"(this), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "l"(u64(eviction))
                         : "memory");
        } else {
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;"
                         :: "r"(to), "l"(this), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w),
                            "h"(u16((1 << Blocks) - 1)), "l"(u64(eviction)) : "memory");
        }
    }

    // Each store is a group of its own.
    void store(u32 from, int x, int y, int z, int w) const {
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];\n"
                     "cp.async.bulk.commit_group;" :: "l"(this), "r"(from), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
    }
};

// Waits until all but this thread's newest `Pending` stores have read their shared memory.
template <int Pending> inline void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory");
}

// Waits until all of this thread's stores have been written.
inline void finish_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's ordinary accesses to global memory with its copies by TMA.
inline void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Copies of contiguous bytes. Their number and both addresses are multiples of 16, and each store is a group of its own.
inline void load_bytes(u32 to, const void* from, u32 bytes, MBarrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(done.address) : "memory");
}

inline void store_bytes(void* to, u32 from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;" :: "l"(to), "r"(from), "r"(bytes) : "memory");
}

inline void add_floats(float* to, u32 from, u32 bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;" :: "l"(to), "r"(from), "r"(bytes) : "memory");
}
