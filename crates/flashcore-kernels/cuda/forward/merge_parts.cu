// Merges the parts of the tiles that the stream has cut. There is a block for each place, and the blocks of a tile's
// parts each merge as much of it, so no block reads more than about one part's worth.
#include "attention/branchless.cuh"
#include "flashcore/pdl.cuh"
#include "forward/results.cuh"
#include "schedule/work.cuh"

struct MergePartsParams {
    StreamK stream_k;
    Results results;
};

// A piece is four neighbouring values of a row.
constexpr u32 pieces_in_row = Config::value_columns / 4;
// Up to this many lanes share the parts of a piece. The warp's other lanes then still write a whole sector together.
constexpr u32 most_lanes_for_piece = 8;

// The weighted sum of some parts of one piece. One part's `lse` of NaN makes all of it NaN.
struct Sum {
    float row_max = -infinity();
    float weight = 0.0f;
    float values[4] = {};

    INLINE void add(const Sum& other) {
        const float top = fmaxf(row_max, other.row_max);
        const float base = select(top == -infinity(), 0.0f, top);
        const float own_factor = expf(row_max - base);
        const float other_factor = expf(other.row_max - base);
        row_max = top;
        weight = weight * own_factor + other.weight * other_factor;
        UNROLL
        for (int at = 0; at < 4; ++at) values[at] = values[at] * own_factor + other.values[at] * other_factor;
    }

    INLINE Sum of_lane(u32 distance) const {
        const auto swap = [&](auto value) { return __shfl_xor_sync(all_lanes, value, distance); };
        return {swap(row_max), swap(weight), {swap(values[0]), swap(values[1]), swap(values[2]), swap(values[3])}};
    }
};

INLINE inline Sum read_part(const StreamK& stream_k, u32 place, u32 piece) {
    const float lse = stream_k.lse[place * stream_k.split_rows + piece / pieces_in_row];
    const float4 values = reinterpret_cast<const float4*>(stream_k.values)[place * stream_k.split_rows * pieces_in_row + piece];
    return {lse, 1.0f, {values.x, values.y, values.z, values.w}};
}

INLINE inline void write_piece(const Results& results, const Part& part, u32 piece, const Sum& sum) {
    const u32 row = piece / pieces_in_row;
    const int head = part.first_head + row % Config::packed_heads;
    const int position = part.first_row + row / Config::packed_heads;
    const int column = part.slice * Config::value_columns + 4 * (piece % pieces_in_row);
    const bool is_empty = sum.weight == 0.0f;
    const float inverse = reciprocal(sum.weight);
    float values[4];
    UNROLL
    for (int at = 0; at < 4; ++at) values[at] = select(is_empty, 0.0f, sum.values[at] * inverse);
    const float lse = select(is_empty, -infinity(), sum.row_max + log_of_weights(sum.weight));
    if (results.lse.data && column == 0) *results.lse.row(part.batch, head, position) = lse;
    store_four(results, results.out.row(part.batch, head, position), column, {values[0], values[1], values[2], values[3]});
}

extern "C" __global__ void __launch_bounds__(Config::threads) merge_parts(const __grid_constant__ MergePartsParams params) {
    pdl_wait();
    const Part part = params.stream_k.parts[blockIdx.x];
    if (part.count == 0) return;
    const u32 first_share = blockIdx.x / 2 - part.rank;
    const u32 pieces = part.rows * pieces_in_row;
    const u32 own_pieces = 4 * ceil_div(pieces, 4 * part.count);
    const u32 end = min(pieces, (part.rank + 1) * own_pieces);
    // The more parts there are, the fewer pieces this block has, and the more lanes it can give to each.
    u32 lanes_for_piece = 1;
    while (lanes_for_piece < most_lanes_for_piece && 2 * lanes_for_piece * own_pieces <= Config::threads) lanes_for_piece *= 2;
    const u32 pieces_in_warp = 32 / lanes_for_piece;

    NO_UNROLL
    for (u32 first = part.rank * own_pieces + warp_index() * pieces_in_warp; first < end; first += Config::threads / lanes_for_piece) {
        const u32 piece = first + lane_index() % pieces_in_warp;
        Sum sum;
#pragma unroll 4
        for (u32 rank = lane_index() / pieces_in_warp; rank < part.count; rank += lanes_for_piece) {
            sum.add(read_part(params.stream_k, 2 * (first_share + rank) + (rank == 0), min(piece, end - 1)));
        }
        for (u32 distance = pieces_in_warp; distance < 32; distance *= 2) sum.add(sum.of_lane(distance));
        if (lane_index() < pieces_in_warp && piece < end) write_piece(params.results, part, piece, sum);
    }
}
