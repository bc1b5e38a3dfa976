// Attention on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address.
//
// All threads copy and all compute. V arrives during QK^T and the next K during PV, so one buffer of each is enough,
// and two blocks fit on an SM. Values of 8 bits are widened once, where they land.
#include "flashcore/pdl.cuh"
#include "forward/dropper.cuh"
#include "forward/padding.cuh"
#include "forward/row_tile.cuh"
#include "forward/softmax.cuh"
#include "forward/tile_loop.cuh"

constexpr int tile_keys = Config::tile_keys, value_columns = Config::value_columns;
constexpr int warps = Config::threads / 32, row_groups = Config::tile_rows / 16 / warps;

// A tile lies in shared memory as swizzled chunks of 64 columns.
constexpr u32 head_columns = 16 * ceil_div(Config::head_dim, 16), head_chunks = ceil_div(head_columns, 64);
constexpr u32 keys_at = head_chunks * Config::tile_rows * 128, values_at = keys_at + head_chunks * tile_keys * 128;
constexpr u32 scheduler_at = values_at + ceil_div(value_columns, 64) * tile_keys * 128;
static_assert(scheduler_at + scheduler_bytes == Config::shared_bytes);

// As `copy_elements`, for a piece that is not aligned and has to be widened.
template <class Factor, class Stored> INLINE inline void copy_and_widen(u32 to, const Stored* from, i64 stride, int count) {
    u32 words[2] = {};
    UNROLL
    for (int at = 0; at < 8; ++at) {
        if (at < count) words[at / 4] |= u32(from[at * stride].bits) << at % 4 * 8;
    }
    store_widened<Factor, Stored>(to, words[0], words[1]);
}

// As `copy_tile`, with eight lanes for a row of a chunk.
template <class Factor, int Rows, int Columns, class RowAt>
INLINE inline void copy_in_eights(u32 to, KeyRange valid_rows, int valid_columns, i64 column_stride, RowAt row_at) {
    constexpr int rows_per_pass = Config::threads / 8;
    static_assert(Rows % rows_per_pass == 0 && rows_per_pass % 8 == 0);
    const int piece = threadIdx.x % 8, first_row = threadIdx.x / 8;
    to += swizzled(first_row, piece);
#pragma unroll(Config::aligned ? Rows / rows_per_pass : 1)
    for (int pass = 0; pass < Rows / rows_per_pass; ++pass) {
        const int row = first_row + pass * rows_per_pass;
        const auto* from = row_at(row, valid_rows.has(row));
#pragma unroll(Config::aligned ? ceil_div(Columns, 64) : 1)
        for (int chunk = 0; chunk < ceil_div(Columns, 64); ++chunk) {
            const int column = 64 * chunk + 8 * piece;
            const int count = valid_rows.has(row) ? max(0, min(8, valid_columns - column)) : 0;
            const u32 address = to + (chunk * Rows + pass * rows_per_pass) * 128;
            const auto* first = from + column * (Config::aligned ? 1 : column_stride);
            if constexpr (sizeof(*first) == 1) {
                copy_and_widen<Factor>(address, first, column_stride, count);
            } else {
                copy_elements<Config::aligned>(address, first, column_stride, count);
            }
        }
    }
}

// Starts to copy a tile. Rows outside `valid_rows` and columns from `valid_columns` on become zeros.
template <class Stored, class Factor, int Rows, int Columns, class RowAt>
INLINE inline void copy_tile(u32 to, KeyRange valid_rows, int valid_columns, i64 column_stride, RowAt row_at) {
    if constexpr (is_8_bit<Stored> && Config::aligned) {
        const int warp = threadIdx.x / 32;
        RowTile<Stored, Factor, Rows, Columns, warps>::start_copy(to, warp, valid_columns, [&](int, int row_of_warp) INLINE {
            const int row = warp * (Rows / warps) + row_of_warp;
            const Stored* from = row_at(row, valid_rows.has(row));
            return valid_rows.has(row) ? from : nullptr;
        });
    } else {
        copy_in_eights<Factor, Rows, Columns>(to, valid_rows, valid_columns, column_stride, row_at);
    }
}

// Follows the wait for this thread's copies.
template <class Stored, class Factor, int Rows, int Columns> INLINE inline void widen_tile(u32 at) {
    if constexpr (Config::aligned) RowTile<Stored, Factor, Rows, Columns, warps>::widen_own_pieces(at, threadIdx.x / 32);
}

template <class Factor, int Columns>
INLINE inline void copy_keys(u32 to, const Params& params, const Operand<const CacheElement>& cache, const Tile& tile,
                             int first_key, int first_column, int columns) {
    const Batch& batch = params.work.batch;
    const CacheElement* first = is_paged ? nullptr : batch.key_row(cache, tile.sequence, tile.kv_head, first_key);
    const auto row_at = [&](int row, bool is_valid) INLINE {
        const int key = first_key + (is_valid ? row : 0);
        const CacheElement* from = is_paged ? batch.key_row(cache, tile.sequence, tile.kv_head, key) : first + row * cache.row_stride;
        return from + first_column * cache.column_stride;
    };
    const KeyRange valid_keys = params.work.window.keys_seen(tile.sequence).from(first_key);
    copy_tile<CacheElement, Factor, tile_keys, Columns>(to, valid_keys, columns - first_column, cache.column_stride, row_at);
}

INLINE inline void copy_queries(u32 to, const Params& params, const Tile& tile) {
    const auto row_at = [&](int row, bool) {
        return params.q.row(tile.sequence.query_batch(), tile.head(row), tile.sequence.query_start + tile.position(row));
    };
    copy_tile<QueryElement, KeyFactor, Config::tile_rows, head_columns>(to, {0, tile.rows()}, Config::head_dim, params.q.column_stride, row_at);
}

