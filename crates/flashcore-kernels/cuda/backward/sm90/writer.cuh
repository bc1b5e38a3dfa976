// A thread that adds every other step's dQ to its record, once the record's semaphore says that the earlier key tiles have.
#pragma once
#include "backward/sm90/shared.cuh"
#include "flashcore/global_sync.cuh"

INLINE inline void write_sums(const Params& params, const Shared& shared, u32 writer) {
    u32 rounds_written = 0;
    NO_UNROLL
    for (u32 number = writer;; number += writers) {
        const PipelineState<job_stages> at = after<job_stages>(number);
        shared.jobs.wait_full(at);
        const Job job = shared.job(at.stage);
        if (job.record == Job::none) return;
        shared.jobs.empty(at).arrive();
        const auto [accumulator, order] = params.addition(job.record, job.dq_order);

        // The wait for the semaphore starts steps before the sums are there, so it mostly costs nothing.
        if (order > 0) semaphore_wait(params.dq_semaphores + accumulator, order);
        fence_async_global();
        UNROLL
        for (u32 first_group = 0; first_group < Sums::column_groups; first_group += column_groups_in_round) {
            float* to = params.sums_of(accumulator) + first_group * Sums::group_count;
            const u32 bytes = min(column_groups_in_round, Sums::column_groups - first_group) * Sums::group_count * 4;
            shared.sums_are_full(writer).wait(rounds_written++ % 2, "sums of dQ", "the consumers have staged them");
            // The first key tile stores, so that nothing has to zero the sums.
            if (order == 0) {
                store_bytes(to, shared.sums(writer), bytes);
            } else {
                add_floats(to, shared.sums(writer), bytes);
            }
            wait_for_stores<0>();
            shared.sums_are_empty(writer).arrive();
        }
        finish_stores();
        fence_async_global();
        semaphore_release(params.dq_semaphores + accumulator);
    }
}
