// The gated delta rule token by token, for decoding and for draft tokens (Gated DeltaNet, arXiv 2412.06464):
//
//     S ← diag(exp g) S        e = β (v − Sᵀk)        S ← S + k eᵀ        out = scale · Sᵀq
//
// Memory bounds it, so the state is read once and written once, in place if it is in a pool. Its value columns are
// independent. Each warp keeps 16 of them in registers, as blocks of 4x4 that are four 16-byte accesses in either layout,
// and sums over the key columns by shuffles. All of a thread's loads of the state are in flight at once. Meanwhile the
// block's warps share out the first tokens, normalise them, and leave them in shared memory for each other.
#include "delta/params.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/shared_memory.cuh"
#include "flashcore/warp.cuh"

constexpr int warps = Config::threads / 32;
constexpr int block_columns = 16 * warps, slices = ceil_div(value_dim, block_columns);
// Eight lanes lie along the keys, so a round of blocks covers 32 key columns.
constexpr int rounds = ceil_div(key_dim, 32);

struct alignas(16) Token {
    float q[32 * rounds], k[32 * rounds], decays[32 * rounds];
    float v[block_columns];
    float beta;
};
static_assert(warps * sizeof(Token) == Config::shared_bytes);

// By one warp.
inline void stage_token(Token& staged, const Head& head, int token, int first_column) {
    const DeltaParams& params = head.params;
    float q[rounds], k[rounds], g[rounds], q_squares = 0.0f, k_squares = 0.0f;
    UNROLL
    for (int round = 0; round < rounds; ++round) {
        const int column = 32 * round + lane_index();
        const bool exists = column < key_dim;
        q[round] = exists ? head.keys(params.q).value(token, column) : 0.0f;
        k[round] = exists ? head.keys(params.k).value(token, column) : 0.0f;
        g[round] = exists ? head.gates(params.g).value(token, Config::decay_per_key ? column : 0) : 0.0f;
        q_squares += q[round] * q[round];
        k_squares += k[round] * k[round];
    }
    UNROLL
    for (int first = 0; first < block_columns; first += 32) {
        const int column = first_column + first + lane_index();
        staged.v[first + lane_index()] = column < value_dim ? head.values(params.v).value(token, column) : 0.0f;
    }
    if (lane_index() == 0) staged.beta = head.betas(params.beta).value(token, 0);
    const float q_norm = params.scale * inverse_norm(warp_float_sum(q_squares)), k_norm = inverse_norm(warp_float_sum(k_squares));
    UNROLL
    for (int round = 0; round < rounds; ++round) {
        const int column = 32 * round + lane_index();
        staged.q[column] = q[round] * q_norm;
        staged.k[column] = k[round] * k_norm;
        staged.decays[column] = decay_of(g[round]);
    }
}

// A thread's part of the state.
struct State {
    // By round, key column and value column.
    float values[rounds][4][4];
    // Its first value column in the whole state.
    int first_value;

    static int first_key(int round) { return 32 * round + lane_index() / 4 * 4; }

    INLINE void load(const float* from) {
        for_each_line([&](int offset, int count, float& x, float& y, float& z, float& w) {
            float4 four{};
            if (!from) count = 0;
            if (Config::aligned) {
                if (count > 0) four = *reinterpret_cast<const float4*>(from + offset);
            } else {
                const auto element = [&](int at) { return at < count ? from[offset + at] : 0.0f; };
                four = {element(0), element(1), element(2), element(3)};
            }
            x = four.x, y = four.y, z = four.z, w = four.w;
        });
    }

    INLINE void store(float* to) {
        for_each_line([&](int offset, int count, float x, float y, float z, float w) {
            if (Config::aligned) {
                if (count > 0) store_global(to + offset, x, y, z, w);
            } else {
                const float four[4] = {x, y, z, w};
                UNROLL
                for (int at = 0; at < 4; ++at) {
                    if (at < count) to[offset + at] = four[at];
                }
            }
        });
    }

