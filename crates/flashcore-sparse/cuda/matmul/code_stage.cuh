// The codes of quantized weights in a stage of shared memory, and their copy there by cp.async.
//
// The layout is the one that TMA gives. A row has 64 codes, and is swizzled over its own length. K-major codes have a row
// for each line of the tile. The others come in chunks of 64 lines, with a row for each k.
#pragma once
#include "flashcore/mma.cuh"
#include "matmul/quantized.cuh"

constexpr u32 code_row_bytes = 8 * Side<0>::bits;

inline u32 swizzled_codes(u32 offset) { return offset ^ offset / 128 % (code_row_bytes / 16) * 16; }

// The stored block, and the place along k within the factor, of one of a job's terms laid end to end.
struct PlaceOfTerm {
    int plane;
    u32 k;
};

inline PlaceOfTerm place_of_term(const Params& params, const Tile& tile, u32 term) {
    if constexpr (has_steps) {
        const u32 step = min(tile.job.first_step + term / Config::depth, tile.job.end_step - 1);
        return {load_step(params, step).index[0], term % Config::depth};
    } else {
        return {0, term};
    }
}

// It stands in for `Copier<0>`. Each thread copies a piece of 16 bytes in each pass.
template <int Threads> struct CodeCopier : Side<0> {
    static constexpr int rows = k_major ? tile : 64 * ceil_div(tile, 64);
    static constexpr u32 bytes = rows * code_row_bytes;
    static constexpr int row_pieces = code_row_bytes / 16;
    static constexpr int piece_codes = 64 / row_pieces;
    static constexpr int passes = ceil_div(rows * row_pieces, Threads);

    const Params& params;
    const Tile& of;
    u32 thread;
    // For each pass: its piece in block 0 and at k = 0, and the lines from there on that are inside the matrix.
    const u8* corners[passes];
    int lines_inside[passes];

    INLINE CodeCopier(const Params& params, const Tile& of, int thread) : params(params), of(of), thread(thread) {
        UNROLL
        for (int pass = 0; pass < passes; ++pass) {
            const int line = k_major ? row(pass) : row(pass) / 64 * 64 + first_code();
            corners[pass] = code_address(params, of.batch, 0, row_of_line<0>(params, of, line), 0);
            lines_inside[pass] = line < tile ? max(0, min(piece_codes, of.size[0] - line % outputs)) : 0;
        }
    }

    INLINE void copy(int stage, int terms, u32 to) const {
        const auto& strides = params.factors[0];
        UNROLL
        for (int pass = 0; pass < passes; ++pass) {
            if (rows * row_pieces % Threads != 0 && row(pass) >= rows) break;
            const int term = 64 * stage + (k_major ? first_code() : row(pass) % 64);
            const int terms_inside = max(0, min(piece_codes, terms - term));
            const u32 count = k_major ? (lines_inside[pass] > 0 ? terms_inside : 0) : (term < terms ? lines_inside[pass] : 0);
            const auto [plane, k] = place_of_term(params, of, term);
            const i64 offset = plane * strides.plane_stride + (k_major ? k / codes_per_byte : k * strides.column_stride);
            copy_piece(to + swizzled_codes(16 * thread) + 16 * Threads * pass, corners[pass] + offset, count / codes_per_byte);
        }
    }

  private:
    int row(int pass) const { return thread / row_pieces + pass * (Threads / row_pieces); }

    int first_code() const { return thread % row_pieces * piece_codes; }
};
