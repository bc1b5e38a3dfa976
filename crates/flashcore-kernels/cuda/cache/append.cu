// All that a step does before attention, in one launch: it rotates new queries and keys, divides by the scales of 8-bit
// types, and writes the keys and values at the end of their sequences. A block takes one token of one of the tensors.
#include "attention/branchless.cuh"
#include "attention/scales.cuh"
#include "attention/sequence.cuh"
#include "cache/values.cuh"
#include "flashcore/pdl.cuh"

// A tensor of any type, with strides in elements.
struct Tensor {
    void* data;
    i64 batch_stride, head_stride, row_stride, column_stride;
    Type dtype;

    i64 offset(int batch, int head, int row) const { return batch * batch_stride + head * head_stride + row * row_stride; }
};

struct Rotary {
    Tensor cos, sin;
    // Null if a token's position is its key's.
    Operand<const int> positions;
    int rows, pairs, first_column;
    u32 is_interleaved, queries_share_position;
};

enum Role : u32 { keys, values, queries };

// One tensor's way to its place.
struct Transfer {
    Tensor from, to;
    Scale scale;
    Role role;
    int rows, heads, columns;
    // Whether a thread can take eight columns at a time.
    u32 is_in_eights;
};

struct AppendParams {
    Transfer transfers[3];
    Rotary rotary;
    Batch batch;
    // Null if the batch's lengths already count the new keys.
    int* new_lens;
    // The rows of the longest transfer.
    Divisor rows;
};

// What turns `Count` columns: each becomes itself times `cos`, plus its partner times `sin`.
template <int Count> struct Turn {
    Values<Count> cos, sin;
    // From a column to its partner, if that is among other columns.
    int distance;
    bool is_due;

    INLINE Turn(const Rotary& rotary, Role role, int position, int column) {
        const int place = column - rotary.first_column;
        is_due = role != values && u32(place) < 2 * rotary.pairs;
        if (!is_due) return;
        const bool is_second = rotary.is_interleaved ? place % 2 : place >= rotary.pairs;
        distance = (rotary.is_interleaved ? 1 : rotary.pairs) * (is_second ? -1 : 1);
        const auto read_row = [&](const Tensor& table, Values<Count>& into) INLINE {
            with_type(table.dtype, table.data, [&](auto* first) INLINE {
                UNROLL
                for (int at = 0; at < Count; ++at) {
                    const int pair = rotary.is_interleaved ? (place + at) / 2 : place + at - (is_second ? rotary.pairs : 0);
                    into.each[at] = widen(first[position * table.row_stride + pair * table.column_stride]);
                }
            });
        };
        read_row(rotary.cos, cos);
        read_row(rotary.sin, sin);
        UNROLL
        for (int at = 0; at < Count; ++at) {
            const bool is_first = rotary.is_interleaved ? (place + at) % 2 == 0 : !is_second;
            sin.each[at] = is_first ? -sin.each[at] : sin.each[at];
        }
    }

    // `own` was read at `offset`.
    INLINE void apply(Values<Count>& own, const Tensor& from, i64 offset) const {
        if (!is_due) return;
        Values<Count> partners;
        if (Count > 1 && distance == 1) {
            UNROLL
            for (int at = 0; at < Count; ++at) partners.each[at] = own.each[(at ^ 1) % Count];
        } else {
            partners = Values<Count>::read(from.dtype, from.data, offset + distance * from.column_stride);
        }
        UNROLL
        for (int at = 0; at < Count; ++at) own.each[at] = fmaf(own.each[at], cos.each[at], __fmul_rn(partners.each[at], sin.each[at]));
    }
};

// As exact as a division wherever an 8-bit type can tell, with no branch on a value.
inline float divide(float value, float scale, float inverse) {
    const float estimate = value * inverse;
    return select(fabsf(estimate) < infinity(), fmaf(fmaf(-estimate, scale, value), inverse, estimate), estimate);
}