    // Takes a token, and returns the output for the value column `lane / 4 % 4` of this thread's four.
    INLINE float update(const Token& token) {
        float errors[4], predicted[4] = {}, out[4] = {};
        for_each_row(token.decays, token.k, [&](float (&row)[4], float decay, float k, int column) {
            row[column] *= decay;
            predicted[column] += row[column] * k;
        });
        load_shared_four(errors, u32(__cvta_generic_to_shared(token.v + first_value % block_columns)));
        UNROLL
        for (int column = 0; column < 4; ++column) errors[column] = token.beta * (errors[column] - sum_over_keys(predicted[column]));
        for_each_row(token.k, token.q, [&](float (&row)[4], float k, float q, int column) {
            row[column] += k * errors[column];
            out[column] += row[column] * q;
        });
        float own = 0.0f;
        UNROLL
        for (int column = 0; column < 4; ++column) {
            const float sum = sum_over_keys(out[column]);
            if (column == lane_index() / 4 % 4) own = sum;
        }
        return own;
    }

  private:
    static float sum_over_keys(float value) {
        UNROLL
        for (int distance = 4; distance < 32; distance *= 2) value += __shfl_xor_sync(all_lanes, value, distance);
        return value;
    }

    // Visits each element with two numbers of its key column.
    template <class Visit> INLINE void for_each_row(const float* firsts, const float* seconds, Visit visit) {
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            float first[4], second[4];
            load_shared_four(first, u32(__cvta_generic_to_shared(firsts + first_key(round))));
            load_shared_four(second, u32(__cvta_generic_to_shared(seconds + first_key(round))));
            UNROLL
            for (int at = 0; at < 16; ++at) visit(values[round][at / 4], first[at / 4], second[at / 4], at % 4);
        }
    }

    // Visits each four elements that are neighbours in memory, with their offset and how many of them exist.
    template <class Visit> INLINE void for_each_line(Visit visit) {
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            UNROLL
            for (int line = 0; line < 4; ++line) {
                float (&block)[4][4] = values[round];
                if constexpr (Config::value_first) {
                    const int key = first_key(round), value = first_value + line;
                    visit(state_offset(key, value), value < value_dim ? key_dim - key : 0, block[0][line], block[1][line], block[2][line], block[3][line]);
                } else {
                    const int key = first_key(round) + line, value = first_value;
                    visit(state_offset(key, value), key < key_dim ? value_dim - value : 0, block[line][0], block[line][1], block[line][2], block[line][3]);
                }
            }
        }
    }
};

INLINE inline void recur(const Head& head, int first_column) {
    const DeltaParams& params = head.params;
    const Sequence& sequence = head.sequence;
    const int warp = warp_index();
    State state;
    state.first_value = first_column + 16 * warp + lane_index() % 4 * 4;
    state.load(head.state(params.initial_state, sequence.slot));

    Token* staged = shared_array<Token>(0);
    const int own_column = state.first_value + lane_index() / 4;
    NO_UNROLL
    for (int token = 0; token < sequence.tokens; ++token) {
        if (token % warps == 0) {
            if (token > 0) __syncthreads();
            if (token + warp < sequence.tokens) stage_token(staged[warp], head, token + warp, first_column);
            __syncthreads();
        }
        const float out = state.update(staged[token % warps]);
        if (lane_index() < 16 && own_column < value_dim) head.values(params.out).at(token, own_column) = narrow<Element>(out);
        if (!Config::state_per_token) continue;
        if (const int slot = params.batch.draft_slot(sequence, token); slot != no_slot) state.store(head.state(params.final_state, slot));
    }
    if (!Config::state_per_token && params.final_state.data) state.store(head.state(params.final_state, sequence.slot));
}

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_recurrent(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    const int first_column = blockIdx.x % slices * block_columns, task = blockIdx.x / slices;
    if (task / params.heads < params.batch.sequences) {
        const Head head{params, params.batch.sequence(task / params.heads), task % params.heads};
        if (head.sequence.slot != no_slot) {
            recur(head, first_column);
        } else if (warp_index() == 0) {
            head.fill_output(first_column, block_columns);
        }
    }
    params.batch.clear_padding(params.out, params.heads, value_dim);
    params.batch.report_shared_slots();
}
