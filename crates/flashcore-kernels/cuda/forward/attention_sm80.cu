// Attention on mma.sync, for Ampere, Ada, GPUs newer than Hopper, and whatever TMA cannot address.
//
// All threads copy and all compute. V arrives during QK^T and the next K during PV, so one buffer of each is enough,
// and two blocks fit on an SM.
#include "attention/epilogue.cuh"
#include "flashcore/mma.cuh"

constexpr int tile_keys = Config::tile_keys, value_columns = Config::value_columns;
constexpr int warps = Config::threads / 32, row_groups = Config::tile_rows / 16 / warps;

// A tile lies in shared memory as swizzled chunks of 64 columns.
constexpr u32 head_columns = 16 * ceil_div(Config::head_dim, 16), head_chunks = ceil_div(head_columns, 64);
constexpr u32 keys_at = head_chunks * Config::tile_rows * 128, values_at = keys_at + head_chunks * tile_keys * 128;
static_assert(values_at + ceil_div(value_columns, 64) * tile_keys * 128 == Config::shared_bytes);
static_assert(sizeof(Params) == Config::params_bytes);

// Starts to copy a tile. Rows from `valid_rows` on and columns from `valid_columns` on become zeros.
template <int Rows, int Columns, class RowAt>
INLINE inline void copy_tile(u32 to, int valid_rows, int valid_columns, i64 column_stride, RowAt row_at) {
    constexpr int rows_per_pass = Config::threads / 8;
    static_assert(Rows % rows_per_pass == 0 && rows_per_pass % 8 == 0);
    const int piece = threadIdx.x % 8, first_row = threadIdx.x / 8;
    to += swizzled(first_row, piece);
#pragma unroll(Config::aligned ? Rows / rows_per_pass : 1)
    for (int pass = 0; pass < Rows / rows_per_pass; ++pass) {
        const int row = first_row + pass * rows_per_pass;
        const Element* from = row_at(row, row < valid_rows);
#pragma unroll(Config::aligned ? ceil_div(Columns, 64) : 1)
        for (int chunk = 0; chunk < ceil_div(Columns, 64); ++chunk) {
            const int column = 64 * chunk + 8 * piece;
            const int count = row < valid_rows ? max(0, min(8, valid_columns - column)) : 0;
            const u32 address = to + (chunk * Rows + pass * rows_per_pass) * 128;
            copy_elements<Config::aligned>(address, from + column * (Config::aligned ? 1 : column_stride),
                                           column_stride, count);
        }
    }
}

template <int Columns>
INLINE inline void copy_keys(u32 to, const Params& params, const Operand<const Element>& cache, const Tile& tile,
                             int first_key, int first_column, int columns) {
    const int valid_keys = tile.sequence.keys - first_key;
    const Element* first =
        Config::page_size ? nullptr : params.batch.key_row(cache, tile.sequence, tile.kv_head, first_key);
    copy_tile<tile_keys, Columns>(to, valid_keys, columns - first_column, cache.column_stride,
                                  [&](int row, bool valid) INLINE {
        const int key = first_key + (valid ? row : 0);
        const Element* from = Config::page_size ? params.batch.key_row(cache, tile.sequence, tile.kv_head, key)
                                                : first + row * cache.row_stride;
        return from + first_column * cache.column_stride;
    });
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    attention_sm80(const __grid_constant__ Params params) {
    const Tile tile = locate_tile(params, blockIdx.x);
    if (tile.is_empty()) return;
    const int lane = lane_index(), warp = warp_index(), first_row = 16 * row_groups * warp;
    const u32 base = shared_base();
    const u32 q_lane = base + swizzled(first_row + lane % 16, lane / 16);
    const u32 k_lane = base + keys_at + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const u32 v_lane = base + values_at + swizzled(lane % 16, lane / 16);

    float out[row_groups][value_columns / 2] = {};
    Softmax softmax[2] = {Softmax(params), Softmax(params)};
    KeyTiles keys(params, tile);
    bool more = keys.advance(params, tile);
    if (more) {
        const int rows = (tile.last_position() + 1 - tile.first_position) * Config::packed_heads;
        copy_tile<Config::tile_rows, head_columns>(base, rows, Config::head_dim, params.q.column_stride,
                                                   [&](int row, bool) {
            return params.q.row(tile.sequence.query_batch(), tile.head(row),
                                tile.sequence.query_start + tile.position(row));
        });
        copy_keys<head_columns>(base + keys_at, params, params.k, tile, keys.first_key(), 0, Config::head_dim);
    }
    NO_UNROLL
    while (more) {
        wait_for_copies();
        __syncthreads();
        copy_keys<value_columns>(base + values_at, params, params.v, tile, keys.first_key(), tile.slice * value_columns,
                                 Config::value_dim);
        float scores[row_groups][tile_keys / 2] = {};
        UNROLL
        for (int step = 0; step < head_columns / 16; ++step) {
            u32 q[row_groups][4], k[4];
            UNROLL
            for (int group = 0; group < row_groups; ++group) {
                load_matrices(q[group], fragment_address<Config::tile_rows>(q_lane, 16 * group, step));
                UNROLL
                for (int r = 0; r < 4; ++r) q[group][r] ^= Config::negative_scale ? 0x80008000 : 0;
            }
            UNROLL
            for (int key = 0; key < tile_keys; key += 16) {
                load_matrices(k, fragment_address<tile_keys>(k_lane, key, step));
                UNROLL
                for (int group = 0; group < row_groups; ++group) {
                    mma<Element>(scores[group] + key / 2, q[group], k[0], k[1]);
                    mma<Element>(scores[group] + key / 2 + 4, q[group], k[2], k[3]);
                }
            }
        }
        UNROLL
        for (int group = 0; group < row_groups; ++group)
            mask_scores(scores[group], params, tile, keys, first_row + 16 * group);

        wait_for_copies();
        __syncthreads();
        more = keys.advance(params, tile);
        if (more)
            copy_keys<head_columns>(base + keys_at, params, params.k, tile, keys.first_key(), 0, Config::head_dim);
        u32 weights[row_groups][tile_keys / 16][4];
        UNROLL
        for (int group = 0; group < row_groups; ++group) {
            softmax[group].absorb(scores[group]);
            softmax[group].rescale(out[group]);
            pack_weights(weights[group], scores[group]);
        }
        UNROLL
        for (int key = 0; key < tile_keys; key += 16) {
            UNROLL
            for (int step = 0; step < value_columns / 16; ++step) {
                u32 v[4];
                load_matrices_transposed(v, fragment_address<tile_keys>(v_lane, key, step));
                UNROLL
                for (int group = 0; group < row_groups; ++group) {
                    mma<Element>(out[group] + 8 * step, weights[group][key / 16], v[0], v[1]);
                    mma<Element>(out[group] + 8 * step + 4, weights[group][key / 16], v[2], v[3]);
                }
            }
        }
    }
    UNROLL
    for (int group = 0; group < row_groups; ++group) {
        float lse[2];
        softmax[group].finish(params, tile, first_row + 16 * group, lse);
        softmax[group].rescale(out[group]);
        // The warp's own rows of Q are no longer needed, and serve as its staging memory.
        store_rows(params, tile, first_row + 16 * group, out[group], lse, base + first_row * 128);
    }
}
