// out[t] = Σ_k weights[t, k] · results[places[t, k]], summed in f32. A thread has one piece of one token's columns.
#include "config.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/operand.cuh"

struct Params {
    Operand<const Config::Result> results;
    Operand<const u32> places;
    Operand<const Config::Weight> weights;
    Operand<Config::Out> out;
    Divisor pieces;
    u32 threads, top_k, rows;
};

// Neighbouring columns, which are loaded and stored in units of up to 16 bytes.
template <class T> struct alignas(Config::piece > 1 ? 16 : sizeof(T)) Piece {
    T each[Config::piece];
};

extern "C" __global__ void __launch_bounds__(Config::threads) unpermute(const __grid_constant__ Params params) {
    pdl_wait();
    u32 token = blockIdx.x * Config::threads + threadIdx.x;
    if (token >= params.threads) return;
    const u32 column = params.pieces.take(token) * Config::piece;

    float sums[Config::piece] = {};
#pragma unroll 4
    for (u32 choice = 0; choice < params.top_k; ++choice) {
        const u32 place = *params.places.at(0, 0, token, choice);
        const bool is_row = place < params.rows;
        const float weight = is_row ? widen(*params.weights.at(0, 0, token, choice)) : __int_as_float(0x7fffffff);
        const auto piece = *reinterpret_cast<const Piece<Config::Result>*>(params.results.at(0, 0, is_row ? place : 0, column));
        UNROLL
        for (int at = 0; at < Config::piece; ++at) sums[at] = fmaf(weight, widen(piece.each[at]), sums[at]);
    }
    Piece<Config::Out> piece;
    UNROLL
    for (int at = 0; at < Config::piece; ++at) piece.each[at] = narrow<Config::Out>(sums[at]);
    *reinterpret_cast<Piece<Config::Out>*>(params.out.at(0, 0, token, column)) = piece;
}
