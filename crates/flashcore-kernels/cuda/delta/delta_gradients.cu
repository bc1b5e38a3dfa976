// The gradients of q, k, g and β in the chunked delta rule (arXiv 2406.06484), for a span of 64 tokens. `delta_scan.cu`
// has left E and dV for each token, the state S before the span, and the gradient dS of the state after it.
//
// A key reads the state as k and writes it as w = β k. With Γ as in `delta_prepare.cu`, but over the span:
//
//     dP = dO Eᵀ        dA = −dV Eᵀ
//     dq_i = Γ_i0 (dO Sᵀ)_i  + Σ_{j ≤ i} dP_ij Γ_ij w_j
//     dk_i = −Γ_i0 (dV Sᵀ)_i + Σ_{j < i} dA_ij Γ_ij w_j                            and k's whole gradient is dk + β dw
//     dw_j = Γ_Cj (E dSᵀ)_j  + Σ_{i ≥ j} dP_ij Γ_ij q_i + Σ_{i > j} dA_ij Γ_ij k_i        dβ_j = k_j · dw_j
//     dg_t = Σ_{i ≥ t} (q_i dq_i + k_i dk_i − w_i dw_i) + rowsum(dS ∘ S after the span)
//
// Key columns are independent but for dP and dA. Each of four warps has 16 of them, with tokens along the columns of
// its squares. First the block streams the value columns through a `cp.async` pipeline, for the products with S and dS
// and for a quarter of dP and dA in each warp. Then each warp adds the sums over tokens: between chunks by Horner's rule
// in the chunks' decays, and within a chunk by the levels of `decay.cuh`, unless Γ is one number and can go on dP and dA.
// `delta_finish.cu` adds up what is left in parts.
#include "delta/record.cuh"
#include "flashcore/pdl.cuh"

constexpr int warps = Config::threads / 32, span_chunks = span_tokens / chunk_tokens;
static_assert(warps == span_chunks, "each warp copies one chunk");
constexpr int last = span_chunks - 1;
constexpr int block_columns = 16 * warps, parts = ceil_div(key_steps, warps);
// A stage has 64 bytes of each row.
constexpr int stage_steps = 4 / sizeof(Element), turns = ceil_div(value_steps, stage_steps);
constexpr u32 square = square_bytes<Element>;

// dP and dA are kept as their squares on and below the diagonal, row by row. Two warps share each matrix.
constexpr int pair_number(int later, int earlier) { return later * (later + 1) / 2 + earlier; }
constexpr int later_chunk(int pair) { return pair < 1 ? 0 : pair < 3 ? 1 : pair < 6 ? 2 : 3; }
constexpr int earlier_chunk(int pair) { return pair - pair_number(later_chunk(pair), 0); }
constexpr int pairs = pair_number(span_chunks, 0), own_pairs = pairs / 2;

// To save negations, the kernel works with −dA and −dk.
enum Reader { query, key, readers };

struct Stage {
    // dO and dV.
    u8 d_reads[readers][span_chunks][stage_steps * square];
    u8 errors[span_chunks][stage_steps * square];
    u8 states[warps][stage_steps][square], d_states[warps][stage_steps][square];
};

// What takes the stages' place once the value columns are done.
struct PairProducts {
    u8 d_pairs[readers][pairs][square];
    // Each warp's sums of dq and dk wait here for their turn, since the registers are too few for the last part.
    u8 waiting[warps][readers][span_chunks - 1][square_bytes<float>];
};

struct Shared {
    u8 q[span_chunks][warps * square], k[span_chunks][warps * square];
    // A chunk's g with a decay for each key column, and otherwise its Γᵀ.
    u8 decays[span_chunks][Config::decay_per_key ? warps * square_bytes<Config::Gate> : square];
    TokenScalars scalars[span_chunks];
    // The diagonal of dP. It has no decay, so keeping it apart keeps its rounding out of dg.
    float diagonal[span_tokens];
    union {
        Stage stages[Config::stages];
        PairProducts products;
    };
};
static_assert(sizeof(Shared) == Config::shared_bytes);

