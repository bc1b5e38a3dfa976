// The sequential part of the chunked delta rule (arXiv 2406.06484): it carries the state S through a sequence's chunks.
// `delta_prepare.cu` defines M, P, Q⁺, K⁺, W⁻ and D. For each chunk,
//
//     E = M (V − K⁺ S)        O = Q⁺ S + P E        S ← D S + W⁻ᵀ E
//
// The backward pass runs two scans in one launch, since neither needs the other. One repeats the above for E. The other
// goes from the last chunk to the first:
//
//     dV = Mᵀ (Pᵀ dO + W⁻ dS)        dS ← D dS + Q⁺ᵀ dO − K⁺ᵀ dV
//
// Both leave a checkpoint of their state for each span of four chunks, for `delta_gradients.cu`.
//
// The state's value columns are independent. Each consumer warp keeps 16 of them as Sᵀ in f32 accumulators, and every
// result stays in its registers as an operand of the next product, so consumers never exchange data. That gives one
// sequence of 16 heads of 128 columns 128 warps to spread over the SMs. The block's last warp is the producer, which
// runs `stages - 1` chunks ahead with `cp.async`. One barrier for each chunk both publishes a stage and frees the last.
#include "delta/record.cuh"
#include "flashcore/pdl.cuh"

constexpr int consumers = Config::threads / 32 - 1;
constexpr int slice_columns = 16 * consumers, slices = ceil_div(value_steps, consumers);
constexpr int span_chunks = span_tokens / chunk_tokens;
// A stage has the start of the chunk's record, its keys and queries, and then the block's columns of V or dO.
constexpr u32 stage_values = record::queries + record::key_tile_bytes;
constexpr u32 stage_bytes = stage_values + consumers * square_bytes<Element>;
static_assert(Config::stages * stage_bytes == Config::shared_bytes);
// Wide f32 keys leave room for no more on some GPUs. A second barrier then frees the stage.
constexpr bool has_one_stage = Config::stages == 1;

enum class Scan { output, errors, gradient };

// The chunk that a scan takes in this turn.
template <Scan Kind> inline int chunk_in_turn(int turn, int chunks) { return Kind == Scan::gradient ? chunks - 1 - turn : turn; }

inline u8* stage_of(int turn) { return shared_array<u8>(u32(turn) % Config::stages * stage_bytes); }

template <Scan Kind> INLINE inline void produce(const Head& head, int first_column) {
    const DeltaParams& params = head.params;
    const int chunks = ceil_div(head.sequence.tokens, chunk_tokens);
    const auto q = head.keys(params.q), k = head.keys(params.k);
    const auto values = head.values(Kind == Scan::gradient ? params.d_out : params.v).from(0, first_column);
    constexpr bool needs_queries = Kind != Scan::errors;
    constexpr int ahead = has_one_stage ? 1 : Config::stages - 1;
    NO_UNROLL
    for (int turn = 0; turn < chunks + ahead; ++turn) {
        if (turn >= ahead) {
            wait_for_groups<ahead - 1>();
            __syncthreads();
            if (has_one_stage) __syncthreads();
        }
        if (turn < chunks) {
            const int chunk = chunk_in_turn<Kind>(turn, chunks), first_token = chunk * chunk_tokens;
            u8* stage = stage_of(turn);
            if constexpr (Config::decay_per_key) {
                copy_bytes<needs_queries ? stage_values : record::queries>(stage, record::of(head, chunk));
            } else {
                copy_bytes<record::read_keys>(stage, record::of(head, chunk));
                copy_tile<key_columns>(stage + record::read_keys, k.from(first_token));
                if constexpr (needs_queries) copy_tile<key_columns>(stage + record::queries, q.from(first_token));
            }
            copy_tile<slice_columns>(stage + stage_values, values.from(first_token));
        }
        commit_copies();
    }
}

// The factor for each token that a staged tile still lacks, along the given axis. Tiles of a record lack none.
template <Tokens Axis> inline Square weights(const u8* stage, u32 vector) {
    if (Config::decay_per_key) return Square::filled(1.0f);
    const float* numbers = reinterpret_cast<const float*>(stage + vector);
    return Axis == Tokens::rows ? Square::by_row(numbers) : Square::by_column(numbers);
}

// One consumer's 16 value columns of S or dS, transposed.
struct State {
    Square steps[key_steps];

