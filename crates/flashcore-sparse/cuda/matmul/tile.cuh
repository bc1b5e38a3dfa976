// What every product kernel is told, and how a unit of work becomes a tile of the output. `schedule.rs` says how each
// product becomes jobs and steps, and `gpu/params.rs` has the same layout.
#pragma once
#include "config.cuh"
#include "flashcore/operand.cuh"

using Element = Config::Element;
using Output = Config::Output;

// Side 0 is the left factor and the output's rows; side 1 the right factor and its columns.
template <int Which> struct Side {
    static constexpr int tile = Which ? Config::tile_columns : Config::tile_rows;
    static constexpr bool blocked = Which ? Config::right_blocked : Config::left_blocked;
    static constexpr bool k_major = Which ? Config::right_k_major : Config::left_k_major;
    static constexpr bool aligned = Which ? Config::right_aligned : Config::left_aligned;
};

// With no blocks on either side, a job is one step as deep as the whole product.
constexpr bool has_steps = Side<0>::blocked || Side<1>::blocked;

struct alignas(8) Step {
    int index[2];
};

struct alignas(8) Job {
    u32 first_step, end_step;
    int place[2];
    int plane;
    // Where a part of a split job leaves its sums, or -1.
    int part;
};

struct Params {
    // Rows lie along the output, and columns along k.
    Operand<const Element> factors[2];
    Operand<Output> out;
    Operand<const Config::Bias> bias;
    Operand<float> parts;
    const Job* jobs;
    const Step* steps;
    // The work, innermost first: a panel's tiles along each side, jobs, panels along each side, batches.
    Divisor panel_tiles[2], job_count, panels[2];
    u32 units, out_is_aligned;
    // The size of the output, of one job's share of it, and of the axis that is summed over.
    int outer[2], extent[2], inner;
    float alpha, beta;
};

struct Tile {
    Job job;
    int batch;
    // Its corner within the job and within the matrix, and how much of it is inside both.
    int start[2], first[2], size[2];

    bool has(int row, int column) const { return row < size[0] && column < size[1]; }

    int steps() const { return job.end_step - job.first_step; }

    // The blocks of a cluster load for each other, so both work if the first has rows.
    bool is_wanted(int rank = 0) const {
        return size[0] + (Config::fast_side ? 0 : rank * Side<0>::tile) > 0 &&
               size[1] + (Config::fast_side ? rank * Side<1>::tile : 0) > 0;
    }

    template <int Which> int factor_row() const { return Side<Which>::blocked ? start[Which] : first[Which]; }

    int output_corner(int side) const { return Config::sampled ? start[side] : first[side]; }
};

template <int Which> inline int factor_plane(int index) { return Side<Which>::blocked ? index : 0; }

template <int Which> inline int factor_k(int index) { return Side<Which>::blocked ? 0 : index * Config::depth; }

// How many of a step's values of k lie inside the matrix. Between two sparse factors it is the padding that is zero.
inline int step_depth(const Params& params, const Step& step) {
    if (!has_steps) return params.inner;
    if (Side<0>::blocked && Side<1>::blocked) return Config::depth;
    return min(Config::depth, params.inner - step.index[Side<0>::blocked] * Config::depth);
}

inline Step load_step(const Params& params, u32 at) {
    if (!has_steps) return {};
    const int2 pair = __ldg(reinterpret_cast<const int2*>(params.steps + at));
    return {{pair.x, pair.y}};
}

INLINE inline Tile locate_tile(const Params& params, u32 unit) {
    Tile tile;
    int within[2];
    within[Config::fast_side] = params.panel_tiles[Config::fast_side].take(unit);
    within[!Config::fast_side] = params.panel_tiles[!Config::fast_side].take(unit);
    const int2* job = reinterpret_cast<const int2*>(params.jobs + params.job_count.take(unit));
    const int2 steps = __ldg(job), place = __ldg(job + 1), target = __ldg(job + 2);
    tile.job = {u32(steps.x), u32(steps.y), {place.x, place.y}, target.x, target.y};
    UNROLL
    for (int side = 0; side < 2; ++side) {
        const int length = side ? Side<1>::tile : Side<0>::tile;
        tile.start[side] = (params.panels[side].take(unit) * params.panel_tiles[side].value + within[side]) * length;
        tile.first[side] = tile.job.place[side] * params.extent[side] + tile.start[side];
        tile.size[side] = min(params.extent[side] - tile.start[side], params.outer[side] - tile.first[side]);
    }
    tile.batch = unit;
    return tile;
}
