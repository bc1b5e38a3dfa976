// Reads a warp's codes from a stage, and widens them into the A registers of mma.sync or wgmma. The weights stay as a
// checkpoint has them, so each thread picks out the pairs of codes that its registers stand for.
//
// The scales do not pass through shared memory, since neither TMA nor cp.async can copy their short, unaligned rows. Each
// lane loads two of them for each fragment, well ahead, and shuffles take them to the threads that need them.
#pragma once
#include "matmul/code_stage.cuh"

// The k-steps of 16, within a stage, over which a line's scale stays the same.
constexpr int scale_steps = Config::scale_span < 64 ? ceil_div(Config::scale_span, 16) : 4;

// The stages that one load of scales serves. The four lanes of a quad have a line's next four scales, or where each k has
// its own, the warp's lanes have a stage's 64.
constexpr int scale_stages = scaling == Scaling::folded_by_k ? 1 : scale_steps;

// Two neighbouring codes, in the low bits.
inline u32 load_code_pair(u32 address) {
    u32 codes;
    if constexpr (Side<0>::bits == 4) {
        asm volatile("ld.shared.u8 %0, [%1];" : "=r"(codes) : "r"(address) : "memory");
    } else {
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(codes) : "r"(address) : "memory");
    }
    return codes;
}

inline uint2 load_code_words(u32 address) {
    uint2 words;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(address) : "memory");
    return words;
}

