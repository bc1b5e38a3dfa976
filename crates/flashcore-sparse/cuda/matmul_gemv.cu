// GEMV for up to 8 tokens: out = epilogue(Σ weights · tokensᵀ). Decoding has only to read its weights once, as fast as
// memory gives them.
//
// Warps: a block has 16 rows of a job. Its warps split k between them, and add up their sums in a fixed order.
//
// Pipeline: there are no stages. The weights are side 0, and go from global memory straight into the A registers of
// mma.sync, up to 16 bytes for each lane. The order of a sum's terms is free, so a lane may take neighbouring weights if it takes
// the same values of k from the tokens. Many resident warps hide the latency.
//
// Quantized weights are widened on their way. A scale is folded into them where that is exact. Otherwise the four lanes
// of a row take no more than one scale's block in a round, and the round's partial sum is scaled.
//
// The split of k within a block is CUTLASS's sliced-K ("Efficient GEMM in CUDA", on parallelised reductions).
#include "flashcore/mma.cuh"
#include "matmul/epilogue.cuh"

constexpr int warps = Config::threads / 32;
// Gates and their partners are a fragment of 16 rows each.
constexpr int fragments = Config::tile_rows / 16;
// In a round, each lane has a piece of this many terms from each of its rows. A warp loads several rounds at once.
constexpr int piece_terms = Config::piece_terms;
constexpr int round_terms = 4 * piece_terms;
constexpr int rounds = Config::rounds;
constexpr u32 depth = has_steps ? Config::depth : 1u << 31;
// The terms of a piece that share a scale.
constexpr int scale_terms = folds_scales && Config::scale_span < piece_terms ? Config::scale_span : piece_terms;
static_assert(Config::shared_bytes == fragments * Config::threads * sizeof(uint4));

using Sums = float[fragments][4];

template <int Count> struct alignas(Count < 4 ? 4 * Count : 16) Words {
    u32 words[Count];
};

struct WeightPiece {
    Words<piece_terms * Side<0>::bits / 32> codes;
    LoadedScale scales[piece_terms / scale_terms];

    // The terms `2 * index` and the next.
    INLINE u32 pair(int index) const {
        constexpr int word_pairs = 16 / Side<0>::bits;
        const u32 widened = Codes<Code>::widen_pair<Element>(codes.words[index / word_pairs], index % word_pairs);
        const LoadedScale scale = scales[2 * index / scale_terms];
        return folds_scales ? multiply_pairs<Element>(widened, pack_for_folding(scale, scale)) : widened;
    }
};

using TokenPiece = Words<piece_terms / 2>;

// Weights are read once, so they would only push the tokens out of L1. But pieces of one word share their sectors with
// the next round's. The condition is a predicate, since the compiler would branch around each load.
template <int Count> inline void load_weights(Words<Count>& to, const u8* from, bool is_inside) {
    u32* words = to.words;
    if constexpr (Count == 4) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
                     "@p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                     : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                     : "l"(from), "r"(int(is_inside)) : "memory");
    } else if constexpr (Count == 2) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2]; }"
                     : "+r"(words[0]), "+r"(words[1]) : "l"(from), "r"(int(is_inside)) : "memory");
    } else {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L2::128B.b32 %0, [%1]; }"
                     : "+r"(words[0]) : "l"(from), "r"(int(is_inside)) : "memory");
    }
}

// The first `count` values of one token's piece, and then zeros. Only a stored block can end inside a piece.
INLINE inline TokenPiece load_token(const Element* from, i64 stride, int count) {
    constexpr bool is_contiguous = Side<1>::k_major && Side<1>::aligned;
    if (is_contiguous && count >= piece_terms) return *reinterpret_cast<const TokenPiece*>(from);
    TokenPiece piece = {};
    UNROLL
    for (int at = 0; (has_steps || !is_contiguous) && at < piece_terms; ++at) {
        if (at < count) piece.words[at / 2] |= u32(from[at * stride].bits) << at % 2 * 16;
    }
    return piece;
}

INLINE inline void multiply_round(float (&sums)[4], const WeightPiece& top, const WeightPiece& bottom, const TokenPiece& token) {
    float partial[4] = {};
    UNROLL
    for (int at = 0; at < piece_terms / 2; at += 2) {
        mma<Element>(scales_partial_sums ? partial : sums, {top.pair(at), bottom.pair(at), top.pair(at + 1), bottom.pair(at + 1)},
                     token.words[at], token.words[at + 1]);
    }
    if (scales_partial_sums) add_scaled(sums, partial, {top.scales[0].value(), bottom.scales[0].value()});
}