// A warp's sums for its key columns, which are the rows of each square.
struct Sums {
    // dq and −dk, as at the start of their chunk, and dw as at the end of its own.
    Square d_readers[readers][span_chunks], d_writes[span_chunks];
    // dg of the token behind those that are still to be finished. It is one number for each row.
    Square d_gate;
};

// A warp's key columns of one chunk's inputs.
struct Chunk {
    Square q, k, betas;

    static Chunk load(const Shared& shared, int chunk, int warp) {
        const TokenScalars& scalars = shared.scalars[chunk];
        return {load_square<Orientation::transposed>(shared.q[chunk], warp) * Square::by_column(scalars.query_norms),
                load_square<Orientation::transposed>(shared.k[chunk], warp) * Square::by_column(scalars.key_norms),
                Square::by_column(scalars.betas)};
    }
};

// Registers cannot be indexed by a variable.
inline Square select(const Square (&squares)[span_chunks], int chunk) {
    Square chosen = squares[0];
    UNROLL
    for (int other = 1; other < span_chunks; ++other) {
        if (chunk == other) chosen = squares[other];
    }
    return chosen;
}

struct Block {
    Shared& shared;
    Head head;
    Segment span;
    int warp, key_step;

    int chunks() const { return ceil_div(span.tokens, chunk_tokens); }

    void copy_inputs() const {
        const DeltaParams& params = head.params;
        const int token = span.first_token + warp * chunk_tokens, column = 16 * (key_step - warp);
        copy_tile<block_columns>(shared.q[warp], head.keys(params.q).from(token, column));
        copy_tile<block_columns>(shared.k[warp], head.keys(params.k).from(token, column));
        const u8* prepared = record::of(head, token / chunk_tokens);
        copy_bytes<sizeof(TokenScalars)>(reinterpret_cast<u8*>(&shared.scalars[warp]), prepared + record::scalars, warp < chunks());
        if constexpr (Config::decay_per_key) {
            copy_tile<block_columns>(shared.decays[warp], head.gates(params.g).from(token, column));
        } else {
            copy_bytes<square>(shared.decays[warp], prepared + record::pair_decays, warp < chunks());
        }
    }

    void copy_stage(int turn) const {
        const DeltaParams& params = head.params;
        Stage& stage = shared.stages[u32(turn) % Config::stages];
        constexpr int columns = 16 * stage_steps;
        const int token = span.first_token + warp * chunk_tokens, column = turn * columns;
        copy_tile<columns>(stage.d_reads[query][warp], head.values(params.d_out).from(token, column));
        copy_tile<columns>(stage.d_reads[key][warp], head.values(params.d_v).from(token, column));
        copy_tile<columns>(stage.errors[warp], head.scratch(params.workspace.errors, value_columns).from(token, column));
        UNROLL
        for (int step = 0; step < stage_steps; ++step) {
            const int value_step = turn * stage_steps + step;
            const bool exists = value_step < value_steps && key_step < key_steps;
            const auto checkpoint = [&](Checkpoint which) {
                return checkpoint_tile(head, span.first_token / span_tokens, which, value_step) + key_step * square;
            };
            copy_bytes<square>(stage.states[warp][step], checkpoint(Checkpoint::state_before), exists);
            copy_bytes<square>(stage.d_states[warp][step], checkpoint(Checkpoint::gradient_after), exists);
        }
    }

    // This warp's pair `at` of dP or −dA, as its later and its earlier chunk.
    int2 own_pair(int at) const {
        return warp % 2 ? int2{later_chunk(own_pairs + at), earlier_chunk(own_pairs + at)} : int2{later_chunk(at), earlier_chunk(at)};
    }

