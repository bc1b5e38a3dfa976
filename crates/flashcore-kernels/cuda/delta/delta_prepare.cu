// The first launch of the chunked delta rule: all that a chunk of 16 tokens needs and that does not depend on the state.
// It follows "Parallelizing Linear Transformers with the Delta Rule over Sequence Length" (arXiv 2406.06484), with the
// decays of Gated DeltaNet (arXiv 2412.06464) and of Kimi Delta Attention (arXiv 2510.26692).
//
// With q and k normalised, q scaled, w_j = β_j k_j, a = exp g, and Γ_ij = Π_{j < t ≤ i} a_t for each key column:
//
//     A_ij = Σ_d k_id w_jd Γ_ijd  for j < i        M = (I + A)⁻¹
//     P_ij = Σ_d q_id w_jd Γ_ijd  for j ≤ i
//     Q⁺_i = q_i Γ_i0,  K⁺_i = k_i Γ_i0            decayed from the chunk's start
//     W⁻_j = w_j Γ_Cj,  D = Γ_C0                   decayed to its end
//
// A block is one warp, and has one chunk of one head. It copies q, k and g to shared memory in one go, so the pipeline
// is the SM's other blocks. A and P come from the tensor cores. Then each of 16 lanes finds a column of M by forward
// substitution in f32, while the other 16 hold the columns of P. `record.cuh` has the layout of the results.
#include "delta/record.cuh"
#include "flashcore/pdl.cuh"

// A beside P, in rows that are padded against bank conflicts.
constexpr int pairs_stride = 2 * chunk_tokens + 8;

struct Shared {
    float pairs[chunk_tokens][pairs_stride];
    u8 q[record::key_tile_bytes], k[record::key_tile_bytes];
    u8 g[Config::decay_per_key ? key_steps * square_bytes<Config::Gate> : 16];
};
static_assert(sizeof(Shared) == Config::shared_bytes);

// A number for each token, along the rows of a square.
struct Norms {
    Square query, key;
    // The diagonal of P, before β.
    Square query_dot_key;
};

// Before the mask, and with a decay for each head also before Γ and the factor of w.
struct Pairs {
    Square a, p;
};

inline Norms find_norms(const Shared& shared, float scale) {
    Square qq{}, kk{}, qk{};
    _Pragma("unroll 4")
    for (int step = 0; step < key_steps; ++step) {
        const Square q = load_square(shared.q, step), k = load_square(shared.k, step);
        qq = qq + q * q;
        kk = kk + k * k;
        qk = qk + q * k;
    }
    qq = qq.row_sums();
    kk = kk.row_sums();
    const Square query = Square::of([&](int at) { return scale * inverse_norm(qq[at]); });
    const Square key = Square::of([&](int at) { return inverse_norm(kk[at]); });
    return {query, key, Config::decay_per_key ? qk.row_sums() * query * key : Square{}};
}

inline Pairs multiply_undecayed(const Shared& shared, const Norms& norms) {
    Pairs pairs{};
    _Pragma("unroll 4")
    for (int step = 0; step < key_steps; ++step) {
        const Factor k = load_factor<Side::b>(shared.k, step);
        pairs.a = multiply(k, k, pairs.a);
        pairs.p = multiply(load_factor<Side::a>(shared.q, step), k, pairs.p);
    }
    return {pairs.a * norms.key, pairs.p * norms.query};
}

// Also writes the decayed tiles and D.
inline Pairs multiply_decayed(const Shared& shared, const Norms& norms, const Square& betas, bool omits_first_gate, u8* result) {
    Pairs of_level[levels] = {};
    NO_UNROLL
    for (int step = 0; step < key_steps; ++step) {
        const Square q = load_square(shared.q, step) * norms.query, k = load_square(shared.k, step) * norms.key;
        const Square gates = load_square<Orientation::as_stored, Config::Gate>(shared.g, step);
        const Square g = Square::of([&](int at) { return omits_first_gate && Square::row(at) == 0 ? 0.0f : gates[at]; });
        auto decays = Decays<Tokens::rows>::of_tokens(g);
        UNROLL
        for (int level = 0; level < levels; ++level) {
            const Square factors = decays.factors(level);
            const Factor keys = Factor::of(k * factors);
            of_level[level].a = multiply(keys, keys, of_level[level].a);
            of_level[level].p = multiply(Factor::of(q * factors), keys, of_level[level].p);
            decays.merge(level);
        }
        store_in_tile(result + record::queries, step, q * decays.prefix);
        store_in_tile(result + record::read_keys, step, k * decays.prefix);
        store_in_tile(result + record::write_keys, step, k * betas * decays.suffix);
        // D scales the state at every chunk, so it is rounded once and not for each token.
        g.store_column_sums(reinterpret_cast<float*>(result + record::decay) + 16 * step, 16, [](float sum) { return decay_of(sum); });
    }
    Pairs pairs = {{}, norms.query_dot_key};
    UNROLL
    for (int level = 0; level < levels; ++level) {
        UNROLL
        for (int at = 0; at < Square::count; ++at) {
            if (!is_at_level(Square::row(at), Square::column(at), level)) continue;
            pairs.a.values[at] = of_level[level].a[at];
            pairs.p.values[at] = of_level[level].p[at];
        }
    }
    return pairs;
}

// The number of this lane's token, from a square that has one for each row.
inline float of_own_token(const Square& by_row) {
    const int source = 4 * (lane_index() % 8);
    const float top = __shfl_sync(all_lanes, by_row[0], source), bottom = __shfl_sync(all_lanes, by_row[2], source);
    return lane_index() & 8 ? bottom : top;
}

