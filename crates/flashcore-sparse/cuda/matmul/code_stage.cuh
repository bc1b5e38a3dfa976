// The codes of quantized weights in a stage of shared memory, and their copy there by cp.async.
//
// The layout is the one that TMA gives. A row has 64 codes, and is swizzled over its own length. K-major codes have a row
// for each line of the tile. The others come in chunks of 64 lines, with a row for each k.
#pragma once
#include "matmul/copier.cuh"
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
    static constexpr int pass_rows = Threads / row_pieces;
    static_assert(pass_rows <= 64 && (!gated || outputs % 64 == 0));

    const Params& params;
    const Tile& of;
    int row, first_code;
    // This thread's first piece, in block 0 and at k = 0, and the lines from there on that are inside the tile.
    const u8* corner;
    int lines_left;

    INLINE CodeCopier(const Params& params, const Tile& of, u32 thread)
        : params(params), of(of), row(thread / row_pieces), first_code(thread % row_pieces * piece_codes) {
        const int line = k_major ? row : first_code;
        corner = code_address(params, of.batch, 0, of.factor_row<0>() + line, 0);
        lines_left = min(of.size[0], outputs) - line;
    }

    bool has_whole_pieces(int) const { return true; }

    // Its copies are alike for whole and ragged pieces.
    template <Pieces> INLINE void copy_stage(int stage, int terms, u32 to) const {
        const auto& strides = params.factors[0];
        to += swizzled_codes(row * code_row_bytes + first_code / codes_per_byte);
        UNROLL
        for (int skipped = 0; skipped < rows; skipped += pass_rows) {
            if (rows % pass_rows != 0 && row + skipped >= rows) break;
            const int lines_on = k_major ? skipped : skipped / 64 * 64;
            const int term = 64 * stage + (k_major ? first_code : row + skipped % 64);
            const int lines_inside = lines_left - lines_on % outputs;
            const int along = k_major ? terms - term : lines_inside;
            const int across = k_major ? lines_inside : terms - term;
            const u32 count = across > 0 ? max(0, min(piece_codes, along)) : 0;

            const auto [plane, k] = place_of_term(params, of, term);
            const u32 rows_on = lines_on % outputs + lines_on / outputs * params.outer[0];
            const u8* from = k_major ? advanced(corner + k / codes_per_byte, rows_on, strides.row_stride)
                                     : advanced(corner + rows_on / codes_per_byte, k, strides.column_stride);
            if (blocked) from = advanced(from, plane, strides.plane_stride);
            copy_piece(to + skipped * code_row_bytes, from, count / codes_per_byte);
        }
    }
};
