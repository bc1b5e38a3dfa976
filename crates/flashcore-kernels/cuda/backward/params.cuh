// What every kernel of the backward pass is told at run time. `backward/gpu/params.rs` has the same layout.
//
// Queries are cut into row tiles. Each head of each row tile has a record in the workspace: the statistics of its rows,
// the f32 sums of its dQ, and a semaphore that counts the key tiles which have added to those. In a small call of few heads
// it has two such accumulators, which the key tiles take in turn, because one could not admit them fast enough.
#pragma once
#include "attention/rules.cuh"
#include "backward/fixed_point.cuh"
#include "backward/work_tile.cuh"

using Element = Config::Element;

// A record's statistics lie in planes, with a value for each row.
struct RowStats {
    // Whether a mask, a rule or ALiBi may move all of a row's scores far from 0.
    static constexpr bool has_row_max = has_bias || Config::alibi;
    // With a bias it is mostly the log-sum-exp, which may be so large that it would overflow in base 2. With ALiBi alone
    // it is mostly 0, and only the steps that need it subtract it.
    static constexpr bool row_max_is_finite = has_bias || has_row_max && Config::exact;

    // A weight is exp(logit - row maximum - log_sum), and the tuned kernels keep `log_sum` in base 2. It is +inf for a row with
    // no weights.
    static constexpr int log_sum = 0;
    // d_out . out - d_lse, times dropout's kept share.
    static constexpr int delta = 1;
    static constexpr int row_max = 2;
    // Delta without the rounding of `out`. The tuned kernels are done with the first before they need this.
    static constexpr int exact_delta = Config::exact ? row_max + has_row_max : delta;
    static constexpr int dropout_word = row_max + has_row_max + Config::exact;
    static constexpr int sink_gradient = dropout_word + Config::dropout;

    static constexpr u32 count = (sink_gradient + Config::sinks) * Config::tile_rows;
    static constexpr u32 bytes = 4 * count;
    static constexpr float log_unit = Config::exact ? 1.0f : log2_e;

    // The four rows that a thread of a fragment has in each 16 lie together, so that one load fetches them.
    static constexpr int place(int plane, int row) {
        return plane * Config::tile_rows + row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2;
    }
};
static_assert(RowStats::bytes == Config::stats_bytes);

// A record's sums are dQ^T as tensor cores leave it: for each 16 columns and each 8 rows, four values of each lane.
struct Sums {
    static constexpr int column_groups = ceil_div(Config::head_dim, 16);
    static constexpr u32 group_count = 16 * Config::tile_rows;
    static constexpr u32 count = column_groups * group_count;

    static constexpr u32 place(int column_group, int row_group, int lane) {
        return column_group * group_count + 128 * row_group + 4 * lane;
    }
};

// One step's addition to dQ: its accumulator, and how many add to that before it.
struct alignas(8) Addition {
    u32 accumulator, order;
};

struct Params {
    Operand<const Element> q, k, v, out, d_out;
    // The second is null if lse has no gradient.
    Operand<const float> lse, d_lse;
    Operand<Element> d_q, d_k, d_v;
    // These are null if they are not wanted.
    Operand<float> d_mask, d_sinks;
    // The extents of d_mask. It sums over an axis of 1.
    int mask_shape[4];
    // Whether all rows of out and d_out, and of the three gradients, are contiguous and start at multiples of 16 bytes.
    u32 outputs_are_aligned, gradients_are_aligned;
    Scoring scoring;
    Work work;
    WorkList work_list;
    float* stats;
    float* sums;
    u32* dq_semaphores;
    // Of each record: 1 or 2.
    u32 accumulators;
    // For each record, a byte from each warp of `prepare_rows.cu`: whether one of its rows has a coarse log-sum-exp.
    u64* coarse_marks;
    u64* all_table_sums;
    FixedPoint table_sums[max_tables];

    int heads() const { return work.head_groups.value; }

    u32 record(int head, u32 slot) const { return head * work.total_row_tiles.value + slot; }

    u32 record(const Sequence& sequence, int head, int position) const {
        return record(head, work.row_tile_offset(sequence.index, sequence.query_start) + position / Config::tile_rows);
    }

    float* stats_of(u32 record) const { return stats + u64(record) * RowStats::count; }

    // That of the key tile which has `dq_order` others before it.
    Addition addition(u32 record, u32 dq_order) const {
        const u32 has_two = accumulators - 1;
        return {(record << has_two) + (dq_order & has_two), dq_order >> has_two};
    }

    float* sums_of(u32 accumulator) const { return sums + u64(accumulator) * Sums::count; }

    // Scores' gradients leave out these factors, which go into the results at the end.
    float value_factor() const { return Config::dropout ? scoring.dropout.gain : 1.0f; }

    float key_factor() const { return value_factor() * (Config::negative_scale ? -scoring.scale : scoring.scale); }
};

template <class T> inline T* query_row(const Operand<T>& tensor, const Sequence& sequence, int head, int position) {
    return tensor.row(sequence.query_batch(), head, sequence.query_start + position);
}

template <class T> inline T* key_row(const Operand<T>& tensor, const Sequence& sequence, int head, int key) {
    return tensor.row(sequence.key_batch(), head, sequence.key_start + key);
}