// Replaces a column of A by that of (I + A)⁻¹, in the lanes that have one.
inline void invert(Shared& shared, float (&column)[chunk_tokens], bool has_a) {
    UNROLL
    for (int row = 0; row < chunk_tokens; ++row) shared.pairs[row][lane_index()] = column[row];
    __syncwarp();
    UNROLL
    for (int row = 0; row < chunk_tokens; ++row) {
        float solved = row == lane_index() ? 1.0f : 0.0f;
        UNROLL
        for (int first = 0; first < row; first += 4) {
            float four[4];
            load_shared_four(four, shared_address(&shared.pairs[row][first]));
            UNROLL
            for (int at = first; at < first + 4 && at < row; ++at) solved -= four[at - first] * column[at];
        }
        if (has_a) column[row] = solved;
    }
}

template <class T = Element> inline void store_tile_row(u8* tile, int row, const float (&values)[chunk_tokens]) {
    UNROLL
    for (int column = 0; column < chunk_tokens; column += 16 / sizeof(T)) {
        const float* x = values + column;
        u8* piece = tile + tile_offset<T>(row, column);
        if constexpr (sizeof(T) == 2) {
            store_global(piece, uint4{pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])});
        } else {
            store_global(piece, x[0], x[1], x[2], x[3]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_prepare(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    const Segment chunk = params.batch.segment<chunk_tokens>(blockIdx.x / params.heads);
    if (chunk.tokens == 0) return;
    const Head head{params, chunk.sequence, int(blockIdx.x % params.heads)};
    u8* result = record::of(head, chunk.first_token / chunk_tokens);
    Shared& shared = *shared_array<Shared>(0);

    copy_tile<key_columns>(shared.q, head.keys(params.q).from(chunk.first_token));
    copy_tile<key_columns>(shared.k, head.keys(params.k).from(chunk.first_token));
    if constexpr (Config::decay_per_key) copy_tile<key_columns>(shared.g, head.gates(params.g).from(chunk.first_token));
    const int token = lane_index() % chunk_tokens;
    const bool has_token = token < chunk.tokens, has_a = lane_index() < chunk_tokens;
    const float beta = has_token ? head.betas(params.beta).value(chunk.first_token + token, 0) : 0.0f;
    const float given_gate = has_token && !Config::decay_per_key ? head.gates(params.g).value(chunk.first_token + token, 0) : 0.0f;
    const bool omits_first_gate = record::omits_first_decay && chunk.first_token == 0;
    const float gate = omits_first_gate && token == 0 ? 0.0f : given_gate;
    wait_for_copies();
    __syncwarp();  // Spare barrier: only f32 needs it, since `ldmatrix` is the first to read 16-bit tiles.

    const Norms norms = find_norms(shared, params.scale);
    Pairs pairs;
    if constexpr (Config::decay_per_key) {
        const float top = __shfl_sync(all_lanes, beta, Square::row(0)), bottom = __shfl_sync(all_lanes, beta, Square::row(2));
        pairs = multiply_decayed(shared, norms, Square::by_row(top, bottom), omits_first_gate, result);
    } else {
        pairs = multiply_undecayed(shared, norms);
    }
    UNROLL
    for (int at = 0; at < Square::count; at += 2) {
        const u32 place = shared_address(&shared.pairs[Square::row(at)][Square::column(at)]);
        store_shared(place, pairs.a[at], pairs.a[at + 1]);
        store_shared(place + chunk_tokens * sizeof(float), pairs.p[at], pairs.p[at + 1]);
    }
    __syncwarp();

    // Each lane takes its token's column. Sums of gates all have one sign, so nothing cancels in them.
    const float query_norm = of_own_token(norms.query), key_norm = of_own_token(norms.key);
    const float weight = Config::decay_per_key ? beta : beta * key_norm;
    float column[chunk_tokens], pair_decays[chunk_tokens];
    float gates_through = 0.0f, gates_after = 0.0f;
    UNROLL
    for (int row = 0; row < chunk_tokens; ++row) {
        float pair = shared.pairs[row][lane_index()] * weight;
        if constexpr (!Config::decay_per_key) {
            const float row_gate = __shfl_sync(all_lanes, gate, row);
            gates_through += row <= token ? row_gate : 0.0f;
            gates_after += row > token ? row_gate : 0.0f;
            pair_decays[row] = decay_of(gates_after);
            pair *= pair_decays[row];
        }
        column[row] = row >= token + has_a ? pair : 0.0f;
    }
    invert(shared, column, has_a);
    store_tile_row(result + (has_a ? record::inverse : record::scores), token, column);
    const float omitted_gate = omits_first_gate ? __shfl_sync(all_lanes, given_gate, 0) : 0.0f;

    if (!has_a) return;
    if constexpr (!Config::decay_per_key) {
        const auto vector = [&](u32 offset) -> float& { return reinterpret_cast<float*>(result + offset)[token]; };
        vector(record::decay) = decay_of(gates_through + gates_after);
        vector(record::read_weights) = key_norm * decay_of(gates_through);
        vector(record::write_weights) = weight * decay_of(gates_after);
        vector(record::query_weights) = query_norm * decay_of(gates_through);
    }
    if constexpr (Config::backward) {
        TokenScalars& scalars = *reinterpret_cast<TokenScalars*>(result + record::scalars);
        scalars.query_norms[token] = query_norm;
        scalars.key_norms[token] = key_norm;
        scalars.betas[token] = beta;
        scalars.prefixes[token] = decay_of(omits_first_gate ? omitted_gate + gates_through : gates_through);
        scalars.suffixes[token] = decay_of(gates_after);
        if constexpr (!Config::decay_per_key) store_tile_row(result + record::pair_decays, token, pair_decays);
    }
}
