// The backward pass of the gated delta rule (arXiv 2412.06464) for any size, type and strides, token by token.
//
// With S' the decayed state that a token reads, e = v − S'ᵀk, w = β k, and dS the gradient from the later tokens:
//
//     dv = (dS + q dOᵀ)ᵀ w        dq = S' dO + w (e · dO)        dw = dS e + q (e · dO)        dk = β dw − S' dv
//     dg = rowsum(S' ∘ dS')       dS' = dS + q dOᵀ − k dvᵀ       dβ = k · dw                   dS ← diag(exp g) dS'
//
// The state's columns are independent, and so are its rows once e and dv are known. So threads first take columns
// forward for e and back for dv, and then rows forward for dq and back for dw. No state is kept for each token: dg follows
// from that of the next token, and starts afresh from a checkpoint at the end of each span. Warps have no roles, and
// there is no pipeline. `delta_finish.cu` adds up what is left in parts.
#include "delta/recurrence.cuh"
#include "flashcore/pdl.cuh"

struct Backward {
    const DeltaParams& params;
    const Head& head;
    State state;

    auto errors() const { return head.scratch(params.workspace.errors, value_columns); }

    auto d_values() const { return head.scratch(params.workspace.d_values, value_columns); }

    float d_out(int token, int value) const { return head.values(params.d_out).value(token, value); }

    float* initial(const Operand<float>& states) const { return head.state(states, head.sequence.slot); }

    // A row of S' at this token, if the token ends a span.
    float* checkpoint(int token, int key) const {
        if (token % span_tokens != span_tokens - 1 && token != head.sequence.tokens - 1) return nullptr;
        const i64 span = params.batch.first_segment<span_tokens>(head.sequence) + token / span_tokens;
        return reinterpret_cast<float*>(params.workspace.checkpoints) + ((span * params.heads + head.index) * key_dim + key) * value_dim;
    }

    void load_row(const float* from, int key) const {
        NO_UNROLL
        for (int value = 0; value < value_dim; ++value) state.load(from, key, value);
    }

    void take_column(int value) const {
        state.load_column(initial(params.initial_state), value);
        NO_UNROLL
        for (int at = 0; at < head.sequence.tokens; ++at) errors().at(at, value) = state.update_column(Token(head, at), value).x;

        state.load_column(initial(params.d_final_state), value);
        NO_UNROLL
        for (int at = head.sequence.tokens - 1; at >= 0; --at) {
            const Token token(head, at);
            float d_v = 0.0f;
            NO_UNROLL
            for (int key = 0; key < key_dim; ++key) {
                state.at(key, value) += token.q(key) * d_out(at, value);
                d_v += state.at(key, value) * token.beta * token.k(key);
            }
            NO_UNROLL
            for (int key = 0; key < key_dim; ++key) state.at(key, value) = token.decay(key) * (state.at(key, value) - token.k(key) * d_v);
            d_values().at(at, value) = d_v;
            head.values(params.d_v).at(at, value) = narrow<Element>(d_v);
        }
        state.store_column(initial(params.d_initial_state), value);
    }

    // Leaves dq, and the terms of dk and dg that come from reading S'.
    void take_row_forward(int key) const {
        load_row(initial(params.initial_state), key);
        NO_UNROLL
        for (int at = 0; at < head.sequence.tokens; ++at) {
            const Token token(head, at);
            const float decay = token.decay(key), w = token.beta * token.k(key);
            float* kept = checkpoint(at, key);
            float d_q = 0.0f, d_k = 0.0f, diagonal = 0.0f;
            NO_UNROLL
            for (int value = 0; value < value_dim; ++value) {
                const float decayed = decay * state.at(key, value), error = errors().at(at, value);
                if (kept) kept[value] = decayed;
                d_q += decayed * d_out(at, value);
                d_k -= decayed * d_values().at(at, value);
                diagonal += error * d_out(at, value);
                state.at(key, value) = decayed + w * error;
            }
            head.scratch(params.workspace.d_queries, key_columns).at(at, key) = params.scale * (d_q + w * diagonal);
            head.scratch(params.workspace.d_keys, key_columns).at(at, key) = d_k;
            head.partial_sums(params.workspace.d_gates, key_dim, key)[at] = token.q(key) * d_q + token.k(key) * d_k;
        }
    }

    void take_row_back(int key) const {
        load_row(initial(params.d_final_state), key);
        float d_g = 0.0f;
        NO_UNROLL
        for (int at = head.sequence.tokens - 1; at >= 0; --at) {
            const Token token(head, at);
            const float decay = token.decay(key), q = token.q(key), k = token.k(key);
            const float* kept = checkpoint(at, key);
            float d_w = 0.0f, diagonal = 0.0f, through_state = 0.0f;
            NO_UNROLL
            for (int value = 0; value < value_dim; ++value) {
                const float d_state = state.at(key, value), error = errors().at(at, value);
                if (kept) through_state += kept[value] * d_state;
                d_w += d_state * error;
                diagonal += error * d_out(at, value);
                state.at(key, value) = decay * (d_state + q * d_out(at, value) - k * d_values().at(at, value));
            }
            float& d_gate = head.partial_sums(params.workspace.d_gates, key_dim, key)[at];
            d_g = d_gate + (kept ? through_state : d_g - token.beta * k * d_w);
            d_gate = d_g;
            if (Config::decay_per_key) head.gates(params.d_g).at(at, key) = narrow<Config::Gate>(d_g);
            d_w += q * diagonal;
            head.scratch(params.workspace.d_keys, key_columns).at(at, key) += token.beta * d_w;
            head.partial_sums(params.workspace.d_betas, key_dim, key)[at] = k * d_w;
        }
    }
};

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_portable_backward(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    for_each_head(params, [&](const Head& head) {
        if (head.sequence.slot == no_slot) return;
        const Backward backward{params, head, State(params)};
        NO_UNROLL
        for (int value = threadIdx.x; value < value_dim; value += Config::threads) backward.take_column(value);
        __syncthreads();
        NO_UNROLL
        for (int key = threadIdx.x; key < key_dim; key += Config::threads) {
            backward.take_row_forward(key);
            backward.take_row_back(key);
        }
        __syncthreads();
    });
}
