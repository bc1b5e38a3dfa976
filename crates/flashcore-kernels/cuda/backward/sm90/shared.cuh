// What the warps of Hopper's backward pass share: its parameter, and the layout of shared memory.
#pragma once
#include "backward/steps.cuh"
#include "flashcore/shared_memory.cuh"
#include "flashcore/tma.cuh"

constexpr int tile_rows = Config::tile_rows;
constexpr int tile_keys = Config::tile_keys;
constexpr int consumer_threads = 32 * summing_warps;
// With 128 keys each consumer has half of them. Wider heads leave room for 64, and one consumer has dV and the other dK.
constexpr bool divides_roles = tile_keys == 64;

// A tile lies in shared memory as chunks of 64 columns, the width of the swizzle.
constexpr u32 head_chunks = ceil_div(Config::head_dim, 64);
constexpr u32 value_chunks = ceil_div(Config::value_dim, 64);
constexpr u32 query_chunk_bytes = tile_rows * 128;
constexpr u32 key_chunk_bytes = tile_keys * 128;
constexpr u32 query_bytes = head_chunks * query_chunk_bytes;
constexpr u32 d_out_bytes = value_chunks * query_chunk_bytes;

// A step's dQ leaves in rounds of two chunks.
constexpr u32 rounds = ceil_div(head_chunks, 2);
constexpr u32 column_groups_in_round = 8;
// The writers take alternate steps, so each has two steps' time for its trips to L2.
constexpr int writers = 2;
// Where there is room, each writer has its own buffer, and the consumers go on for a second step while one waits.
constexpr int sum_stages = Config::sum_stages;
static_assert(sum_stages == 1 || (sum_stages == writers && rounds == 1));
constexpr int job_stages = 2 * writers;
constexpr int work_tile_stages = 2;
constexpr int query_stages = 2;

struct Handover {
    // A sequence of -1 ends the block's work.
    WorkTile work_tile;
    alignas(16) u32 has_steps;
};

// A record for a writer to add to.
struct alignas(8) Job {
    static constexpr u32 none = ~0u;
    u32 record, dq_order;
};

struct Sm90Params {
    TensorMap q, k, v, d_out;
    Params common;
};

// The place in a pipeline after `count` uses of it.
template <int Stages> inline PipelineState<Stages> after(u32 count) { return {count % Stages, count / Stages % 2}; }

struct Shared {
    // A stage of dS also serves the warps as staging memory for dK and dV, as the factors do if roles are divided.
    static constexpr u32 staging_bytes = summing_warps * line_staging_bytes;
    static constexpr u32 gradient_bytes = tile_keys / 64 * query_chunk_bytes;
    static constexpr u32 exchange_bytes = divides_roles ? 2 * query_chunk_bytes : gradient_bytes;
    static constexpr u32 spare_bytes = exchange_bytes > staging_bytes ? exchange_bytes : staging_bytes;

    static constexpr u32 values_at = head_chunks * key_chunk_bytes;
    static constexpr u32 queries_at = values_at + value_chunks * key_chunk_bytes;
    static constexpr u32 d_outs_at = queries_at + query_stages * query_bytes;
    static constexpr u32 gradients_at = d_outs_at + Config::d_out_stages * d_out_bytes;
    static constexpr u32 factors_at = gradients_at + (divides_roles ? gradient_bytes : spare_bytes);
    static constexpr u32 sums_at = factors_at + spare_bytes;
    static constexpr u32 sum_bytes = (head_chunks > 1 ? 4 : 2) * query_chunk_bytes;
    static constexpr u32 stats_at = sums_at + sum_stages * sum_bytes;
    static constexpr u32 steps_at = stats_at + query_stages * RowStats::bytes;
    static constexpr u32 handovers_at = steps_at + query_stages * sizeof(Step);
    static constexpr u32 jobs_at = handovers_at + work_tile_stages * sizeof(Handover);
    static constexpr u32 barriers_at = jobs_at + job_stages * sizeof(Job);
    static_assert(barriers_at + 16 * (work_tile_stages + 1 + query_stages + Config::d_out_stages + job_stages + writers) == Config::shared_bytes);

    u32 base = shared_base();
    Pipeline<work_tile_stages> work_tiles{base + barriers_at, "pipeline of work tiles"};
    Pipeline<1> keys{work_tiles.barriers + work_tiles.barrier_bytes, "pipeline of keys and values"};
    Pipeline<query_stages> queries{keys.barriers + keys.barrier_bytes, "pipeline of queries"};
    Pipeline<Config::d_out_stages> d_outs{queries.barriers + queries.barrier_bytes, "pipeline of d_out"};
    Pipeline<job_stages> jobs{d_outs.barriers + d_outs.barrier_bytes, "pipeline of jobs"};

    // The consumers tell a step's writer that its buffer of sums is full, and the writer tells them when it is empty.
    MBarrier sums_are_full(u32 writer) const { return {jobs.barriers + jobs.barrier_bytes + 8 * writer}; }

    MBarrier sums_are_empty(u32 step) const { return sums_are_full(writers + step % sum_stages); }

    // By one thread, before the block synchronises.
    void init_barriers() const {
        work_tiles.init(summing_warps);
        keys.init(summing_warps);
        queries.init(summing_warps);
        d_outs.init(summing_warps);
        jobs.init(1);
        for (u32 writer = 0; writer < writers; ++writer) sums_are_full(writer).init(summing_warps);
        for (u32 stage = 0; stage < sum_stages; ++stage) sums_are_empty(stage).init(1);
        publish_barriers();
    }

    u32 key() const { return base; }

    u32 value() const { return base + values_at; }

    u32 query(u32 stage) const { return base + queries_at + stage * query_bytes; }

    u32 d_out(u32 stage) const { return base + d_outs_at + stage * d_out_bytes; }

    // dS, as a row of each 64 keys for each query. Unless roles are divided, steps alternate between the two stages.
    u32 gradients(u32 step) const { return base + gradients_at + (divides_roles ? 0 : step % 2 * spare_bytes); }

    u32 factors() const { return base + factors_at; }

    // For the end of a work tile, when the block has taken `steps` steps.
    u32 staging(u32 steps, int warp) const { return (divides_roles ? factors() : gradients(steps)) + warp * line_staging_bytes; }

    u32 sums(u32 step) const { return base + sums_at + step % sum_stages * sum_bytes; }

    u32 stats_address(u32 stage) const { return base + stats_at + stage * RowStats::bytes; }

    const float* stats(u32 stage) const { return shared_array<float>(stats_at) + stage * RowStats::count; }

    Step& step(u32 stage) const { return shared_array<Step>(steps_at)[stage]; }

    Handover& handover(u32 stage) const { return shared_array<Handover>(handovers_at)[stage]; }

    Job& job(u32 stage) const { return shared_array<Job>(jobs_at)[stage]; }
};
