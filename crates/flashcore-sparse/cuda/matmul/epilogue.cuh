// Turns sums into outputs: activation(alpha * sum + beta * old + bias). A gate's is then multiplied by its
// partner's, which is not activated. A feature that is off compiles to nothing.
#pragma once
#include "matmul/quantized.cuh"

// Numbered as in `options.rs`.
enum Activation { identity, relu, gelu, silu };

inline float activate(float x) {
    if (Config::activation == relu) return x < 0.0f ? 0.0f : x;
    if (Config::activation == silu) return x * fast_reciprocal(1.0f + fast_exp2(-log2_e * x));
    if (Config::activation == gelu) {
        // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17: within 7.5e-8.
        const float t = fast_reciprocal(1.0f + 0.2316419f * fabsf(x));
        const float series =
            t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f))));
        const float tail = series * fast_exp2(-0.5f * log2_e * x * x);
        return x * (x < 0.0f ? tail : 1.0f - tail);
    }
    return x;
}

template <class T> inline T* element(const Operand<T>& of, const Tile& tile, int row, int column) {
    return of.at(tile.batch, tile.job.plane, tile.output_corner(0) + row, tile.output_corner(1) + column);
}

inline float* part_element(const Params& params, const Tile& tile, int part, int row, int column) {
    return params.parts.at(tile.batch, part, tile.start[0] + row, tile.start[1] + column);
}

inline bool is_part(const Tile& tile) { return Config::split && tile.job.part >= 0; }

// An output's bias, and its partner's if it is gated. An expert has the same for all its tokens.
inline float2 load_biases(const Params& params, const Tile& tile, int row, int column) {
    if (Config::row_groups) (token_side ? column : row) = 0;
    // Tokens after the last group have no bias.
    if (!Config::biased || !tile.has(row, column) || (Config::row_groups && tile.steps() == 0)) return {};
    const auto* bias = element(params.bias, tile, row, column);
    const i64 stride = weight_side ? params.bias.column_stride : params.bias.row_stride;
    return {widen(*bias), Config::gated ? widen(bias[params.outer[weight_side] * stride]) : 0.0f};
}

inline float before_activation(const Params& params, const Tile& tile, int row, int column, float sum, float bias) {
    if (Config::has_matrix_scale) sum *= tile.matrix_scale;
    if (folding_headroom != 1.0f) sum *= folding_headroom;
    if (Config::scaled) sum *= params.alpha;
    if (Config::reads_output && tile.has(row, column)) sum += params.beta * widen(*element(params.out, tile, row, column));
    return Config::biased ? sum + bias : sum;
}

inline float finish(const Params& params, const Tile& tile, int row, int column, float sum, float partner, float2 biases) {
    const float activated = activate(before_activation(params, tile, row, column, sum, biases.x));
    return Config::gated ? activated * before_activation(params, tile, row, column, partner, biases.y) : activated;
}

inline float finish(const Params& params, const Tile& tile, int row, int column, float sum, float partner) {
    return finish(params, tile, row, column, sum, partner, load_biases(params, tile, row, column));
}

inline void store_sum(const Params& params, const Tile& tile, int row, int column, float sum, float partner = 0.0f) {
    if (!tile.has(row, column)) return;
    if (is_part(tile)) {
        *part_element(params, tile, tile.job.part, row, column) = sum;
    } else {
        *element(params.out, tile, row, column) = narrow<Output>(finish(params, tile, row, column, sum, partner));
    }
}

// This thread's row and column, in a kernel with a thread for each output. Neighbours in memory go to neighbouring threads,
// and in a swapped product those lie down a column.
inline int2 own_output() {
    const int thread = threadIdx.x;
    if (Config::swapped) return {thread % Side<0>::outputs, thread / Side<0>::outputs};
    return {thread / Side<1>::outputs, thread % Side<1>::outputs};
}
