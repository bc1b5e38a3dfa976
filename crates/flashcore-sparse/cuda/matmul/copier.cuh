// Copies one side of a stage by cp.async, in the layout that TMA would give it: K-major, a swizzled row for each line
// of the tile; else chunks of 64 lines, with a swizzled row for each k.
//
// A job's steps are laid end to end along k, each padded with zeros to a multiple of 8, and cut into stages of 64. So
// blocks of any width fill the tensor cores, and no row of a dense factor is read unless a stored block meets it.
#pragma once
#include "flashcore/mma.cuh"
#include "matmul/tile.cuh"

// `base + count * bytes` in one instruction. The compiler would keep each product in two registers, and add in two.
inline const u8* advanced(const u8* base, u32 count, u32 bytes) {
    asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(bytes));
    return base;
}

// Whether a tile has pieces of 16 bytes that cross the edge of a matrix, which take slower copies.
enum class Pieces { whole, ragged };

template <int Which, int Threads> struct Copier : Side<Which> {
    using Side<Which>::tile, Side<Which>::outputs, Side<Which>::k_major, Side<Which>::aligned, Side<Which>::blocked;
    using Side<Which>::gathered;
    static constexpr u32 bytes = 128 * (k_major ? tile : 64 * ceil_div(tile, 64));
    // The threads of a group share eight values of k, and so one step. Each copies a piece of 16 bytes in each pass.
    static constexpr int group_threads = Threads / 8;
    static constexpr int passes = ceil_div(tile, group_threads);
    static constexpr int row_pieces = tile < 64 ? tile / 8 : 8;
    static constexpr int chunks = k_major ? 1 : ceil_div(tile, 64);

    const Params& params;
    const Tile& of;
    int group, member;
    // This thread's first piece of each chunk, in block 0 and at k = 0.
    const u8* corners[chunks];
    u32 gathered_rows[gathered ? passes : 1];
    // The step of the next stage, which is fetched a stage ahead of its copies.
    Step step;

    INLINE Copier(const Params& params, const Tile& of, int thread) : params(params), of(of) {
        group = k_major ? thread % 8 : thread / group_threads;
        member = k_major ? thread / 8 : thread % group_threads;
        UNROLL
        for (int chunk = 0; chunk < chunks; ++chunk) {
            const int line = k_major ? member : 64 * chunk + 8 * (member % row_pieces);
            const int row = gathered ? 0 : row_of_line<Which>(params, of, line);
            corners[chunk] = reinterpret_cast<const u8*>(factor().row(of.batch, 0, row));
        }
        UNROLL
        for (int pass = 0; gathered && aligned && pass < passes; ++pass) {
            gathered_rows[pass] = row_to_read(member + pass * group_threads);
        }
        step = fetch(0);
    }

    // Whether every piece is all inside the matrix or all outside.
    bool has_whole_pieces(int terms) const {
        return aligned && Config::depth % 8 == 0 && (k_major ? terms : min(of.size[Which], outputs)) % 8 == 0;
    }

    // Stages must come in order.
    template <Pieces Kind> INLINE void copy_stage(int stage, int terms, u32 to) {
        if constexpr (Kind == Pieces::whole) {
            copy_whole(stage, terms, to);
        } else {
            copy_any(stage, to);
        }
        step = fetch(stage + 1);
    }

  private:
    // The step that this thread needs for a stage.
    INLINE Step fetch(int stage) const {
        return load_step(params, min(of.job.first_step + position(stage) / padded_depth, of.job.end_step - 1));
    }

    // For a tile of whole pieces. It takes an addition and a comparison for each.
    INLINE void copy_whole(int stage, int terms, u32 to) const {
        const int index = step.index[Which];
        const int k = of.factor_k<Which>(index) + position(stage) % padded_depth;
        const int terms_left = terms - position(stage);
        const u32 line_bytes = 2 * (k_major ? factor().row_stride : factor().column_stride);
        const u8* starts[chunks];
        UNROLL
        for (int chunk = 0; chunk < chunks; ++chunk) {
            const int terms = k_major || blocked ? k : k + first_k_line();
            starts[chunk] = advanced(corners[chunk], terms, k_major ? 2 : line_bytes);
            if (blocked) starts[chunk] = advanced(starts[chunk], index, 2 * factor().plane_stride);
            if (blocked && !k_major) starts[chunk] = advanced(starts[chunk], first_k_line(), line_bytes);
        }
        UNROLL
        for (int pass = 0; pass < passes; ++pass) {
            const int skipped = pass * group_threads;
            if (tile % group_threads != 0 && member + skipped >= tile) break;
            if constexpr (k_major) {
                const int lines_left = terms_left > 0 ? of.size[Which] - member : 0;
                const int rows_on = skipped % outputs + skipped / outputs * params.outer[Which];
                const u8* from = advanced(starts[0], gathered ? gathered_rows[pass] : rows_on, line_bytes);
                copy_piece(to + swizzled(member, group) + 128 * skipped, from, skipped % outputs < lines_left ? 16 : 0);
            } else {
                const int chunk = skipped / 64;
                const int lines_on = k_line(skipped / row_pieces % 8);
                const bool has_piece = is_inside(64 * chunk + 8 * (member % row_pieces));
                const int lines_left = has_piece ? terms_left - first_k_line() : 0;
                const u32 within = group * 8 * 128 + swizzled(first_k_line() + lines_on, member % row_pieces);
                const u8* from = lines_on == 0 ? starts[chunk] : advanced(starts[chunk], lines_on, line_bytes);
                copy_piece(to + chunk * 64 * 128 + within, from, lines_on < lines_left ? 16 : 0);
            }
        }
    }

    // For any tile, and any strides.
    INLINE void copy_any(int stage, u32 to) const {
        const int index = step.index[Which];
        const int k = position(stage) % padded_depth;
        const bool has_step = position(stage) / padded_depth < of.steps();
        const int depth = has_step ? max(0, min(8, of.step_depth(step) - k)) : 0;
        const Element* corner = factor().at(of.batch, factor_plane<Which>(index), 0, of.factor_k<Which>(index) + k);
#pragma unroll(aligned && !gathered ? 16 : 1)
        for (int skipped = 0; skipped < tile; skipped += group_threads) {
            const int at = member + skipped;
            if (tile % group_threads != 0 && at >= tile) break;
            if constexpr (k_major) {
                copy_elements<aligned>(to + swizzled(member, group) + 128 * skipped,
                                       corner + row_to_read(at) * factor().row_stride, factor().column_stride,
                                       is_inside(at) ? depth : 0);
            } else {
                const int chunk = skipped / 64;
                const int piece = member % row_pieces;
                const int line = first_k_line() + k_line(skipped / row_pieces % 8);
                const int first = 64 * chunk + 8 * piece;
                const int count = line < depth ? max(0, min(8, of.size[Which] - first % outputs)) : 0;
                const i64 row_stride = aligned ? 1 : factor().row_stride;
                copy_elements<aligned>(to + chunk * 64 * 128 + group * 8 * 128 + swizzled(line, piece),
                                       corner + line * factor().column_stride + row_to_read(first) * row_stride,
                                       row_stride, count);
            }
        }
    }

    const Operand<const Element>& factor() const { return params.factors[Which]; }

    u32 position(int stage) const { return 64 * stage + 8 * group; }

    bool is_inside(int line) const { return line % outputs < of.size[Which]; }

    int row_to_read(int line) const { return gathered && !is_inside(line) ? 0 : row_of_line<Which>(params, of, line); }

    // Which of a group's eight values of k is copied at this index. The short rows that eight threads write together are
    // `row_pieces` apart, or their banks would clash. It is additive over indices that have no bits in common.
    static constexpr int k_line(int index) { return index % (8 / row_pieces) * row_pieces + index / (8 / row_pieces); }

    int first_k_line() const { return k_line(member / row_pieces % 8); }
};