    void load(const float* from, int first_column) {
        for_each_element(first_column, [&](float& own, int offset, bool exists) { own = from && exists ? from[offset] : 0.0f; });
    }

    void store(float* to, int first_column) {
        if (!to) return;
        for_each_element(first_column, [&](float& own, int offset, bool exists) {
            if (exists) to[offset] = own;
        });
    }

    // By the sequence's first token.
    void decay_once(const Head& head) {
        const auto gates = head.gates(head.params.g);
        UNROLL
        for (int step = 0; step < key_steps; ++step) {
            steps[step] = steps[step] * Square::of([&](int at) {
                const int key = Config::decay_per_key ? min(16 * step + Square::column(at), key_dim - 1) : 0;
                return decay_of(gates.value(0, key));
            });
        }
    }

    void store_checkpoint(u8* tile) const {
        UNROLL
        for (int step = 0; step < key_steps; ++step) store_in_tile(tile, step, steps[step]);
    }

    // Returns 16 key columns as an operand, and then decays them. That fills the gaps between the products that read them.
    Factor read_and_decay(const u8* stage, int step) {
        const float* decays = reinterpret_cast<const float*>(stage + record::decay);
        const Factor before = Factor::of(steps[step]);
        steps[step] = Config::decay_per_key ? steps[step] * Square::by_column(decays + 16 * step) : steps[step] * decays[0];
        return before;
    }

    // Sᵀ ← Sᵀ + x diag(weights) keys, where the columns of x are tokens.
    void add_outer_products(const Square& x, const Square& weights, const u8* keys) {
        // A weight undoes the norm of its key, and could take x out of f16's range. There it goes on the keys.
        constexpr bool weighs_keys = is_same<Element, f16> && !Config::decay_per_key;
        const Factor left = Factor::of(weighs_keys ? x : x * weights), packed_weights = Factor::of(weights);
        for_each_step<key_steps>([&](int step) {
            Factor right = load_factor<Side::b, Orientation::transposed>(keys, step);
            UNROLL
            for (int pair = 0; weighs_keys && pair < 4; ++pair) {
                asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(right.terms[0][pair]) : "r"(packed_weights.terms[0][pair]), "r"(0));
            }
            steps[step] = multiply(left, right, steps[step]);
        });
    }

  private:
    template <class Visit> INLINE void for_each_element(int first_column, Visit visit) {
        UNROLL
        for (int step = 0; step < key_steps; ++step) {
            UNROLL
            for (int at = 0; at < Square::count; ++at) {
                const int key = 16 * step + Square::column(at), value = first_column + Square::row(at);
                visit(steps[step].values[at], state_offset(key, value), key < key_dim && value < value_dim);
            }
        }
    }
};

// Takes the state through one chunk, and returns this warp's columns of O, or of E.
template <Scan Kind> INLINE inline Square advance(State& state, const u8* stage, int warp) {
    Square predicted{}, out{};
    for_each_step<key_steps>([&](int step) {
        const Factor part = state.read_and_decay(stage, step);
        predicted = multiply(part, load_factor<Side::b>(stage + record::read_keys, step), predicted);
        if (Kind == Scan::output) out = multiply(load_factor<Side::a>(stage + record::queries, step), part, out);
    });
    const Square v = load_square<Orientation::transposed>(stage + stage_values, warp);
    const Factor residuals = Factor::of(v - predicted * weights<Tokens::columns>(stage, record::read_weights));
    const Factor inverse = load_factor<Side::b, Orientation::transposed>(stage + record::inverse);
    const Square errors = multiply(residuals, inverse);
    state.add_outer_products(errors, weights<Tokens::columns>(stage, record::write_weights), stage + record::write_keys);
    if (Kind == Scan::errors) return multiply(inverse, residuals);
    const Factor scores = load_factor<Side::a, Orientation::transposed>(stage + record::scores);
    return multiply(scores, Factor::of(errors), out * weights<Tokens::rows>(stage, record::query_weights));
}

