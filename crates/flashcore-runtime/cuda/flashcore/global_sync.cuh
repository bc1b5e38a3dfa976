// Counters in global memory by which blocks hand data to each other. A block may only wait for one that is running.
#pragma once
#include "flashcore/common.cuh"

// Waits until the counter has reached `count`. What those who raised it had written before is then visible.
inline void semaphore_wait(const u32* counter, u32 count) {
    u32 seen;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    } while (seen < count);
}

// Adds one, and publishes what this thread, and those that it has synchronised with, wrote before.
inline void semaphore_release(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory"); }

// By a whole warp. True for the last of `warps` to get here, which then sees all that they wrote before.
inline bool is_last_to_arrive(u32* counter, u32 warps) {
    u32 earlier = 0;
    __syncwarp();
    if (lane_index() == 0) asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
    __syncwarp();
    return uniform(earlier) + 1 == warps;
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
