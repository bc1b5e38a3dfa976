// What the two portable kernels share: the recurrence for one value column of a state in global memory.
#pragma once
#include "delta/params.cuh"

// One token of one head, with q and k normalised and q scaled.
struct Token {
    const Head& head;
    int index;
    float query_norm, key_norm, beta;

    Token(const Head& head, int index)
        : head(head), index(index), query_norm(head.params.scale * norm(head.params.q)), key_norm(norm(head.params.k)),
          beta(head.betas(head.params.beta).value(index, 0)) {}

    float q(int key) const { return query_norm * head.keys(head.params.q).value(index, key); }

    float k(int key) const { return key_norm * head.keys(head.params.k).value(index, key); }

    float decay(int key) const { return decay_of(head.gates(head.params.g).value(index, Config::decay_per_key ? key : 0)); }

  private:
    float norm(const Operand<Element>& tensor) const {
        float squares = 0.0f;
        NO_UNROLL
        for (int key = 0; Config::l2_norm && key < key_dim; ++key) {
            const float x = head.keys(tensor).value(index, key);
            squares += x * x;
        }
        return inverse_norm(squares);
    }
};

// The block's own state in the workspace. A thread works on whole rows or on whole columns of it.
struct State {
    float* values;

    explicit State(const DeltaParams& params) : values(params.workspace.states + i64(blockIdx.x) * key_dim * value_dim) {}

    float& at(int key, int value) const { return values[key * value_dim + value]; }

    // A missing state is zeros.
    void load(const float* from, int key, int value) const { at(key, value) = from ? from[state_offset(key, value)] : 0.0f; }

    void load_column(const float* from, int value) const {
        NO_UNROLL
        for (int key = 0; key < key_dim; ++key) load(from, key, value);
    }

    void store_column(float* to, int value) const {
        NO_UNROLL
        for (int key = 0; to && key < key_dim; ++key) to[state_offset(key, value)] = at(key, value);
    }

    // Takes a token into a column. Returns its error `v − Sᵀk` and its output.
    float2 update_column(const Token& token, int value) const {
        float error = token.head.values(token.head.params.v).value(token.index, value), out = 0.0f;
        NO_UNROLL
        for (int key = 0; key < key_dim; ++key) {
            at(key, value) *= token.decay(key);
            error -= at(key, value) * token.k(key);
        }
        NO_UNROLL
        for (int key = 0; key < key_dim; ++key) {
            at(key, value) += token.beta * token.k(key) * error;
            out += at(key, value) * token.q(key);
        }
        return {error, out};
    }
};

// The grid is small, so that the states in the workspace are few. Each block takes heads of sequences in turn.
template <class Work> INLINE inline void for_each_head(const DeltaParams& params, Work work) {
    NO_UNROLL
    for (u32 task = blockIdx.x; task < params.batch.sequences * params.heads; task += gridDim.x) {
        work(Head{params, params.batch.sequence(task / params.heads), int(task % params.heads)});
    }
}