// `q_lane` and `k_lane` are the addresses that this lane gives ldmatrix for the first fragment of each.
INLINE inline void multiply_queries_by_keys(Scores (&scores)[row_groups], u32 q_lane, u32 k_lane) {
    constexpr u32 sign_bits = Config::negative_scale ? 0x80008000 : 0;
    UNROLL
    for (int step = 0; step < head_columns / 16; ++step) {
        u32 q[row_groups][4];
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            load_matrices(q[group], fragment_address<Config::tile_rows>(q_lane, 16 * group, step));
            UNROLL
            for (int r = 0; r < 4; ++r) q[group][r] ^= sign_bits;
        }
        UNROLL
        for (int key = 0; key < tile_keys; key += 16) {
            u32 k[4];
            load_matrices(k, fragment_address<tile_keys>(k_lane, key, step));
            UNROLL
            for (int group = 0; group < row_groups; ++group) {
                mma<KeyFactor>(scores[group].values + key / 2, q[group], k[0], k[1]);
                mma<KeyFactor>(scores[group].values + key / 2 + 4, q[group], k[2], k[3]);
            }
        }
    }
}

INLINE inline void add_weighted_values(Output (&out)[row_groups], const u32 (&weights)[row_groups][tile_keys / 16][4], u32 v_lane) {
    UNROLL
    for (int key = 0; key < tile_keys; key += 16) {
        UNROLL
        for (int step = 0; step < value_columns / 16; ++step) {
            u32 v[4];
            load_matrices_transposed(v, fragment_address<tile_keys>(v_lane, key, step));
            UNROLL
            for (int group = 0; group < row_groups; ++group) {
                mma<ValueFactor>(out[group].values + 8 * step, weights[group][key / 16], v[0], v[1]);
                mma<ValueFactor>(out[group].values + 8 * step + 4, weights[group][key / 16], v[2], v[3]);
            }
        }
    }
}

INLINE inline void compute_tile(const Params& params, const Tile& tile) {
    const int lane = lane_index();
    const int first_row = 16 * row_groups * warp_index();
    const u32 base = shared_base();
    const u32 q_lane = base + swizzled(first_row + lane % 16, lane / 16);
    const u32 k_lane = base + keys_at + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const u32 v_lane = base + values_at + swizzled(lane % 16, lane / 16);

    Output out[row_groups] = {};
    Softmax softmax[2] = {Softmax(params.scoring, tile, first_row), Softmax(params.scoring, tile, first_row + 16)};
    const Dropper droppers[2] = {{params.scoring, tile, first_row}, {params.scoring, tile, first_row + 16}};
    KeyTiles keys(params.work, tile);
    const KeyRange seen = params.work.window.keys_seen(tile.sequence);
    const KeyRange read = {max(tile.steps.first * tile_keys, seen.first), min(tile.steps.end * tile_keys, seen.end)};
    const bool is_sound = !tile.sequence.is_bad() && params.work.batch.expect_pages(tile.sequence, read.first, read.end);
    bool more = is_sound && keys.advance(params.work, tile);
    if (more) {
        copy_queries(base, params, tile);
        copy_keys<KeyFactor, head_columns>(base + keys_at, params, params.k, tile, keys.first_key(), 0, Config::head_dim);
        if (is_8_bit<QueryElement>) wait_for_copies();
        widen_tile<QueryElement, KeyFactor, Config::tile_rows, head_columns>(base);
    }
    NO_UNROLL
    while (more) {
        wait_for_copies();
        widen_tile<CacheElement, KeyFactor, tile_keys, head_columns>(base + keys_at);
        __syncthreads();
        copy_keys<ValueFactor, value_columns>(base + values_at, params, params.v, tile, keys.first_key(),
                                              tile.slice * value_columns, Config::value_dim);
        Scores scores[row_groups] = {};
        multiply_queries_by_keys(scores, q_lane, k_lane);
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            softmax[group].orient(scores[group]);
            apply_rules(scores[group], params, tile, keys, first_row + 16 * group);
        }

        wait_for_copies();
        widen_tile<CacheElement, ValueFactor, tile_keys, value_columns>(base + values_at);
        __syncthreads();
        const int first_key = keys.first_key();
        more = keys.advance(params.work, tile);
        if (more) copy_keys<KeyFactor, head_columns>(base + keys_at, params, params.k, tile, keys.first_key(), 0, Config::head_dim);
        u32 weights[row_groups][tile_keys / 16][4];
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            softmax[group].update(scores[group]);
            droppers[group].drop(scores[group], params.scoring, tile, first_key);
            softmax[group].rescale(out[group]);
            scores[group].round_into<ValueFactor>(weights[group]);
        }
        add_weighted_values(out, weights, v_lane);
    }
    UNROLL
    for (int group = 0; group < row_groups; ++group) {
        float lse[2];
        softmax[group].finish(params.scoring, tile, first_row + 16 * group, lse);
        softmax[group].rescale(out[group]);
        if (!is_sound) spoil_rows(out[group], lse);
        // The warp's own rows of Q are no longer needed, and serve as its staging memory.
        store_rows(params, tile, first_row + 16 * group, out[group], lse, base + first_row * 128);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_sm80(const __grid_constant__ Params params) {
    pdl_wait();
    fill_padding(params, warp_index(), warps);
    for_each_tile(params, scheduler_at, [&](const Tile& tile) INLINE { compute_tile(params, tile); });
}