    // The products that sum over the value columns. It leaves dP and −dA in shared memory.
    INLINE Sums multiply_values() const {
        Sums sums{};
        Square d_pairs[own_pairs] = {}, state_products{};
        constexpr int ahead = Config::stages - 1;
        NO_UNROLL
        for (int turn = -ahead; turn < turns; ++turn) {
            if (turn >= 0) {
                wait_for_groups<ahead - 1>();
                __syncthreads();
            }
            if (turn + ahead < turns) copy_stage(turn + ahead);
            commit_copies();
            if (turn < 0) continue;
            const Stage& stage = shared.stages[u32(turn) % Config::stages];
            UNROLL
            for (int step = 0; step < stage_steps; ++step) {
                // A square of a checkpoint keeps the swizzle of its place in the whole tile.
                const auto checkpoint = [&](const u8* copy) { return load_factor<Side::a, Orientation::transposed>(copy - key_step * square, key_step); };
                const Factor state = checkpoint(stage.states[warp][step]), d_state = checkpoint(stage.d_states[warp][step]);
                state_products = multiply(state, d_state, state_products);
                for_each_step<span_chunks>([&](int chunk) {
                    UNROLL
                    for (int reader = 0; reader < readers; ++reader) {
                        Square& sum = sums.d_readers[reader][chunk];
                        sum = multiply(state, load_factor<Side::b>(stage.d_reads[reader][chunk], step), sum);
                    }
                    sums.d_writes[chunk] = multiply(d_state, load_factor<Side::b>(stage.errors[chunk], step), sums.d_writes[chunk]);
                });
                for_each_step<own_pairs>([&](int at) {
                    const Factor d_reads = load_factor<Side::a>(stage.d_reads[warp / 2][own_pair(at).x], step);
                    d_pairs[at] = multiply(d_reads, load_factor<Side::b>(stage.errors[own_pair(at).y], step), d_pairs[at]);
                });
            }
        }
        sums.d_gate = Square::of([&](int at) { return Square::row(at) == Square::column(at) ? state_products[at] : 0.0f; }).row_sums();
        __syncthreads();
        UNROLL
        for (int at = 0; at < own_pairs; ++at) store_pair(own_pair(at), d_pairs[at]);
        __syncthreads();
        return sums;
    }

    void store_pair(int2 chunks, Square d_pair) const {
        if (chunks.x == chunks.y) {
            UNROLL
            for (int at = 0; at < Square::count; ++at) {
                const int row = Square::row(at), column = Square::column(at);
                if (warp / 2 == query && row == column) shared.diagonal[chunks.x * chunk_tokens + row] = d_pair[at];
                if (row <= column) d_pair.values[at] = 0.0f;
            }
            if constexpr (!Config::decay_per_key) d_pair = d_pair * load_square<Orientation::transposed>(shared.decays[chunks.x]);
        }
        store_in_tile(shared.products.d_pairs[warp / 2][pair_number(chunks.x, chunks.y)], 0, d_pair);
    }

    Decays<Tokens::columns> token_decays(int chunk) const {
        return Decays<Tokens::columns>::of_tokens(load_square<Orientation::transposed, Config::Gate>(shared.decays[chunk], warp));
    }

    Decays<Tokens::columns> whole_decays(int chunk) const {
        const TokenScalars& scalars = shared.scalars[chunk];
        if (!Config::decay_per_key) {
            return {Square::by_column(scalars.prefixes), Square::by_column(scalars.suffixes), Square::filled(scalars.prefixes[chunk_tokens - 1])};
        }
        auto decays = token_decays(chunk);
        UNROLL
        for (int level = 0; level < levels; ++level) decays.merge(level);
        return decays;
    }

    // The span's last token enters dg twice, with both signs and no decay. Leaving out both keeps a small dg accurate.
    Square without_last_token(const Square& terms, int chunk) const {
        return Square::of([&](int at) { return chunk * chunk_tokens + Square::column(at) == span.tokens - 1 ? 0.0f : terms[at]; });
    }

