// The first launch of the backward pass. A block writes the statistics of one record, and one more lists the work tiles.
#include "backward/planner.cuh"
#include "backward/row_sums.cuh"
#include "flashcore/pdl.cuh"

static_assert(Config::threads / 32 == sizeof(*Params::coarse_marks));

constexpr int lanes_per_row = 8;
constexpr int rows_per_pass = Config::threads / lanes_per_row;
constexpr int passes = ceil_div(Config::tile_rows, rows_per_pass);

// The rounding of a large log-sum-exp could make a weight overflow. Raising it keeps every weight below 2^8, at no cost
// for each score. That starts at 2^22, where one ulp of a score already moves its weight by half.
inline float without_overflow(float lse) { return lse + fmaxf(fabsf(lse) * 0x1p-19f - 8.0f, 0.0f); }

inline float sum_across_lanes(float value) {
    UNROLL
    for (int distance = 1; distance < lanes_per_row; distance *= 2) value += __shfl_xor_sync(all_lanes, value, distance);
    return value;
}

// This lane's part of d_out . out.
INLINE inline float dot_of_outputs(const Params& params, const Sequence& sequence, int head, int position) {
    const Element* out = query_row(params.out, sequence, head, position);
    const Element* d_out = query_row(params.d_out, sequence, head, position);
    const int lane = threadIdx.x % lanes_per_row;
    struct alignas(16) Piece {
        Element values[16 / sizeof(Element)];
    };
    constexpr int width = 16 / sizeof(Element);
    float sum = 0.0f;
    if (Config::value_dim % width == 0 && params.outputs_are_aligned) {
        UNROLL
        for (int first = 0; first < Config::value_dim / width; first += lanes_per_row) {
            if (first + lane >= Config::value_dim / width) break;
            const Piece outs = reinterpret_cast<const Piece*>(out)[first + lane];
            const Piece d_outs = reinterpret_cast<const Piece*>(d_out)[first + lane];
            UNROLL
            for (int at = 0; at < width; ++at) sum = fmaf(widen(outs.values[at]), widen(d_outs.values[at]), sum);
        }
        return sum;
    }
    // The same order of additions, so that the bits do not depend on where the tensors lie.
    for (int first = lane * width; first < Config::value_dim; first += lanes_per_row * width) {
        for (int column = first; column < min(first + width, Config::value_dim); ++column) {
            sum = fmaf(widen(out[column * params.out.column_stride]), widen(d_out[column * params.d_out.column_stride]), sum);
        }
    }
    return sum;
}

INLINE inline void prepare_record(const Params& params, u32 slot, int head) {
    const u32 record = params.record(head, slot);
    if (!Config::exact && threadIdx.x < params.accumulators) params.dq_semaphores[record * params.accumulators + threadIdx.x] = 0;
    const Tile tile = params.work.tile_at(slot, head);
    const Sequence& sequence = tile.sequence;
    const auto row_in_pass = [](int pass) { return pass * rows_per_pass + threadIdx.x / lanes_per_row; };

    // All loads come first, so that they share one wait.
    float dots[passes] = {};
    float lses[passes] = {};
    float d_lses[passes] = {};
    UNROLL
    for (int pass = 0; pass < passes; ++pass) {
        if (!tile.has_row(row_in_pass(pass))) continue;
        const int position = tile.position(row_in_pass(pass));
        dots[pass] = dot_of_outputs(params, sequence, head, position);
        lses[pass] = *query_row(params.lse, sequence, head, position);
        if (params.d_lse.data) d_lses[pass] = *query_row(params.d_lse, sequence, head, position);
    }
    bool has_coarse_lse = false;
    UNROLL
    for (int pass = 0; pass < passes; ++pass) {
        const int row = row_in_pass(pass);
        const float lse = lses[pass];
        const bool has_weights = tile.has_row(row) & lse != -infinity();
        const float delta = select(has_weights, sum_across_lanes(dots[pass]) - d_lses[pass], 0.0f);
        has_coarse_lse |= is_coarse(lse);
        if (threadIdx.x % lanes_per_row != 0 || row >= Config::tile_rows) continue;

        const auto put = [&](int plane, float value) { params.stats_of(record)[RowStats::place(plane, row)] = value; };
        const Dropout& dropout = params.scoring.dropout;
        const float log_sum = RowStats::row_max_is_finite ? 0.0f : Config::exact ? lse : without_overflow(lse * log2_e);
        if (RowStats::has_row_max) put(RowStats::row_max, RowStats::row_max_is_finite ? select(has_weights, lse, 0.0f) : 0.0f);
        put(RowStats::log_sum, select(has_weights, log_sum, infinity()));
        put(RowStats::delta, Config::dropout ? delta * dropout.kept_share : delta);
        if (Config::exact) put(RowStats::exact_delta, Config::dropout ? delta * dropout.kept_share : delta);
        if (Config::dropout) put(RowStats::dropout_word, __uint_as_float(dropout.seed().query_word(sequence.index, head, tile.position(row))));
        if constexpr (Config::sinks) {
            // Where `lse` is coarse, the weight is left to `refine_lse`.
            const float weight = select(is_coarse(lse), 1.0f, expf(*params.scoring.sinks.row(0, head, 0) - lse));
            put(RowStats::sink_gradient, select(has_weights, -weight * delta, 0.0f));
        }
    }
    if constexpr (!RowStats::has_row_max) return;
    has_coarse_lse = __any_sync(all_lanes, has_coarse_lse);
    if (lane_index() == 0) reinterpret_cast<u8*>(params.coarse_marks + record)[threadIdx.x / 32] = has_coarse_lse;
}

// Without a number of blocks, ptxas spills to fit one more of them on an SM. The widest rows need more registers.
extern "C" __global__ void __launch_bounds__(Config::threads, Config::value_dim > 256 ? 2 : 4) prepare_rows(const __grid_constant__ Params params) {
    pdl_wait();
    if (blockIdx.x == 0) {
        if (!Config::exact) Planner(params.work, params.work_list).plan();
        return;
    }
    // The rows that the next launch needs first come last, and are then still in L2.
    u32 slot = gridDim.x - 1 - blockIdx.x;
    const int head = params.work.head_groups.take(slot);
    prepare_record(params, slot, head);
}
