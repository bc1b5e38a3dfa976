// The tiles that the kernels on mma.sync keep in shared memory, and the two products that start each step.
#pragma once
#include "attention/copy_tile.cuh"
#include "backward/scores.cuh"
#include "backward/sm80/squares.cuh"

// What 16 keys and 16 queries give.
struct ScoreSquare {
    Fragment<16> dots, factors, gradients;
    u32 rounded_weights[1][4];
};

template <int Keys> struct Tiles {
    static constexpr int rows = Config::tile_rows;
    static constexpr u32 head_bytes = 128 * ceil_div(Config::head_dim, 64);
    static constexpr u32 value_bytes = 128 * ceil_div(Config::value_dim, 64);
    static constexpr u32 values_at = Keys * head_bytes;
    static constexpr u32 queries_at = values_at + Keys * value_bytes;
    static constexpr u32 d_outs_at = queries_at + rows * head_bytes;
    static constexpr u32 end = d_outs_at + rows * value_bytes;

    template <bool Transposed> static SharedTile<Keys, Transposed> k() { return {shared_base()}; }

    template <bool Transposed> static SharedTile<Keys, Transposed> v() { return {shared_base() + values_at}; }

    template <bool Transposed> static SharedTile<rows, Transposed> q() { return {shared_base() + queries_at}; }

    template <bool Transposed> static SharedTile<rows, Transposed> d_out() { return {shared_base() + d_outs_at}; }

    // Starts to copy the rows from `first` on of those that start at `start`. Those outside `valid` become zeros.
    template <int Rows, int Columns>
    INLINE static void copy_rows(u32 to, const Operand<const Element>& tensor, const Element* start, int first, Steps valid) {
        const auto row_at = [&](int row) INLINE { return u32(first + row - valid.first) < valid.count() ? start + (first + row) * tensor.row_stride : nullptr; };
        copy_tile<Rows, Columns>(shared_base() + to, Columns, tensor.column_stride, row_at);
    }

    INLINE static void copy_keys(const Params& params, const Sequence& sequence, int kv_head, int first_key) {
        const auto [first, end] = params.work.window.keys_seen(sequence);
        const Steps seen{first, end};
        copy_rows<Keys, Config::head_dim>(0, params.k, key_row(params.k, sequence, kv_head, 0), first_key, seen);
        copy_rows<Keys, Config::value_dim>(values_at, params.v, key_row(params.v, sequence, kv_head, 0), first_key, seen);
    }

    // The step's statistics go to `stats_at`.
    INLINE static void copy_queries(const Params& params, const Sequence& sequence, const Step& step, u32 stats_at) {
        const int first = step.first_position;
        copy_rows<rows, Config::head_dim>(queries_at, params.q, query_row(params.q, sequence, step.head, 0), first, {0, sequence.queries});
        copy_rows<rows, Config::value_dim>(d_outs_at, params.d_out, query_row(params.d_out, sequence, step.head, 0), first, {0, sequence.queries});
        const float* stats = params.stats_of(params.record(sequence, step.head, first));
        for (u32 at = 4 * threadIdx.x; at < RowStats::count; at += 4 * Config::threads) copy_piece(shared_base() + stats_at + 4 * at, stats + at, 16);
    }

    using Scores = Squares<Keys, rows>;

    INLINE static Scores dot_products() {
        Scores dots;
        dots.template add_product<Config::head_dim, Config::negative_scale>(k<false>(), q<false>());
        return dots;
    }

    INLINE static StepScores<16> rules_of_square(const Params& params, const Sequence& sequence, int first_key, const Step& step, u32 stats_at,
                                                 int i, int j) {
        const int key = first_key + Scores::first_row(i);
        return {params, sequence, step, shared_array<float>(stats_at), key, Scores::first_column(j), StepScores<16>::KeyWords::from(params, sequence, key)};
    }

    // Calls `visit(square, i, j)` with a `ScoreSquare` for each of this warp's squares.
    template <class Visit>
    INLINE static void for_each_square(const Params& params, const Sequence& sequence, int first_key, const Step& step, u32 stats_at,
                                       Visit visit) {
        Scores all_dots = dot_products();
        Scores d_weights;
        d_weights.template add_product<Config::value_dim>(v<false>(), d_out<false>());
        all_dots.for_each([&](const Fragment<16>& dots, int i, int j) INLINE {
            const StepScores<16> scores = rules_of_square(params, sequence, first_key, step, stats_at, i, j);
            ScoreSquare square{dots, dots, d_weights.squares[i][j]};
            scores.weigh(square.factors, square.rounded_weights);
            scores.round_weights(square.factors, square.rounded_weights);
            scores.differentiate(square.factors, square.gradients);
            visit(square, i, j);
        });
    }
};
