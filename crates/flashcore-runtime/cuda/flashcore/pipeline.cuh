// Barriers, and the pipeline of shared-memory stages between a producer and its consumers (sm_90).
#pragma once
#include "flashcore/common.cuh"

// True in one lane of a converged warp.
inline bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <int Threads> inline void named_barrier_sync(int id) {
    asm volatile("bar.sync %0, %1;" :: "r"(id), "n"(Threads) : "memory");
}

template <int Threads> inline void named_barrier_arrive(int id) {
    asm volatile("bar.arrive %0, %1;" :: "r"(id), "n"(Threads) : "memory");
}

inline u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// The address of the same place in another block of the cluster.
inline u32 address_in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// Writes 16 bytes to another block of the cluster, and completes them on the barrier at `done` in that block.
inline void send_piece(u32 to, uint4 piece, u32 done) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 :: "r"(to), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(done) : "memory");
}

template <int Blocks> inline void sync_cluster() {
    if constexpr (Blocks == 1) {
        __syncthreads();
    } else {
        asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
    }
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Count> inline void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count));
}

template <int Count> inline void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count));
}

struct MBarrier {
    u32 address;

    void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory"); }

    void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
    }

    // Arrives at the barrier that lies at the same place in another block of the cluster.
    void arrive_in_block(u32 rank) const {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" :: "r"(address), "r"(rank) : "memory");
    }

#if FLASHCORE_CHECKED
    // A release kernel never traps, since that kills its caller's context. This one names the barrier that it hung at.
    void wait(u32 parity, const char* name, const char* state) const {
        constexpr i64 patience_ns = 10'000'000'000;
        const auto now = [] {
            i64 time;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
            return time;
        };
        u32 done = 0;
        for (const i64 start = now(); !done;) {
            if (now() - start > patience_ns) __assertfail(state, "pipeline.cuh", __LINE__, name, 1);
            asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
                         "selp.u32 %0, 1, 0, done; }" : "=r"(done) : "r"(address), "r"(parity) : "memory");
        }
        __syncwarp();
    }
#else
    // The loop is inside the asm so that the compiler sees no divergent branch.
    void wait(u32 parity, const char*, const char*) const {
        asm volatile("{ .reg .pred done;\nretry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra retry; }" :: "r"(address), "r"(parity) : "memory");
    }
#endif
};

// A warp's position in a pipeline of stages. The parity flips each time that it wraps around.
template <int Stages> struct PipelineState {
    u32 stage = 0;
    u32 parity = 0;

    void advance() {
        if constexpr (Stages == 2) {
            parity ^= stage;
            stage ^= 1;
            return;
        }
        const bool wraps = stage + 1 == Stages;
        stage = wraps ? 0 : stage + 1;
        parity ^= wraps;
    }
};

// A `full` barrier for each stage, which its copies complete, and an `empty` one, at which each consumer warp of
// each of the cluster's `Blocks` arrives.
template <int Stages, int Blocks = 1> struct Pipeline {
    static constexpr u32 barrier_bytes = 16 * Stages;
    u32 barriers;
    const char* name;

    MBarrier full(PipelineState<Stages> at) const { return {barriers + 8 * at.stage}; }

    MBarrier empty(PipelineState<Stages> at) const { return {barriers + 8 * (Stages + at.stage)}; }

    // Warps that fill a stage by hand each arrive once.
    void init(u32 consumer_warps, u32 filling_warps = 1) const {
        UNROLL
        for (u32 stage = 0; stage < Stages; ++stage) {
            full({stage}).init(filling_warps);
            empty({stage}).init(Blocks * consumer_warps);
        }
    }

    // Called by a whole warp. Once the stage is free, one lane calls `copy` with the stage and the barrier that
    // `bytes` of copies must complete. `at` moves on.
    template <class Copy> INLINE void fill(PipelineState<Stages>& at, u32 bytes, Copy copy) const {
        wait_empty(at);
        if (elect_one()) {
            full(at).arrive_expecting(bytes);
            copy(at.stage, full(at));
        }
        at.advance();
    }

    void wait_empty(PipelineState<Stages> at) const { empty(at).wait(at.parity ^ 1, name, "the stage is released"); }

    void wait_full(PipelineState<Stages> at) const { full(at).wait(at.parity, name, "the stage is filled"); }

    // Called by a whole warp, once its wgmma reads of the stage have been waited for. `at` moves on.
    void release(PipelineState<Stages>& at) const {
        if (lane_index() < Blocks) {
            Blocks == 1 ? empty(at).arrive() : empty(at).arrive_in_block(lane_index());
        }
        at.advance();
    }
};

// Follows the initialisation of barriers, by the thread that did it and before the block or cluster synchronises.
inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
}
