// The one warp that takes a block's work tiles, feeds their tiles by TMA, and tells the other warps what each step is.
#pragma once
#include "backward/sm90/shared.cuh"

template <int Chunks> INLINE inline void load_chunks(const TensorMap& map, u32 to, u32 chunk_bytes, MBarrier done, int row, int head, int batch) {
    UNROLL
    for (int chunk = 0; chunk < Chunks; ++chunk) map.load(to + chunk * chunk_bytes, done, 64 * chunk, row, head, batch);
}

class Producer {
    const Sm90Params& all;
    const Shared& shared;
    u32 tiles_handed = 0;
    u32 steps_fed = 0;
    PipelineState<1> key_at;

    INLINE void give_job(u32 number, Job job) const {
        const PipelineState<job_stages> at = after<job_stages>(number);
        shared.jobs.wait_empty(at);
        if (elect_one()) {
            shared.job(at.stage) = job;
            shared.jobs.full(at).arrive();
        }
    }

    INLINE void load_keys(const WorkTile& work_tile) {
        shared.keys.fill(key_at, Shared::queries_at, [&](u32, MBarrier done) INLINE {
            const int row = work_tile.sequence.key_start + work_tile.first_key();
            load_chunks<head_chunks>(all.k, shared.key(), key_chunk_bytes, done, row, work_tile.kv_head, work_tile.sequence.key_batch());
            load_chunks<value_chunks>(all.v, shared.value(), key_chunk_bytes, done, row, work_tile.kv_head, work_tile.sequence.key_batch());
        });
    }

    INLINE void feed_step(const WorkTile& work_tile, const Step& step) {
        const int row = work_tile.sequence.query_start + step.first_position;
        const int batch = work_tile.sequence.query_batch();
        const u32 record = step.record(all.common, work_tile);
        const PipelineState<query_stages> query_at = after<query_stages>(steps_fed);
        shared.queries.wait_empty(query_at);
        if (elect_one()) {
            const MBarrier done = shared.queries.full(query_at);
            shared.step(query_at.stage) = step;
            done.arrive_expecting(query_bytes + RowStats::bytes);
            load_chunks<head_chunks>(all.q, shared.query(query_at.stage), query_chunk_bytes, done, row, step.head, batch);
            load_bytes(shared.stats_address(query_at.stage), all.common.stats_of(record), RowStats::bytes, done);
        }
        PipelineState<Config::d_out_stages> d_out_at = after<Config::d_out_stages>(steps_fed);
        shared.d_outs.fill(d_out_at, d_out_bytes, [&](u32 stage, MBarrier done) INLINE {
            load_chunks<value_chunks>(all.d_out, shared.d_out(stage), query_chunk_bytes, done, row, step.head, batch);
        });
        give_job(steps_fed++, {record, step.dq_order});  // Spare wait: the sums of its last job left before these queries had room.
    }

    // The work tile stays where it is put until this warp comes round to its stage again, so it is read from there.
    INLINE void feed_work_tile(Handover& handover, MBarrier is_handed) {
        const WorkTile& work_tile = handover.work_tile;
        StepWalk walk;
        bool more = walk.has_next(all.common, work_tile);
        if (elect_one()) {
            handover.has_steps = more;
            is_handed.arrive();
        }
        // The first queries go before the keys, whose stage the last work tile holds for longer.
        NO_UNROLL
        for (bool is_first = true; more; is_first = false) {
            Step step = walk.take();
            more = walk.has_next(all.common, work_tile);
            if (!more) step.flags |= is_last_step;
            feed_step(work_tile, step);
            if (is_first) load_keys(work_tile);
        }
    }

  public:
    Producer(const Sm90Params& all, const Shared& shared) : all(all), shared(shared) {}

    INLINE void produce() {
        const WorkList& work_list = all.common.work_list;
        NO_UNROLL
        while (true) {
            const PipelineState<work_tile_stages> at = after<work_tile_stages>(tiles_handed++);
            shared.work_tiles.wait_empty(at);
            Handover& handover = shared.handover(at.stage);
            const u32 index = uniform(lane_index() == 0 ? atomicAdd(work_list.tile_counter, 1) : 0);
            const bool has_tile = index < *work_list.count;
            if (lane_index() < sizeof(WorkTile) / 4) {
                reinterpret_cast<int*>(&handover.work_tile)[lane_index()] = has_tile ? reinterpret_cast<const int*>(work_list.list + index)[lane_index()] : -1;
            }
            __syncwarp();
            if (!has_tile) {
                if (elect_one()) shared.work_tiles.full(at).arrive();
                break;
            }
            feed_work_tile(handover, shared.work_tiles.full(at));
        }
        for (u32 writer = 0; writer < writers; ++writer) give_job(steps_fed + writer, {Job::none, 0});
    }
};
