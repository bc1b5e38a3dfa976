// What every product kernel is told. `schedule.rs` says how each product becomes jobs and steps, and `gpu/params.rs`
// has the same layout.
#pragma once
// `Config` names these types, so they come before it.
#include "matmul/formats.cuh"

#include "config.cuh"
#include "flashcore/operand.cuh"
#include "matmul/groups.cuh"

using Element = Config::Element;
using Output = Config::Output;
// How side 0 is stored: as `Element`, or if it is quantized as codes with block scales.
using Code = Config::Code;
using Scale = Config::Scale;

// In a grouped product of rows, the sides of the tokens and of each group's weights.
constexpr int token_side = Config::swapped;
constexpr int weight_side = 1 - token_side;

// Side 0 is the left factor and the output's rows; side 1 the right factor and its columns.
template <int Which> struct Side {
    static constexpr bool blocked = Which ? Config::right_blocked : Config::left_blocked;
    static constexpr bool k_major = Which ? Config::right_k_major : Config::left_k_major;
    static constexpr bool aligned = Which ? Config::right_aligned : Config::left_aligned;
    static constexpr int bits = Which ? Codes<Element>::bits : Codes<Code>::bits;
    static constexpr bool gathered = Config::gathered && Which == token_side;
    static constexpr bool gated = Config::gated && Which == weight_side;
    // The lines of the factor that a tile loads. If it is gated, the first half are gates for the second half.
    static constexpr int tile = Which ? Config::tile_columns : Config::tile_rows;
    static constexpr int outputs = gated ? tile / 2 : tile;
    // How many lines further on a gate's partner is.
    static constexpr int partner_line = gated ? outputs : 0;
};

// In the tensor cores' layout a thread has the rows `lane / 4` and 8 more of a fragment of 16. Where neighbouring codes
// lie across the lines, it takes two neighbouring lines instead, which one load gives.
constexpr bool rows_are_paired = Config::quantized && !Side<0>::k_major;

inline int row_in_fragment(int half) { return rows_are_paired ? lane_index() / 4 * 2 + half : lane_index() / 4 + 8 * half; }

// With no blocks on either side, a job is one step as deep as the whole product.
constexpr bool has_steps = Side<0>::blocked || Side<1>::blocked;

struct alignas(8) Step {
    int index[2];
};

struct alignas(8) Job {
    u32 first_step, end_step;
    int place[2];
    int plane;
    // Where a part of split-K leaves its sums, or -1.
    int part;
};

// A unit is the tiles of one cluster. Units go, innermost first: along a panel, along the other side, through the jobs,
// the panels and the batches.
struct Grid {
    // The last panel may be narrower than the rest.
    Divisor panel_tiles, last_panel_tiles, other_tiles, jobs, batch_units;
    u32 last_panel, last_panel_start, units;
};

struct Params {
    // Rows lie along the output, and columns along k.
    Operand<const Element> factors[2];
    Operand<const Scale> scales;
    Operand<const float> matrix_scales;
    Operand<Output> out;
    Operand<const Config::Bias> bias;
    Operand<float> parts;
    const Job* jobs;
    const Step* steps;
    // A grouped product has these in their place.
    const SpanList* spans;
    const int* offsets;
    const int* gather;
    u32* fault_word;
    Grid grid;
    u32 out_is_aligned, rows_to_gather_from;
    // The size of the output, of one job's share of it, and of the axis that is summed over.
    int outer[2], extent[2], inner;
    float alpha, beta;
};

// A kernel that starts early could have a read-only load moved above its wait for the launch before it.
template <class T> inline T load_constant(const T* from) {
    if constexpr (Config::pdl) {
        return *from;
    } else {
        return __ldg(from);
    }
}
