// Gives gradients of zero to the rows of Q, K and V that are in no sequence. A thread looks at one row of each, and its
// warp clears those that need it.
#include "backward/owners.cuh"
#include "backward/params.cuh"
#include "flashcore/early_start.cuh"
#include "flashcore/warp.cuh"

static_assert(sizeof(Params) == Config::params_bytes);

template <int Columns>
INLINE inline void clear_rows(const Params& params, const Operand<Element>& gradient, int heads, bool is_padding, int batch, int row) {
    constexpr int piece = 16 / sizeof(Element);
    NO_UNROLL
    for (u32 lanes = __ballot_sync(all_lanes, is_padding); lanes != 0; lanes &= lanes - 1) {
        const int lane = lowest_lane(lanes);
        Element* first = gradient.row(__shfl_sync(all_lanes, batch, lane), 0, __shfl_sync(all_lanes, row, lane));
        if (Columns % piece == 0 && params.gradients_are_aligned) {
            for (i64 at = lane_index() * piece; at < i64(heads) * Columns; at += 32 * piece) {
                store_global(first + at / Columns * gradient.plane_stride + at % Columns, uint4{0, 0, 0, 0});
            }
        } else {
            for (i64 at = lane_index(); at < i64(heads) * Columns; at += 32) {
                first[at / Columns * gradient.plane_stride + at % Columns * gradient.column_stride] = Element{};
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) clear_padding(const __grid_constant__ Params params) {
    start_early();
    const Batch& batch = params.work.batch;
    const u32 index = blockIdx.x * Config::threads + threadIdx.x;
    if (queries_are_ragged && batch.query_rows > 0) {
        const int batch_index = index / batch.query_rows;
        const int row = index % batch.query_rows;
        const bool is_padding = index < all_query_rows(batch) && owner_of_query(batch, batch_index, row).place < 0;
        clear_rows<Config::head_dim>(params, params.d_q, params.heads(), is_padding, batch_index, row);
    }
    if ((keys_are_ragged || Config::key_skips) && batch.key_rows > 0) {
        const int batch_index = index / batch.key_rows;
        const int row = index % batch.key_rows;
        const bool is_padding = index < all_key_rows(batch) && owner_of_key(batch, batch_index, row).place < 0;
        const int kv_heads = params.work.heads_per_kv_head.divide(params.heads());
        clear_rows<Config::head_dim>(params, params.d_k, kv_heads, is_padding, batch_index, row);
        clear_rows<Config::value_dim>(params, params.d_v, kv_heads, is_padding, batch_index, row);
    }
}
