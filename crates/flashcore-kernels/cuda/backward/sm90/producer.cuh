// The one warp that takes a block's units, feeds their tiles by TMA, and tells the other warps what each step is.
#pragma once
#include "backward/sm90/shared.cuh"

template <int Chunks> INLINE inline void load_chunks(const TensorMap& map, u32 to, u32 chunk_bytes, MBarrier done, int row, int head, int batch) {
    UNROLL
    for (int chunk = 0; chunk < Chunks; ++chunk) map.load(to + chunk * chunk_bytes, done, 64 * chunk, row, head, batch);
}

class Producer {
    const Sm90Params& all;
    const Shared& shared;
    u32 units_handed = 0;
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

    INLINE void load_keys(const Unit& unit) {
        shared.keys.fill(key_at, Shared::queries_at, [&](u32, MBarrier done) INLINE {
            const int row = unit.sequence.key_start + unit.first_key();
            load_chunks<head_chunks>(all.k, shared.key(), key_chunk_bytes, done, row, unit.kv_head, unit.sequence.key_batch());
            load_chunks<value_chunks>(all.v, shared.value(), key_chunk_bytes, done, row, unit.kv_head, unit.sequence.key_batch());
        });
    }

    INLINE void feed_step(const Unit& unit, const Step& step) {
        const int row = unit.sequence.query_start + step.first_position;
        const int batch = unit.sequence.query_batch();
        const u32 record = step.record(all.common, unit);
        const PipelineState<query_stages> query_at = after<query_stages>(steps_fed);
        shared.queries.wait_empty(query_at);
        if (elect_one()) {
            const MBarrier done = shared.queries.full(query_at);
            shared.step(query_at.stage) = step;
            done.arrive_expecting(query_bytes + Facts::bytes);
            load_chunks<head_chunks>(all.q, shared.query(query_at.stage), query_chunk_bytes, done, row, step.head, batch);
            load_bytes(shared.facts_address(query_at.stage), all.common.facts_of(record), Facts::bytes, done);
        }
        PipelineState<Config::d_out_stages> d_out_at = after<Config::d_out_stages>(steps_fed);
        shared.d_outs.fill(d_out_at, d_out_bytes, [&](u32 stage, MBarrier done) INLINE {
            load_chunks<value_chunks>(all.d_out, shared.d_out(stage), query_chunk_bytes, done, row, step.head, batch);
        });
        give_job(steps_fed++, {record, step.turn});  // Spare wait: the sums of its last job left before these queries had room.
    }

    // The unit stays where it is put until this warp comes round to its stage again, so it is read from there.
    INLINE void feed_unit(UnitHandover& handover, MBarrier is_handed) {
        const Unit& unit = handover.unit;
        StepWalk walk;
        bool more = walk.has_next(all.common, unit);
        if (elect_one()) {
            handover.has_steps = more;
            is_handed.arrive();
        }
        // The first queries go before the keys, whose stage the last unit holds for longer.
        NO_UNROLL
        for (bool is_first = true; more; is_first = false) {
            Step step = walk.take();
            more = walk.has_next(all.common, unit);
            if (!more) step.flags |= is_last_step;
            feed_step(unit, step);
            if (is_first) load_keys(unit);
        }
    }

  public:
    Producer(const Sm90Params& all, const Shared& shared) : all(all), shared(shared) {}

    INLINE void produce() {
        const Units& units = all.common.units;
        NO_UNROLL
        while (true) {
            const PipelineState<unit_stages> at = after<unit_stages>(units_handed++);
            shared.units.wait_empty(at);
            UnitHandover& handover = shared.handover(at.stage);
            const u32 ticket = uniform(lane_index() == 0 ? atomicAdd(units.tickets, 1) : 0);
            const bool has_unit = ticket < *units.count;
            if (lane_index() < sizeof(Unit) / 4) {
                reinterpret_cast<int*>(&handover.unit)[lane_index()] = has_unit ? reinterpret_cast<const int*>(units.list + ticket)[lane_index()] : -1;
            }
            __syncwarp();
            if (!has_unit) {
                if (elect_one()) shared.units.full(at).arrive();
                break;
            }
            feed_unit(handover, shared.units.full(at));
        }
        for (u32 writer = 0; writer < writers; ++writer) give_job(steps_fed + writer, {Job::none, 0});
    }
};
