// Scales and rounds the f32 sums of dQ. A block takes one record.
#include "backward/params.cuh"
#include "flashcore/pdl.cuh"

constexpr int items = Sums::column_groups * Config::tile_rows;

// The column among 16 of a lane's value `at`. In each store of 16 bytes, two lanes together write a whole sector.
inline int own_column(int half, int at) { return is_same<Element, float> ? 4 * half + at / 4 * 8 + at % 4 : 8 * half + at; }

INLINE inline void store_columns(const Params& params, Element* row, int first_column, int half, const float (&values)[8]) {
    if (Config::head_dim % 8 == 0 && params.gradients_are_aligned) {
        UNROLL
        for (int at = 0; at < 8; at += 16 / sizeof(Element)) {
            const int column = first_column + own_column(half, at);
            const auto pair = [&](int first) { return pack<Element>(values[first], values[first + 1]); };
            if (column >= Config::head_dim) return;
            if constexpr (is_same<Element, float>) {
                store_global(row + column, values[at], values[at + 1], values[at + 2], values[at + 3]);
            } else {
                store_global(row + column, uint4{pair(0), pair(2), pair(4), pair(6)});
            }
        }
        return;
    }
    UNROLL
    for (int at = 0; at < 8; ++at) {
        const int column = first_column + own_column(half, at);
        if (column < Config::head_dim) row[column * params.d_q.column_stride] = narrow<Element>(values[at]);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads) finish_queries(const __grid_constant__ Params params) {
    pdl_wait();
    // The sums that were added to last are still in L2.
    u32 slot = gridDim.x - 1 - blockIdx.x;
    const int head = params.work.head_groups.take(slot);
    const u32 accumulator = params.record(head, slot) * params.accumulators;
    // The first key tile stores where the others add, so the sums of rows that see no key were never written.
    const bool has_sums = params.dq_semaphores[accumulator] > 0;
    const bool has_second_sums = params.accumulators > 1 && params.dq_semaphores[accumulator + 1] > 0;
    const Tile tile = params.work.tile_at(slot, head);
    const float factor = params.key_factor();

    // An item is 8 columns of two rows: half of what eight lanes of the tensor cores' layout hold between them. The next
    // lane has the other half, so that together they read and write whole sectors.
    NO_UNROLL
    for (int item = threadIdx.x; item < items; item += Config::threads) {
        const int half = item % 2;
        const int pair = item / 2 % 4;
        const int column_group = item / 8 % Sums::column_groups;
        const int row_group = item / 8 / Sums::column_groups;
        const int row = 8 * row_group + 2 * pair;
        if (!tile.has_row(row)) continue;
        float values[2][8];
        UNROLL
        for (int at = 0; at < 8; ++at) {
            const u32 column = own_column(half, at);
            const float* from = params.sums_of(accumulator) + Sums::place(column_group, row_group, 4 * (column % 8) + pair) + 2 * (column / 8);
            const float2 two = has_sums ? *reinterpret_cast<const float2*>(from) : float2{};
            const float2 second = has_second_sums ? *reinterpret_cast<const float2*>(from + Sums::count) : float2{};
            values[0][at] = (two.x + second.x) * factor;
            values[1][at] = (two.y + second.y) * factor;
        }
        UNROLL
        for (int which = 0; which < 2; ++which) {
            if (!tile.has_row(row + which)) continue;
            Element* to = query_row(params.d_q, tile.sequence, head, tile.position(row + which));
            store_columns(params, to, 16 * column_group, half, values[which]);
        }
    }
}
