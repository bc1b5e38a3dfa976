// The plain backward pass, in f32 arithmetic with no tensor cores and no shared memory. Its equations are those of
// `backward_sm80.cu`. A warp computes one row of dQ, one row of dK and dV, or one entry of d_mask, a score at a time.
#include "backward/owners.cuh"
#include "backward/pair.cuh"
#include "backward/table_sums.cuh"

// One row, spread over a warp.
template <int Columns> struct Row {
    static constexpr int count = ceil_div(Columns, 32);
    float values[count] = {};

    INLINE void add(float factor, const Element* row, i64 stride) {
        UNROLL
        for (int at = 0; at < count; ++at) values[at] += factor * widen(row[min(32 * at + lane_index(), Columns - 1) * stride]);
    }

    INLINE void store(Element* row, i64 stride, float factor) const {
        UNROLL
        for (int at = 0; at < count; ++at) {
            if (32 * at + lane_index() < Columns) row[(32 * at + lane_index()) * stride] = narrow<Element>(values[at] * factor);
        }
    }
};

INLINE inline void query_gradient(const Params& params, int batch, int head, int row) {
    const auto [sequence, position] = owner_of_query(params.work.batch, batch, row);
    const Window& window = params.work.window;
    const int kv_head = params.work.heads_per_kv_head.divide(head);
    Row<Config::head_dim> d_q;
    TableSums<Precision::exact> table_sums;
    NO_UNROLL
    for (int key = window.first_key(sequence, position); position >= 0 && key < window.end_key(sequence, position); ++key) {
        const Pair pair = Pair::of(params, sequence, head, position, key);
        if (!pair.logit.is_hidden) d_q.add(pair.d_score, key_row(params.k, sequence, kv_head, key), params.k.column_stride);
        if (lane_index() == 0) table_sums.add(params, {sequence.index, head, position, sequence.mask_column(key)}, pair.logit.before_rule, pair.d_logit);
    }
    table_sums.flush(params);
    d_q.store(params.d_q.row(batch, head, row), params.d_q.column_stride, params.key_factor());
}

INLINE inline void key_gradients(const Params& params, int batch, int kv_head, int row) {
    const auto [sequence, key] = owner_of_key(params.work.batch, batch, row);
    const Window& window = params.work.window;
    const int group = params.work.heads_per_kv_head.value;
    Row<Config::head_dim> d_k;
    Row<Config::value_dim> d_v;
    NO_UNROLL
    for (int head = kv_head * group; key >= 0 && head < (kv_head + 1) * group; ++head) {
        NO_UNROLL
        for (int position = window.first_query(sequence, key); position < window.end_query(sequence, key); ++position) {
            const Pair pair = Pair::of(params, sequence, head, position, key);
            if (pair.logit.is_hidden) continue;
            d_k.add(pair.d_score, query_row(params.q, sequence, head, position), params.q.column_stride);
            d_v.add(pair.kept_weight, query_row(params.d_out, sequence, head, position), params.d_out.column_stride);
        }
    }
    d_k.store(params.d_k.row(batch, kv_head, row), params.d_k.column_stride, params.key_factor());
    d_v.store(params.d_v.row(batch, kv_head, row), params.d_v.column_stride, params.value_factor());
}

INLINE inline void mask_entry_gradient(const Params& params, const int (&entry)[4]) {
    // An axis of 1 stands for all that it is broadcast to.
    const auto along = [&](int axis, int first, int end) {
        return Steps{first, end}.within(params.mask_shape[axis] == 1 ? Steps{first, end} : Steps{entry[axis], entry[axis] + 1});
    };
    const Window& window = params.work.window;
    const Steps sequences = along(0, 0, params.work.batch.sequences);
    const Steps heads = along(1, 0, params.heads());
    float sum = 0.0f;
    for (int index = sequences.first; index < sequences.end; ++index) {
        const Sequence sequence = params.work.batch.sequence(index);
        if (sequence.is_bad()) sum = not_a_number();
        const int skipped = sequence.mask_column(0);
        const Steps positions = along(2, 0, sequence.queries);
        for (int head = heads.first; head < heads.end; ++head) {
            for (int position = positions.first; position < positions.end; ++position) {
                const Steps columns = along(3, skipped + window.first_key(sequence, position), skipped + window.end_key(sequence, position));
                NO_UNROLL
                for (int column = columns.first; column < columns.end; ++column) {
                    sum += Pair::of(params, sequence, head, position, column - skipped).d_logit;
                }
            }
        }
    }
    if (lane_index() == 0) *params.d_mask.at(entry[0], entry[1], entry[2], entry[3]) = sum * params.value_factor();
}

// Returns the remainder, and leaves the quotient in `number`.
inline int take(u64& number, int divisor) {
    const int remainder = number % divisor;
    number /= divisor;
    return remainder;
}

extern "C" __global__ void __launch_bounds__(Config::threads) backward_portable(const __grid_constant__ Params params) {
    const Batch& batch = params.work.batch;
    const int kv_heads = params.work.heads_per_kv_head.divide(params.heads());
    u64 item = u64(blockIdx.x) * (Config::threads / 32) + warp_index();
    if (item < all_query_rows(batch) * params.heads()) {
        const int row = take(item, batch.query_rows);
        const int head = take(item, params.heads());
        query_gradient(params, item, head, row);
        return;
    }
    item -= all_query_rows(batch) * params.heads();
    if (item < all_key_rows(batch) * kv_heads) {
        const int row = take(item, batch.key_rows);
        const int kv_head = take(item, kv_heads);
        key_gradients(params, item, kv_head, row);
        return;
    }
    item -= all_key_rows(batch) * kv_heads;
    if (!Config::additive_mask || !params.d_mask.data) return;
    int entry[4];
    UNROLL
    for (int axis = 3; axis >= 0; --axis) entry[axis] = take(item, params.mask_shape[axis]);
    if (item == 0) mask_entry_gradient(params, entry);
}
