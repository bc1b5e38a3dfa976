// The last launch of cascade attention. A warp takes one row of one head. It combines the splits of each pass, and then merges
// the result over the shared prefix (p) into that over the sequence's own keys (o), in place:
//
//   lse = log(exp(lse_p) + exp(lse_o)),   out = exp(lse_p - lse) * out_p + exp(lse_o - lse) * out_o.
#include "attention/merging.cuh"
#include "attention/sequence.cuh"
#include "flashcore/pdl.cuh"
#include "forward/results.cuh"
#include "schedule/partials.cuh"

// What a pass has left: its own output for the tiles that it kept whole, and partial results for the others.
struct PassResults {
    Results whole;
    Partials partials;
    const RowSplits* row_splits;
    u32 slices;
};

struct CombineCascadeParams {
    Batch batch;
    const int* prefix_keys;
    // The prefix's rows are packed.
    PassResults prefix, own;
    Divisor heads, rows;
    u32 output_rows;
};

// One row of one pass.
struct PassRow {
    const PassResults& pass;
    int batch, head, position;
    const RowSplits* splits;

    INLINE bool has_splits() const {
        bool any = false;
        for (u32 slice = 0; slice < pass.slices; ++slice) any |= splits[slice].count > 0;
        return any;
    }

    // Only the `lse` that comes with column 0 is sure to have been written.
    INLINE Piece read(u32 column) const {
        const u32 slice = column / pass.partials.columns;
        if (splits[slice].count > 0) {
            SplitSum sum;
            sum.add_splits(pass.partials, splits[slice], column - slice * pass.partials.columns);
            return sum.finish();
        }
        Piece piece = {};
        if (column == 0) piece.lse = *pass.whole.lse.row(batch, head, position);
        UNROLL
        for (int at = 0; at < 4; ++at) {
            if (column + at < Config::value_dim) piece.values[at] = widen(*pass.whole.out.at(batch, head, position, column + at));
        }
        return piece;
    }
};

extern "C" __global__ void __launch_bounds__(Config::threads) combine_cascade(const __grid_constant__ CombineCascadeParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    const u32 output_row = blockIdx.x * (Config::threads / 32) + warp_index();
    if (output_row >= params.output_rows) return;
    u32 packed_row = output_row;
    const int head = params.heads.take(packed_row);
    u32 query_batch = packed_row;
    const int position = params.rows.take(query_batch);
    const PassRow prefix{params.prefix, 0, head, int(packed_row), params.prefix.row_splits + u64(output_row) * params.prefix.slices};
    const PassRow own{params.own, int(query_batch), head, position, params.own.row_splits + u64(output_row) * params.own.slices};

    const auto first_row = [](int, int start) { return start; };
    const Sequence sequence = batch.sequence(Config::packed_queries ? batch.search(position, first_row) : query_batch);
    const bool has_prefix = u32(position - sequence.query_start) < sequence.queries && params.prefix_keys[sequence.index] > 0;
    if (!has_prefix && !own.has_splits()) return;

    const Results& results = params.own.whole;
    float prefix_lse, own_lse;
    NO_UNROLL
    for (u32 first_column = 0; first_column < Config::value_dim; first_column += 4 * 32) {
        const u32 column = first_column + 4 * lane_index();
        Piece of_prefix = {-infinity()};
        Piece of_own = {};
        if (column < Config::value_dim && has_prefix) of_prefix = prefix.read(column);
        if (column < Config::value_dim) of_own = own.read(column);
        if (first_column == 0) {
            prefix_lse = __shfl_sync(all_lanes, of_prefix.lse, 0);
            own_lse = __shfl_sync(all_lanes, of_own.lse, 0);
        }
        const Merging merging(prefix_lse, own_lse);
        const auto merged = [&](int at) INLINE { return merging.value(of_prefix.values[at], of_own.values[at]); };
        if (column == 0) *results.lse.row(query_batch, head, position) = merging.lse;
        store_four(results, results.out.row(query_batch, head, position), column, {merged(0), merged(1), merged(2), merged(3)});
    }
}
