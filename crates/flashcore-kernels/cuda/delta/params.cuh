// The one parameter of all the delta rule's kernels, and the matrices of one head and sequence that it leads to.
#pragma once
#include "config.cuh"
#include "delta/batch.cuh"

using Element = Config::Element;

constexpr int key_dim = Config::key_dim, value_dim = Config::value_dim;
// In the workspace and on the tensor cores, head sizes are padded to whole steps of 16 columns.
constexpr int key_steps = ceil_div(key_dim, 16), value_steps = ceil_div(value_dim, 16);
constexpr int key_columns = 16 * key_steps, value_columns = 16 * value_steps;
// The backward pass keeps a checkpoint of the state for each span of this many tokens.
constexpr int span_tokens = 64;
constexpr float l2_epsilon = 1e-6f;

// Rows of tokens in global memory. If it is aligned, each row is contiguous and consists of whole 16-byte pieces.
template <class T, bool Aligned> struct Matrix {
    T* data;
    i64 row_stride, column_stride;
    int rows, columns;

    T& at(int row, int column) const { return data[row * row_stride + column * (Aligned ? 1 : column_stride)]; }

    float value(int row, int column) const { return widen(at(row, column)); }

    // The part from this element on, which may be empty.
    Matrix from(int row, int column = 0) const {
        return {&at(row, column), row_stride, column_stride, rows - row, columns - column};
    }
};

// What launches leave for each other. `workspace.rs` has the sizes, and each kernel uses only some parts.
struct Workspace {
    // For each chunk and head: see `record.cuh`.
    u8* records;
    // For each span and head, the state before it and the gradient of the state after it.
    u8* checkpoints;
    // For each head and token: E, and the gradients of the normalised q and k.
    Config::Partial *errors, *d_queries, *d_keys;
    // As `[head, part, token]`, sums over a part of the key columns.
    float *d_betas, *d_gates;
    // The portable kernels' state for each block, and their unrounded gradient of v.
    float *states, *d_values;
};

// Tensors are `[batch, head, token, column]`, and states `[slot, head, key column, value column]`. A state that the call
// lacks is null. With a pool, `initial_state` and `final_state` are both the pool.
struct DeltaParams {
    Batch batch;
    Operand<Element> q, k, v, out, d_out, d_q, d_k, d_v;
    Operand<Config::Gate> g, d_g;
    Operand<Config::Beta> beta, d_beta;
    Operand<float> initial_state, final_state, d_initial_state, d_final_state;
    Workspace workspace;
    int heads, group_size;
    float scale;
};

// A value head of a sequence.
struct Head {
    const DeltaParams& params;
    Sequence sequence;
    int index;

    // Its rows of q, k or their gradients.
    auto keys(const Operand<Element>& tensor) const { return rows<Config::aligned>(tensor, index / params.group_size, key_dim); }

    // Its rows of v, the output or their gradients.
    auto values(const Operand<Element>& tensor) const { return rows<Config::aligned>(tensor, index, value_dim); }

    auto gates(const Operand<Config::Gate>& tensor) const {
        return rows<Config::aligned && Config::decay_per_key>(tensor, index, Config::decay_per_key ? key_dim : 1);
    }

    auto betas(const Operand<Config::Beta>& tensor) const { return rows<false>(tensor, index, 1); }

    // Its rows of a part of the workspace that is `[head, token, column]`.
    template <class T> Matrix<T, true> scratch(T* part, int columns) const {
        return {part + (i64(index) * params.batch.rows + first_row()) * columns, columns, 1, sequence.tokens, columns};
    }

    // Its tokens' sums over one of `parts` parts of the key columns.
    float* partial_sums(float* sums, int parts, int part) const {
        return sums + (i64(index) * parts + part) * params.batch.rows + first_row();
    }

    // Its state in a slot, or null.
    float* state(const Operand<float>& states, int slot) const { return states.data ? states.row(slot, index, 0) : nullptr; }

    // By a warp, for a sequence that is not computed: fills `count` columns of the output.
    void fill_output(int first_column, int count) const {
        const auto out = values(params.out).from(0, first_column);
        NO_UNROLL
        for (int token = 0; token < out.rows; ++token) {
            NO_UNROLL
            for (int column = lane_index(); column < min(count, out.columns); column += 32) {
                out.at(token, column) = narrow<Element>(sequence.filler);
            }
        }
    }

  private:
    int first_row() const { return sequence.batch * params.batch.tokens + sequence.start; }

    template <bool Aligned, class T> Matrix<T, Aligned> rows(const Operand<T>& tensor, int head, int columns) const {
        return {tensor.row(sequence.batch, head, sequence.start), tensor.row_stride, tensor.column_stride, sequence.tokens, columns};
    }
};

// The place of an element in a state.
constexpr int state_offset(int key, int value) { return Config::value_first ? value * key_dim + key : key * value_dim + value; }

// What a row of q or k is multiplied by, from the sum of its squares.
inline float inverse_norm(float sum_of_squares) { return Config::l2_norm ? rsqrtf(sum_of_squares + l2_epsilon) : 1.0f; }

inline float decay_of(float gate) { return fast_exp2(gate * log2_e); }
