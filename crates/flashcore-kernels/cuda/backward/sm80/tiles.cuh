// The tiles that the kernels on `mma.sync` keep in shared memory, and the two products that start each step.
#pragma once
#include "backward/hidden_keys.cuh"
#include "backward/scores.cuh"
#include "backward/sm80/squares.cuh"
#include "sm80/operand_tile.cuh"

// Heads too wide for shared memory go through it in panels of columns. With one panel, K and V stay for all steps.
constexpr int panels = Config::panels;

constexpr int panel_width(int columns) { return panels == 1 ? columns : 64 * ceil_div(columns, 64 * panels); }

constexpr int head_panel = panel_width(Config::head_dim);
constexpr int value_panel = panel_width(Config::value_dim);

// What 16 keys and 16 queries give.
struct ScoreSquare {
    Fragment<16> dots, factors, gradients;
    u32 rounded_weights[terms][4];
};

// The operands of one step: a tile of `Keys` keys, and a tile of one head's queries. The statistics of the queries lie at
// `stats_at` in shared memory. All of a block's threads take part in the copies.
template <int Keys> struct Tiles {
    static constexpr int rows = Config::tile_rows;

    template <int Rows, int Columns> using Layout = OperandTile<Element, Factor, terms, Rows, Columns>;
    using KeyTile = Layout<Keys, head_panel>;
    using ValueTile = Layout<Keys, value_panel>;
    using QueryTile = Layout<rows, head_panel>;
    using OutputTile = Layout<rows, value_panel>;
    static constexpr u32 values_at = KeyTile::bytes;
    static constexpr u32 queries_at = values_at + ValueTile::bytes;
    static constexpr u32 d_outs_at = queries_at + QueryTile::bytes;
    static constexpr u32 end = d_outs_at + OutputTile::bytes;

    // The smallest tiles have fewer squares than a block has warps.
    using Scores = Squares<Keys, rows, HeadAxis::columns, (Keys * rows / 256 < warps ? Keys * rows / 256 : warps)>;

    const Params& params;
    const Sequence& sequence;
    int kv_head, first_key;
    Step step;
    u32 stats_at;

    template <Transpose Order> static SharedTile<Keys, Order> k() { return {shared_base(), KeyTile::term_bytes}; }

    template <Transpose Order> static SharedTile<Keys, Order> v() { return {shared_base() + values_at, ValueTile::term_bytes}; }

    template <Transpose Order> static SharedTile<rows, Order> q() { return {shared_base() + queries_at, QueryTile::term_bytes}; }

    template <Transpose Order> static SharedTile<rows, Order> d_out() { return {shared_base() + d_outs_at, OutputTile::term_bytes}; }

    INLINE void start_keys(int panel) const { start_key_rows<KeyTile>(0, params.k, panel * head_panel, Config::head_dim); }

    INLINE void start_values(int panel) const { start_key_rows<ValueTile>(values_at, params.v, panel * value_panel, Config::value_dim); }

    // Both Q and d_out.
    INLINE void start_queries(int panel) const {
        start_query_rows<QueryTile>(queries_at, params.q, panel * head_panel, Config::head_dim);
        start_query_rows<OutputTile>(d_outs_at, params.d_out, panel * value_panel, Config::value_dim);
    }

    INLINE void start_stats() const {
        const float* stats = params.stats_of(params.record(sequence, step.head, step.first_position));
        for (u32 at = 4 * threadIdx.x; at < RowStats::count; at += 4 * Config::threads) copy_piece(shared_base() + stats_at + 4 * at, stats + at, 16);
    }

    // Each of these three follows the thread's wait for its copies.
    INLINE static void finish_keys() {
        KeyTile::finish_copy(shared_base());
        // Only dQ multiplies K by weights of zero. All that is not finite in an f32 is in its last term.
        if constexpr (Config::has_masks && !Config::for_logits) {
            if (terms > 1) __syncwarp();
            make_keys_finite<Config::threads, KeyTile::term_bytes>(shared_base() + (terms - 1) * KeyTile::term_bytes);
        }
    }

    INLINE static void finish_values() { ValueTile::finish_copy(shared_base() + values_at); }

    INLINE static void finish_queries() {
        QueryTile::finish_copy(shared_base() + queries_at);
        OutputTile::finish_copy(shared_base() + d_outs_at);
    }

    enum class Needed { all, keys_and_values };

    // Loads a panel and waits for it. The first panel of the queries brings their statistics along.
    INLINE void load(int panel, Needed needed = Needed::all) const {
        if (needed == Needed::all) start_queries(panel);
        if (needed == Needed::all && panel == 0) start_stats();
        start_keys(panel);
        start_values(panel);
        wait_for_copies();
        if (needed == Needed::all) finish_queries();
        finish_keys();
        finish_values();
        __syncthreads();
    }

    // S^T = K Q^T. The first panel must be in shared memory, and the last one is afterwards.
    INLINE Scores dot_products() const {
        Scores dots;
        for_each_panel([&]() INLINE { add_dot_products(dots); });
        return dots;
    }

    INLINE StepScores<16> rules_of_square(int i, int j) const {
        const int key = first_key + Scores::first_row(i);
        return {params, sequence, step, shared_array<float>(stats_at), key, Scores::first_column(j), StepScores<16>::KeyWords::from(params, sequence, key)};
    }

    // Computes S^T as `dot_products` does, and dP^T = V d_out^T. It then calls `visit(square, i, j)` with a `ScoreSquare`
    // for each of this warp's squares.
    template <class Visit> INLINE void for_each_square(Visit visit) const {
        Scores all_dots;
        Scores d_weights;
        for_each_panel([&]() INLINE {
            add_dot_products(all_dots);
            d_weights.template add_product<value_panel>(v<Transpose::no>(), d_out<Transpose::no>());
        });
        if (!Scores::has_share()) return;
        all_dots.for_each([&](const Fragment<16>& dots, int i, int j) INLINE {
            const StepScores<16> scores = rules_of_square(i, j);
            ScoreSquare square{dots, dots, d_weights.squares[i][j]};
            scores.weigh(square.factors, square.rounded_weights);
            scores.round_weights(square.factors, square.rounded_weights);
            scores.differentiate(square.factors, square.gradients);
            visit(square, i, j);
        });
    }

  private:
    // Starts to copy the rows from `first` on of those that begin at `start`. Those outside `valid` become zeros.
    template <class Tile>
    INLINE static void start_rows(u32 to, const Operand<const Element>& tensor, const Element* start, int first, Steps valid, int columns) {
        start = start + first * tensor.row_stride;
        Tile::start_copy(shared_base() + to, columns, tensor.column_stride, [&](int base, int offset) INLINE -> SourceRow<Element> {
            return {start + (base + offset) * tensor.row_stride, u32(base + (first + offset - valid.first)) < valid.count()};
        });
    }

    template <class Tile> INLINE void start_key_rows(u32 to, const Operand<const Element>& tensor, int first_column, int columns) const {
        const KeyRange seen = params.work.window.keys_seen(sequence);
        const Element* start = key_row(tensor, sequence, kv_head, 0) + first_column * tensor.column_stride;
        start_rows<Tile>(to, tensor, start, first_key, {seen.first, seen.end}, columns - first_column);
    }

    template <class Tile> INLINE void start_query_rows(u32 to, const Operand<const Element>& tensor, int first_column, int columns) const {
        const Element* start = query_row(tensor, sequence, step.head, 0) + first_column * tensor.column_stride;
        start_rows<Tile>(to, tensor, start, step.first_position, {0, sequence.queries}, columns - first_column);
    }

    INLINE static void add_dot_products(Scores& dots) {
        dots.template add_product<head_panel, Config::negative_scale ? Sign::minus : Sign::plus>(k<Transpose::no>(), q<Transpose::no>());
    }

    template <class Multiply> INLINE void for_each_panel(Multiply multiply) const {
        NO_UNROLL
        for (int panel = 0; panel < panels; ++panel) {
            if (panel > 0) {
                __syncthreads();
                load(panel);
            }
            if (Scores::has_share()) multiply();
        }
    }
};
