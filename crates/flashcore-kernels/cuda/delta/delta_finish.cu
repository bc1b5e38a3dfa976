// The last launch of the delta rule's backward pass. It adds up, in a fixed order, what earlier launches left in parts:
// dq and dk over the value heads that share a key head (GQA), and dβ and a head's dg over the key columns. Then it takes
// dq and dk back through the L2 normalisation. With r = 1 / √(Σx² + ε) and x̂ = r x,
//
//     dx = r (dx̂ − x̂ (x̂ · dx̂))
//
// Each warp has one token of one key head, and there is no pipeline. Rows outside every sequence get zeros.
#include "delta/params.cuh"
#include "flashcore/float8.cuh"
#include "flashcore/global_sync.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/warp.cuh"

constexpr int warps = Config::threads / 32;
// The columns that a lane takes at once, and how often.
constexpr int width = Config::aligned ? 4 : 1, rounds = ceil_div(key_dim, 32 * width);

// Adds the `width` elements from `first` on to `sums`.
template <class T> inline void add_vector(float (&sums)[width], const T& first) {
    if constexpr (width == 1) {
        sums[0] += widen(first);
    } else {
        float4 four;
        if constexpr (sizeof(T) == 2) {
            const uint2 pairs = reinterpret_cast<const uint2&>(first);
            four = {unpack<T>(pairs.x).x, unpack<T>(pairs.x).y, unpack<T>(pairs.y).x, unpack<T>(pairs.y).y};
        } else {
            four = reinterpret_cast<const float4&>(first);
        }
        add_four(sums, four);
    }
}

template <class T> inline void store_vector(T& first, const float* values) {
    if constexpr (width == 1) {
        first = narrow<T>(values[0]);
    } else if constexpr (sizeof(T) == 2) {
        store_global(&first, pack<T>(values[0], values[1]), pack<T>(values[2], values[3]));
    } else {
        store_global(&first, values[0], values[1], values[2], values[3]);
    }
}

// `first` is the first value head of its group, with a sequence of just this token.
inline void finish_row(const Head& first, const Operand<Element>& input, Config::Partial* parts, const Operand<Element>& output) {
    float x[rounds][width] = {}, d_x[rounds][width] = {};
    const auto for_each_vector = [](auto visit) {
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            const int column = (32 * round + lane_index()) * width;
            if (column < key_dim) visit(round, column);
        }
    };
    if (Config::l2_norm) for_each_vector([&](int round, int column) { add_vector(x[round], first.keys(input).at(0, column)); });
    for (int in_group = 0; in_group < first.params.group_size; ++in_group) {
        const auto part = Head{first.params, first.sequence, first.index + in_group}.scratch(parts, key_columns);
        for_each_vector([&](int round, int column) { add_vector(d_x[round], part.at(0, column)); });
    }
    float norm = 1.0f, along_x = 0.0f;
    if (Config::l2_norm) {
        float squares = 0.0f, dot = 0.0f;
        UNROLL
        for (int at = 0; at < rounds * width; ++at) {
            squares += x[at / width][at % width] * x[at / width][at % width];
            dot += x[at / width][at % width] * d_x[at / width][at % width];
        }
        norm = inverse_norm(warp_float_sum(squares));
        along_x = warp_float_sum(dot) * norm * norm;
    }
    for_each_vector([&](int round, int column) {
        float result[width];
        UNROLL
        for (int at = 0; at < width; ++at) result[at] = norm * (d_x[round][at] - x[round][at] * along_x);
        store_vector(first.keys(output).at(0, column), result);
    });
}

template <class T> inline void finish_scalar(const Head& head, float* sums, T& result) {
    float sum = 0.0f;
    for (int part = lane_index(); part < Config::key_parts; part += 32) sum += *head.partial_sums(sums, Config::key_parts, part);
    sum = warp_float_sum(sum);
    if (lane_index() == 0) result = narrow<T>(sum);
}

extern "C" __global__ void __launch_bounds__(Config::threads, 1) delta_finish(const __grid_constant__ DeltaParams params) {
    pdl_wait();
    const Batch& batch = params.batch;
    const int key_heads = params.heads / params.group_size;
    batch.clear_padding(params.d_q, key_heads, key_dim);
    batch.clear_padding(params.d_k, key_heads, key_dim);
    batch.clear_padding(params.d_v, params.heads, value_dim);
    batch.clear_padding(params.d_g, params.heads, Config::decay_per_key ? key_dim : 1);
    batch.clear_padding(params.d_beta, params.heads, 1);

    // A block has neighbouring tokens, whose partial sums share their sectors.
    const u32 row = blockIdx.x / key_heads * warps + warp_index();
    if (row >= batch.rows) return;
    const int token = row % batch.tokens;
    if (const int2 covered = batch.covered(); token < covered.x || token >= covered.y) return;
    const Head first{params, {0, int(row / batch.tokens), token, 1}, int(blockIdx.x % key_heads * params.group_size)};
    finish_row(first, params.q, params.workspace.d_queries, params.d_q);
    finish_row(first, params.k, params.workspace.d_keys, params.d_k);
    for (int in_group = 0; in_group < params.group_size; ++in_group) {
        const Head head{params, first.sequence, first.index + in_group};
        finish_scalar(head, params.workspace.d_betas, head.betas(params.d_beta).at(0, 0));
        if (!Config::decay_per_key) finish_scalar(head, params.workspace.d_gates, head.gates(params.d_g).at(0, 0));
    }
}
