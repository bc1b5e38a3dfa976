// Gives gradients of zero to the rows of Q, K and V that are in no sequence, and of NaN to those of a sequence with a bad
// length. A thread looks at one row of each, and its warp fills those that need it. This comes after all other writes.
#include "backward/owners.cuh"
#include "backward/params.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"

// By the whole warp.
INLINE inline bool has_bad_sequence(const Batch& batch) {
    bool is_bad = false;
    NO_UNROLL
    for (int index = lane_index(); index < batch.sequences; index += 32) is_bad |= batch.sequence(index).is_bad();
    return __any_sync(all_lanes, is_bad);
}

// A thread's row of Q, or of K and V.
struct OwnRow {
    int batch, row;
    bool is_unowned, is_bad;

    template <bool IsPacked, class OwnerOf> INLINE static OwnRow find(const Batch& batch, u32 rows, u64 all_rows, OwnerOf owner_of) {
        const u32 index = blockIdx.x * Config::threads + threadIdx.x;
        OwnRow own{int(index / rows), int(index % rows)};
        if (index < all_rows) {
            const Owner owner = owner_of(own.batch, own.row);
            own.is_bad = owner.sequence.is_bad();
            own.is_unowned = owner.place < 0 || own.is_bad;
        }
        // A bad offset leaves it unknown which rows its sequence has.
        if (IsPacked && __any_sync(all_lanes, own.is_unowned)) own.is_bad = has_bad_sequence(batch);
        return own;
    }
};

template <int Columns> INLINE inline void fill_rows(const Params& params, const Operand<Element>& gradient, int heads, const OwnRow& own) {
    constexpr int piece = 16 / sizeof(Element);
    NO_UNROLL
    for (u32 lanes = __ballot_sync(all_lanes, own.is_unowned); lanes != 0; lanes &= lanes - 1) {
        const int lane = lowest_lane(lanes);
        Element* first = gradient.row(__shfl_sync(all_lanes, own.batch, lane), 0, __shfl_sync(all_lanes, own.row, lane));
        const bool is_bad = __shfl_sync(all_lanes, own.is_bad, lane);
        if (Columns % piece == 0 && params.gradients_are_aligned && !is_bad) {
            for (i64 at = lane_index() * piece; at < i64(heads) * Columns; at += 32 * piece) {
                store_global(first + at / Columns * gradient.plane_stride + at % Columns, uint4{0, 0, 0, 0});
            }
        } else {
            for (i64 at = lane_index(); at < i64(heads) * Columns; at += 32) {
                first[at / Columns * gradient.plane_stride + at % Columns * gradient.column_stride] = narrow<Element>(is_bad ? not_a_number() : 0.0f);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) clear_padding(const __grid_constant__ Params params) {
    pdl_wait();
    const Batch& batch = params.work.batch;
    if (batch.query_rows > 0) {
        const auto owner_of = [&](int batch_index, int row) INLINE { return owner_of_query(batch, batch_index, row); };
        const OwnRow own = OwnRow::find<Config::packed_queries>(batch, batch.query_rows, all_query_rows(batch), owner_of);
        fill_rows<Config::head_dim>(params, params.d_q, params.heads(), own);
    }
    if (batch.key_rows > 0) {
        const auto owner_of = [&](int batch_index, int row) INLINE { return owner_of_key(batch, batch_index, row); };
        const OwnRow own = OwnRow::find<Config::packed_keys>(batch, batch.key_rows, all_key_rows(batch), owner_of);
        const int kv_heads = params.work.heads_per_kv_head.divide(params.heads());
        fill_rows<Config::head_dim>(params, params.d_k, kv_heads, own);
        fill_rows<Config::value_dim>(params, params.d_v, kv_heads, own);
    }
}