// Takes the state's gradient back through one chunk, and returns this warp's columns of dV.
INLINE inline Square retreat(State& d_state, const u8* stage, int warp) {
    // Two sums halve the chain of dependent products.
    Square through_state[2] = {};
    for_each_step<key_steps>([&](int step) {
        const Factor keys = load_factor<Side::b>(stage + record::write_keys, step);
        through_state[step % 2] = multiply(d_state.read_and_decay(stage, step), keys, through_state[step % 2]);
    });
    const Square d_out = load_square<Orientation::transposed>(stage + stage_values, warp);
    const Square weighted = (through_state[0] + through_state[1]) * weights<Tokens::columns>(stage, record::write_weights);
    const Factor d_errors = Factor::of(multiply(Factor::of(d_out), load_factor<Side::b>(stage + record::scores), weighted));
    const Factor inverse = load_factor<Side::b>(stage + record::inverse);
    d_state.add_outer_products(d_out, weights<Tokens::columns>(stage, record::query_weights), stage + record::queries);
    const Square d_predicted = multiply(d_errors, inverse) * -1.0f;
    d_state.add_outer_products(d_predicted, weights<Tokens::columns>(stage, record::read_weights), stage + record::read_keys);
    return multiply(inverse, d_errors);
}

template <Scan Kind> INLINE inline void consume(const Head& head, int first_column, int warp) {
    const DeltaParams& params = head.params;
    const int chunks = ceil_div(head.sequence.tokens, chunk_tokens), slot = head.sequence.slot;
    constexpr bool is_gradient = Kind == Scan::gradient;
    const auto results = [&] {
        if constexpr (Kind == Scan::errors) {
            return head.scratch(params.workspace.errors, value_columns);
        } else {
            return head.values(is_gradient ? params.d_v : params.out);
        }
    }().from(0, first_column);

    State state;
    state.load(head.state(is_gradient ? params.d_final_state : params.initial_state, slot), first_column);
    const auto store_checkpoint = [&](int chunk) INLINE {
        if (Kind == Scan::output || first_column >= value_dim) return;
        const Checkpoint which = is_gradient ? Checkpoint::gradient_after : Checkpoint::state_before;
        state.store_checkpoint(checkpoint_tile(head, chunk / span_chunks, which, first_column / 16));
    };
    constexpr bool decays_at_start = record::omits_first_decay && !is_gradient;
    if (decays_at_start && chunks > 0) {
        store_checkpoint(0);
        state.decay_once(head);
    }
    NO_UNROLL
    for (int turn = 0; turn < chunks; ++turn) {
        const int chunk = chunk_in_turn<Kind>(turn, chunks);
        const bool enters_span = turn == 0 ? !decays_at_start : chunk % span_chunks == (is_gradient ? span_chunks - 1 : 0);
        if (enters_span) store_checkpoint(chunk);
        __syncthreads();
        const u8* stage = stage_of(turn);
        if constexpr (is_gradient) {
            store_rows(results.from(chunk * chunk_tokens), retreat(state, stage, warp));
        } else {
            store_rows(results.from(chunk * chunk_tokens), advance<Kind>(state, stage, warp));
        }
        if (has_one_stage) __syncthreads();
    }
    if (record::omits_first_decay && is_gradient && chunks > 0) state.decay_once(head);
    if (Kind != Scan::errors) state.store(head.state(is_gradient ? params.d_initial_state : params.final_state, slot), first_column);
}

template <Scan Kind> INLINE inline void scan(const Head& head, int first_column) {
    const int warp = warp_index();
    if (warp == consumers) {
        produce<Kind>(head, first_column);
    } else {
        consume<Kind>(head, first_column + 16 * warp, warp);
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_scan(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    if (!Config::backward) params.batch.clear_padding(params.out, params.heads, value_dim);
    params.batch.report_shared_slots();
    // Blocks that read the same keys are neighbours, so that they meet in L2.
    constexpr int scans = Config::backward ? 2 : 1;
    const int first_column = blockIdx.x % slices * slice_columns, task = blockIdx.x / (slices * scans);
    if (task / params.heads >= params.batch.sequences) return;
    const Head head{params, params.batch.sequence(task / params.heads), task % params.heads};
    if (head.sequence.slot == no_slot) {
        if (!Config::backward && warp_index() == 0) head.fill_output(first_column, slice_columns);
    } else if constexpr (!Config::backward) {
        scan<Scan::output>(head, first_column);
    } else if (blockIdx.x / slices % scans == 0) {
        scan<Scan::errors>(head, first_column);
    } else {
        scan<Scan::gradient>(head, first_column);
    }
}
