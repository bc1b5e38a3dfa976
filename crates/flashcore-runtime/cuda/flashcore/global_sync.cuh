// Semaphores in global memory by which blocks hand data to each other. A block may only wait for one that is running.
#pragma once
#include "flashcore/common.cuh"

// Waits until the semaphore has reached `count`. What those who raised it had written before is then visible.
inline void semaphore_wait(const u32* semaphore, u32 count) {
    u32 seen;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(semaphore) : "memory");
    } while (seen < count);
}

// Adds one, and publishes what this thread, and those that it has synchronised with, wrote before.
inline void semaphore_release(u32* semaphore) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(semaphore) : "memory"); }

// By a whole warp. True for the last of `warps` to get here, which then sees all that they wrote before.
inline bool is_last_to_arrive(u32* semaphore, u32 warps) {
    u32 earlier = 0;
    __syncwarp();
    if (lane_index() == 0) asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(semaphore) : "memory");
    __syncwarp();
    return uniform(earlier) + 1 == warps;
}

// A tagged semaphore counts in this many low bits, and has its tag above them. `semaphore.rs` draws the tag.
constexpr int tagged_count_bits = 10;

// The same for a semaphore that nothing has zeroed, which spares a launch or a memset. It needs no waiting.
//
// Each run draws a random tag of 54 bits, and a word without that tag counts as zero. Whoever finds such a word replaces it
// by the tag before it arrives. The last to arrive clears the word, so a graph can replay the launch with the same tag, and
// no workspace is left holding one. Other contents equal the tag by a chance of 2^-54.
inline bool is_last_to_arrive(u64* semaphore, u64 tag, u32 warps) {
    u64 word = 0;
    __syncwarp();  // Spare barrier: its callers have just passed a barrier of their own.
    if (lane_index() == 0) {
        // This trip to L2 overlaps the stores that the arrival has to wait for anyway.
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(semaphore) : "memory");
        // The exchange can only fail because another warp has just made it.
        if ((word ^ tag) >> tagged_count_bits != 0) atomicCAS(semaphore, word, tag);
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(word) : "l"(semaphore) : "memory");
        if (word + 1 == tag + warps) *semaphore = 0;
    }
    __syncwarp();
    return uniform(word + 1 == tag + warps);
}

// For what another block wrote during this launch, and no other thread of this block will read.
inline float4 load_from_l2(const float* from) {
    float4 four;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "l"(from) : "memory");
    return four;
}

inline void add_four(float* sums, float4 four) {
    sums[0] += four.x;
    sums[1] += four.y;
    sums[2] += four.z;
    sums[3] += four.w;
}