// A warp has `Fragments` of 16 lines, evenly spaced through the tile, so that the second of two holds the partners of the
// first one's gates.
template <int Fragments> class Widener {
  public:
    static constexpr int fragment_spacing = Config::tile_rows / Fragments;

    // The job must have terms.
    INLINE Widener(const Params& params, const Tile& tile, int first_line) : params(params), tile(tile) {
        constexpr int outputs = Side<0>::outputs;
        const u32 within_quad = lane_index() % 4;
        last_term = kept(job_terms(params, tile) - 1);
        next_term = scaling == Scaling::folded_by_k ? 2 * lane_index() : 16 * scale_steps * within_quad;
        UNROLL
        for (int fragment = 0; fragment < Fragments; ++fragment) {
            const int first = first_line + fragment * fragment_spacing;
            const u32 line = first + row_in_fragment(0);
            if constexpr (Side<0>::k_major) {
                lane_offsets[fragment] = kept(swizzled_codes(line * code_row_bytes + (loads_words ? 0 : 2 * within_quad)));
            } else {
                const u32 row = line / 64 * 64 + 2 * within_quad;
                lane_offsets[fragment] = kept(swizzled_codes(row * code_row_bytes + line % 64 / codes_per_byte));
            }
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const int own = first + (scaling == Scaling::folded_by_k ? 0 : row_in_fragment(half));
                const int inside = min(own % outputs, tile.size[0] - 1) + own / outputs * params.outer[0];
                scale_rows[fragment][half] = kept(scales_of_row(params, tile, tile.factor_row<0>() + inside));
            }
        }
        prefetch_scales();
    }

    // Comes before the first use of each stage.
    INLINE void start_stage(u32 stage) {
        first_scale = stage % scale_stages * (4 / scale_steps);
        if (first_scale != 0) return;
        UNROLL
        for (int fragment = 0; fragment < Fragments; ++fragment) {
            const auto& [first, second] = prefetched[fragment];
            if constexpr (folds_scales) {
                folded[fragment] = pack_for_folding(first, second);
            } else {
                unfolded[fragment] = {first.value(), second.value()};
            }
        }
        prefetch_scales();
    }

    // The A operands of one fragment, for `Steps` k-steps from `first_step` on.
    template <int Steps> INLINE void load(u32 (&to)[Steps][4], u32 stage, int fragment, int first_step) const {
        u32 line_scales = 0;
        UNROLL
        for (int at = 0; at < Steps; ++at) {
            const int step = first_step + at;
            widen_step(to[at], stage + lane_offsets[fragment], step);
            if (scaling == Scaling::folded_by_line && (at == 0 || step % scale_steps == 0)) {
                line_scales = from_quad(folded[fragment], step);
            }
            UNROLL
            for (int k_half = 0; folds_scales && k_half < 2; ++k_half) {
                u32 scales[2] = {permute_bytes(line_scales, 0, 0x1010), permute_bytes(line_scales, 0, 0x3232)};
                if (scaling == Scaling::folded_by_k) {
                    scales[0] = scales[1] = __shfl_sync(all_lanes, folded[fragment], 8 * step + 4 * k_half + lane_index() % 4);
                }
                to[at][2 * k_half] = multiply_pairs<Element>(to[at][2 * k_half], scales[0]);
                to[at][2 * k_half + 1] = multiply_pairs<Element>(to[at][2 * k_half + 1], scales[1]);
            }
        }
    }

    // The scales of this thread's two rows of a fragment's partial sum that starts at `step`.
    INLINE float2 scales_of_sums(int fragment, int step) const {
        return {from_quad(unfolded[fragment].x, step), from_quad(unfolded[fragment].y, step)};
    }

  private:
    // Whether the eight codes of half a k-step are one word, which all four lanes of a quad load.
    static constexpr bool loads_words = Side<0>::bits == 4;

    const Params& params;
    const Tile& tile;
    // The job's last term, the one whose scales this lane loads next, and the lane of a quad that has this stage's first.
    int last_term, next_term, first_scale;
    u32 lane_offsets[Fragments];
    const Scale* scale_rows[Fragments][2];
    LoadedScale prefetched[Fragments][2];
    u32 folded[Fragments] = {};
    float2 unfolded[Fragments] = {};

    template <class T> INLINE T from_quad(T own, int step) const {
        return __shfl_sync(all_lanes, own, first_scale + step / scale_steps, 4);
    }

    // Past the job's end the codes are zeros, and they take their line's last scale.
    INLINE void prefetch_scales() {
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int term = min(next_term + (scaling == Scaling::folded_by_k ? half : 0), last_term);
            const auto [plane, k] = place_of_term(params, tile, term);
            const i64 offset = scale_offset(params, plane, k);
            UNROLL
            for (int fragment = 0; fragment < Fragments; ++fragment) {
                prefetched[fragment][half] = load_scale(scale_rows[fragment][half] + offset);
            }
        }
        next_term += 64 * scale_stages;
    }

    // Register `2 * k_half + half` holds a pair of k from that half of the step, for that one of the thread's two rows.
    INLINE static void widen_step(u32 (&to)[4], u32 address, int step) {
        if constexpr (Side<0>::k_major) {
            // Moving along a swizzled row by whole pieces is an exclusive or.
            const u32 column = 16 * step / codes_per_byte;
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const u32 from = (address ^ column / 16 * 16) + column % 16 + 8 * half * code_row_bytes;
                const uint2 words = loads_words ? load_code_words(from) : uint2{load_code_pair(from), load_code_pair(from + 8)};
                const int index = loads_words ? lane_index() % 4 : 0;
                to[half] = Codes<Code>::widen_pair<Element>(words.x, index);
                to[2 + half] = Codes<Code>::widen_pair<Element>(words.y, index);
            }
        } else {
            // A pair of codes is then the thread's two rows at one k, so two such pairs are transposed.
            UNROLL
            for (int k_half = 0; k_half < 2; ++k_half) {
                const u32 from = address + (16 * step + 8 * k_half) * code_row_bytes;
                const u32 even = Codes<Code>::widen_pair<Element>(load_code_pair(from), 0);
                const u32 odd = Codes<Code>::widen_pair<Element>(load_code_pair(from + code_row_bytes), 0);
                to[2 * k_half] = permute_bytes(even, odd, 0x5410);
                to[2 * k_half + 1] = permute_bytes(even, odd, 0x7632);
            }
        }
    }
};