INLINE inline void mainloop(const Params& params, const Tile& tile, Sums& sums) {
    // The strides of the weights count this many bytes.
    constexpr int stride_bytes = sizeof(Code);
    const auto& weights = params.factors[0];
    const auto& tokens = params.factors[1];
    const int line = lane_index() / 4;
    const u32 terms = tile.steps() * (has_steps ? depth : tile.inner);
    if (terms == 0) return;
    const bool has_token = line < tile.size[1];
    const Element* token = tokens.row(tile.batch, 0, has_token ? row_of_line<1>(params, tile, line) : 0);
    // A thread has two rows of each fragment.
    const auto has_row = [&](int at) { return line + at % 2 * 8 < tile.size[0]; };
    const u8* rows[2 * fragments];
    const Scale* scale_rows[2 * fragments];
    UNROLL
    for (int at = 0; at < 2 * fragments; ++at) {
        const int row = row_of_line<0>(params, tile, 8 * at + line);
        rows[at] = Config::quantized ? code_address(params, tile.batch, 0, row, 0)
                                     : reinterpret_cast<const u8*>(weights.row(tile.batch, 0, row));
        scale_rows[at] = scales_of_row(params, tile, has_row(at) ? row : tile.factor_row<0>());
    }

    Step steps[rounds];
    const auto fetch_steps = [&](u32 first) INLINE {
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            steps[round] = load_step(params, tile.job.first_step + min(first + round_terms * round, terms - 1) / depth);
        }
    };
    constexpr u32 stride = round_terms * rounds * warps;
    const u32 own_terms = piece_terms * (lane_index() % 4);
    u32 first = round_terms * rounds * warp_index();
    fetch_steps(first + own_terms);
    NO_UNROLL
    for (; first < terms; first += stride) {
        WeightPiece left[rounds][2 * fragments] = {};
        TokenPiece right[rounds];
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            const u32 term = first + round_terms * round + own_terms;
            // Blocks in the order of their rows need not wait for their steps.
            const int step = tile.job.first_step + min(term, terms - 1) / depth;
            const int plane = factor_plane<0>(Config::blocks_in_order ? step : steps[round].index[0]);
            const i64 offset = plane * weights.plane_stride * stride_bytes + term % depth / 2 * (Side<0>::bits / 4);
            // Past the job's end the codes are zeros, and they take their row's last scales.
            const u32 scaled_term = min(term, terms - piece_terms);
            UNROLL
            for (int at = 0; at < 2 * fragments; ++at) {
                WeightPiece& piece = left[round][at];
                load_weights(piece.codes, rows[at] + offset, has_row(at) && term < terms);
                UNROLL
                for (int part = 0; Config::quantized && part < piece_terms / scale_terms; ++part) {
                    const i64 place = scale_offset(params, plane, scaled_term + part * scale_terms);
                    piece.scales[part] = load_scale(scale_rows[at] + place);
                }
            }
        }
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            const u32 term = first + round_terms * round + own_terms;
            const int k = tile.factor_k<1>(steps[round].index[1]) + term % depth;
            const int count = has_token && term < terms ? tile.inner - k : 0;
            right[round] = load_token(token + k * tokens.column_stride, tokens.column_stride, count);
        }
        fetch_steps(first + stride + own_terms);
        UNROLL
        for (int round = 0; round < rounds; ++round) {
            UNROLL
            for (int fragment = 0; fragment < fragments; ++fragment) {
                multiply_round(sums[fragment], left[round][2 * fragment], left[round][2 * fragment + 1], right[round]);
            }
        }
    }
}

// Leaves the whole block's sums in its first warp.
INLINE inline void reduce_across_warps(Sums& sums) {
    const auto place = [](int fragment, int thread) { return shared_base() + 16 * (fragment * Config::threads + thread); };
    UNROLL
    for (int fragment = 0; fragment < fragments; ++fragment) {
        store_shared_piece(place(fragment, threadIdx.x), reinterpret_cast<uint4&>(sums[fragment]));
    }
    __syncthreads();
    if (warp_index() != 0) return;
    UNROLL
    for (int fragment = 0; fragment < fragments; ++fragment) {
        UNROLL
        for (int warp = 1; warp < warps; ++warp) {
            const uint4 other = load_shared_piece(place(fragment, 32 * warp + lane_index()));
            sums[fragment][0] += __uint_as_float(other.x);
            sums[fragment][1] += __uint_as_float(other.y);
            sums[fragment][2] += __uint_as_float(other.z);
            sums[fragment][3] += __uint_as_float(other.w);
        }
    }
}

// One of the warp's sums, from the lane that has it.
inline float sum_at(const float (&sums)[4], int row, int column) {
    float found = 0.0f;
    UNROLL
    for (int at = 0; at < 4; ++at) {
        const float sum = __shfl_sync(all_lanes, sums[at], row % 8 * 4 + column / 2);
        if (at == row / 8 * 2 + column % 2) found = sum;
    }
    return found;
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::blocks_per_sm)
    matmul_gemv(const __grid_constant__ Params params) {
    pdl_wait();
    if (Config::row_groups && blockIdx.x >= unit_count(params)) return;
    const Tile tile = locate_tile(params, blockIdx.x);
    if (!tile.is_wanted()) return;
    Sums sums = {};
    mainloop(params, tile, sums);
    reduce_across_warps(sums);
    if (warp_index() != 0) return;

    // Neighbouring lanes take neighbouring outputs, so that they write whole sectors.
    const int columns = min(tile.size[1], Config::tile_columns);
    NO_UNROLL
    for (int first = 0; first < 16 * columns; first += 32) {
        const int at = first + lane_index();
        const int row = Config::swapped ? at % 16 : at / columns;
        const int column = Config::swapped ? at / 16 : at % columns;
        const float sum = sum_at(sums[0], row, column);
        const float partner = Config::gated ? sum_at(sums[fragments - 1], row, column) : 0.0f;
        if (at < 16 * columns) store_sum(params, tile, row, column, sum, partner);
    }
}