// A thread keeps to its columns and goes through the heads, so it reads their angles once.
template <int Count>
INLINE inline void transfer_token(const Transfer& transfer, const Rotary& rotary, int sequence, int position, i64 from, i64 to) {
    const u32 pieces = transfer.columns / Count;
    const u32 heads_at_once = max(1u, Config::threads / pieces);
    NO_UNROLL
    for (u32 slot = threadIdx.x; slot < pieces * min(heads_at_once, transfer.heads); slot += Config::threads) {
        const int column = slot % pieces * Count;
        const Turn<Count> turn(rotary, transfer.role, position, column);
#pragma unroll 2
        for (int head = slot / pieces; head < transfer.heads; head += heads_at_once) {
            const i64 offset = from + head * transfer.from.head_stride + column * transfer.from.column_stride;
            auto own = Values<Count>::read(transfer.from.dtype, transfer.from.data, offset);
            turn.apply(own, transfer.from, offset);
            if (transfer.scale.data) {
                const float scale = transfer.scale.of(sequence, head);
                const float inverse = reciprocal(scale);
                UNROLL
                for (int at = 0; at < Count; ++at) own.each[at] = divide(own.each[at], scale, inverse);
            }
            own.write(transfer.to.dtype, transfer.to.data, to + head * transfer.to.head_stride + column * transfer.to.column_stride);
        }
    }
}

// Where a key lies in the cache, or -1 if its page does not.
INLINE inline i64 offset_in_cache(const Batch& batch, const Tensor& cache, const Sequence& sequence, u32 key) {
    if constexpr (!is_paged) return cache.offset(sequence.key_batch(), 0, sequence.key_start + key);
    const int page = batch.page(sequence, key);
    return batch.expect(batch.has_page(page), sequence.index, Culprit::page_table) ? cache.offset(page, 0, key % page_keys) : -1;
}

// A sequence with its new keys counted, or with -1 keys if a length is bad or it is not in use.
INLINE inline Sequence after_append(const AppendParams& params, int index) {
    const Batch& batch = params.batch;
    Sequence sequence = batch.sequence(index);
    if (params.new_lens) sequence.keys += sequence.queries;
    if constexpr (is_paged) {
        const bool has_no_keys = sequence.keys == 0 && sequence.queries > 0 && batch.max_keys > 0;
        if (has_no_keys && batch.page(sequence, 0) == -1) {
            sequence.keys = -1;
            return sequence;
        }
    }
    const bool fits = sequence.queries <= sequence.keys && sequence.keys <= batch.max_keys;
    if (sequence.is_bad() || !batch.expect(fits, index, Culprit::kv_lens)) sequence.keys = -1;
    return sequence;
}

// Attention knows nothing of a bad position, so NaN in the query makes its result NaN.
INLINE inline void poison_query(const Transfer& transfer, i64 to) {
    const Values<1> poison{not_a_number()};
    NO_UNROLL
    for (u32 at = threadIdx.x; at < transfer.heads * transfer.columns; at += Config::threads) {
        const i64 offset = at / transfer.columns * transfer.to.head_stride + at % transfer.columns * transfer.to.column_stride;
        poison.write(transfer.to.dtype, transfer.to.data, to + offset);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) append(const __grid_constant__ AppendParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    const Rotary& rotary = params.rotary;
    const Transfer& transfer = params.transfers[blockIdx.y];
    if (params.new_lens && blockIdx.y == 0) {
        NO_UNROLL
        for (i64 index = i64(blockIdx.x) * Config::threads + threadIdx.x; index < batch.sequences; index += i64(gridDim.x) * Config::threads) {
            params.new_lens[index] = after_append(params, index).keys;
        }
    }

    u32 query_batch = blockIdx.x;
    const int row = params.rows.take(query_batch);
    const auto first_row = [](int, int start) { return start; };
    const Sequence sequence = after_append(params, Config::packed_queries ? batch.search(row, first_row) : query_batch);
    const int token = row - sequence.query_start;
    if (token < 0 || token >= (Config::packed_queries ? sequence.queries : transfer.rows)) return;

    const int first_new_key = sequence.keys - sequence.queries;
    int position = first_new_key + (transfer.role == queries && rotary.queries_share_position ? 0 : token);
    if (rotary.positions.data) position = *rotary.positions.row(query_batch, 0, row);
    if (sequence.keys < 0 || (rotary.pairs > 0 && !batch.expect(u32(position) < rotary.rows, sequence.index, Culprit::rotary))) {
        if (transfer.role == queries) poison_query(transfer, transfer.to.offset(query_batch, 0, row));
        return;
    }

    const i64 from = transfer.from.offset(query_batch, 0, row);
    const i64 to = transfer.role == queries ? transfer.to.offset(query_batch, 0, row)
                                            : offset_in_cache(batch, transfer.to, sequence, first_new_key + token);
    if (to < 0) return;
    if (transfer.is_in_eights) {
        transfer_token<8>(transfer, rotary, sequence.index, position, from, to);
    } else {
        transfer_token<1>(transfer, rotary, sequence.index, position, from, to);
    }
}