    // Adds a chunk's keys to dq and dk of the later chunks, and to the state's share of dg. Chunks go first to last.
    INLINE void add_to_later_chunks(Sums& sums, int chunk) const {
        const Chunk inputs = Chunk::load(shared, chunk, warp);
        const auto decays = whole_decays(chunk);
        const Square w = inputs.k * inputs.betas * decays.suffix;
        const Square d_gate = sums.d_gate * decays.total + without_last_token(w * select(sums.d_writes, chunk), chunk).row_sums();
        sums.d_gate = Square::by_row(d_gate[0], d_gate[2]);
        const Factor writes = Factor::of(w);
        UNROLL
        for (int later = 1; later < span_chunks; ++later) {
            if (later <= chunk) continue;
            UNROLL
            for (int reader = 0; reader < readers; ++reader) {
                Square& sum = sums.d_readers[reader][later];
                sum = multiply(writes, load_factor<Side::b>(shared.products.d_pairs[reader][pair_number(later, chunk)]), sum * decays.total);
            }
        }
    }

    void set_aside(const Sums& sums) const {
        UNROLL
        for (int at = 0; at < readers * last; ++at) {
            store_in_tile<float>(shared.products.waiting[warp][at / last][at % last], 0, sums.d_readers[at / last][at % last]);
        }
    }

    // Puts a chunk's sums in the last place, where `finish_chunk` takes them from. dw of the earlier chunks moves up too.
    void bring_up(Sums& sums, int chunk) const {
        UNROLL
        for (int reader = 0; reader < readers; ++reader) {
            sums.d_readers[reader][last] = load_square<Orientation::as_stored, float>(shared.products.waiting[warp][reader][chunk]);
        }
        UNROLL
        for (int place = last; place > 0; --place) sums.d_writes[place] = sums.d_writes[place - 1];
    }

    // Covers the pairs within a chunk. `add(factors, keeps)` adds those that it `keeps`, whose decay is the product of their
    // tokens' factors.
    template <class Add> INLINE void add_own_pairs(int chunk, Add add) const {
        if constexpr (Config::decay_per_key) {
            auto decays = token_decays(chunk);
            for_each_step<levels, Steps::apart>([&](int level) {
                add(decays.factors(level), [&](int row, int column) { return is_at_level(row, column, level); });
                decays.merge(level);
            });
        } else {
            add(Square::filled(1.0f), [](int, int) { return true; });
        }
    }

    // Adds a chunk's queries and keys to dw of the earlier chunks, and finishes its own gradients. Chunks go last to first.
    INLINE void finish_chunk(Sums& sums, int chunk) const {
        const Chunk inputs = Chunk::load(shared, chunk, warp);
        const auto whole = whole_decays(chunk);
        const auto d_pair = [&](Reader reader, int earlier) { return shared.products.d_pairs[reader][pair_number(chunk, earlier)]; };
        const Factor queries = Factor::of(inputs.q * whole.prefix), keys = Factor::of(inputs.k * whole.prefix * -1.0f);
        UNROLL
        for (int back = 1; back <= last; ++back) {
            if (back > chunk) continue;
            Square& sum = sums.d_writes[last - back];
            sum = multiply(queries, load_factor<Side::b, Orientation::transposed>(d_pair(query, chunk - back)), sum * whole.total);
            sum = multiply(keys, load_factor<Side::b, Orientation::transposed>(d_pair(key, chunk - back)), sum);
        }

        Square d_q = sums.d_readers[query][last] * whole.prefix;
        Square d_k = sums.d_readers[key][last] * whole.prefix * -1.0f;
        Square d_w = sums.d_writes[last] * whole.suffix;
        const auto add_to_readers = [&](const Square& factors, auto keeps) {
            const Factor writes = Factor::of(inputs.k * factors * inputs.betas);
            d_q = d_q + factors * multiply(writes, load_factor<Side::b>(d_pair(query, chunk)).masked(keeps));
            d_k = d_k - factors * multiply(writes, load_factor<Side::b>(d_pair(key, chunk)).masked(keeps));
        };
        const auto add_to_writes = [&](const Square& factors, auto keeps) {
            const auto turned = [&](Reader reader) { return load_factor<Side::b, Orientation::transposed>(d_pair(reader, chunk)).masked(keeps); };
            const Square from_queries = multiply(Factor::of(inputs.q * factors), turned(query));
            d_w = d_w + factors * multiply(Factor::of(inputs.k * factors * -1.0f), turned(key), from_queries);
        };
        if constexpr (Config::decay_per_key && Factor::count > 1) {
            // The split terms of dP and dA in both orientations would spill, so each orientation has a pass.
            add_own_pairs(chunk, add_to_readers);
            __syncwarp();  // Spare barrier: it keeps ptxas from holding the first pass's decays for the second.
            add_own_pairs(chunk, add_to_writes);
        } else {
            add_own_pairs(chunk, [&](const Square& factors, auto keeps) {
                add_to_readers(factors, keeps);
                add_to_writes(factors, keeps);
            });
        }

        const Square w = inputs.k * inputs.betas;
        store_d_gates(sums.d_gate, inputs.q * d_q + inputs.k * d_k - without_last_token(w * d_w, chunk), chunk);
        const Square diagonal = Square::by_column(shared.diagonal + chunk * chunk_tokens);
        d_w = d_w + diagonal * inputs.q;
        const Workspace& workspace = head.params.workspace;
        store_partial_sums(workspace.d_betas, inputs.k * d_w, chunk);
        store_columns(head.scratch(workspace.d_queries, key_columns), (d_q + diagonal * w) * head.params.scale, chunk);
        store_columns(head.scratch(workspace.d_keys, key_columns), d_k + inputs.betas * d_w, chunk);
    }

    // Sums a chunk's terms of dg from its end, on top of `carried`, which then has the whole chunk's too.
    void store_d_gates(Square& carried, const Square& terms, int chunk) const {
        Square d_g = terms, total = terms;
        UNROLL
        for (int level = 0; level < levels; ++level) {
            const Square other = of_other_half<Tokens::columns>(total, level);
            d_g = Square::of([&](int at) { return is_in_later_half<Tokens::columns>(at, level) ? d_g[at] : d_g[at] + other[at]; });
            total = total + other;
        }
        d_g = d_g + carried;
        carried = Square::by_row(carried[0] + total[0], carried[2] + total[2]);
        if constexpr (Config::decay_per_key) {
            store_columns(head.gates(head.params.d_g), d_g, chunk);
        } else {
            store_partial_sums(head.params.workspace.d_gates, d_g, chunk);
        }
    }

    template <class Rows> void store_columns(const Rows& to, const Square& by_key_column, int chunk) const {
        store_rows(to.from(span.first_token + chunk * chunk_tokens, 16 * key_step), by_key_column.transposed());
    }

    void store_partial_sums(float* sums, const Square& terms, int chunk) const {
        float* own = head.partial_sums(sums, key_steps, key_step) + span.first_token + chunk * chunk_tokens;
        terms.store_column_sums(own, span.tokens - chunk * chunk_tokens, [](float sum) { return sum; });
    }
};

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_gradients(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    const int task = blockIdx.x / parts, warp = warp_index();
    const Segment span = params.batch.segment<span_tokens>(task / params.heads);
    if (span.tokens == 0) return;
    const Head head{params, span.sequence, task % params.heads};
    const Block block{*shared_array<Shared>(0), head, span, warp, int(blockIdx.x % parts * warps + warp)};

    block.copy_inputs();
    Sums sums = block.multiply_values();
    if (block.key_step >= key_steps) return;
    NO_UNROLL
    for (int chunk = 0; chunk < block.chunks(); ++chunk) block.add_to_later_chunks(sums, chunk);
    block.set_aside(sums);
    NO_UNROLL
    for (int chunk = last; chunk >= 0; --chunk) {
        if (chunk < block.chunks()) block.finish_chunk(sums, chunk);
        if (chunk > 0) block.bring_up(sums, chunk - 1);
    }
}
