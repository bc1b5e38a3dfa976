// The tile scheduler: how a unit of work becomes a tile of the output. `gpu/grid.rs` counts units in the same way.
#pragma once
#include "matmul/params.cuh"

#include "flashcore/pdl.cuh"

// Schedules list a sparse factor first.
constexpr bool schedule_is_swapped = Config::schedule_is_swapped;

struct Tile {
    Job job;
    int batch;
    // Its corner within the job and within the matrix, and how much of it is inside both.
    int start[2], first[2], size[2];
    // The part of k that a dense product sums over.
    int first_k, inner;
    // The second scale of quantized weights, which belongs to a whole matrix.
    float matrix_scale;

    bool has(int row, int column) const { return row < size[0] && column < size[1]; }

    int steps() const { return job.end_step - job.first_step; }

    // The blocks of a cluster load for each other, so both work if the first has rows.
    bool is_wanted(int rank = 0) const {
        return size[0] + (Config::cluster_side ? 0 : rank * Side<0>::outputs) > 0 &&
               size[1] + (Config::cluster_side ? rank * Side<1>::outputs : 0) > 0;
    }

    template <int Which> int factor_row() const { return Side<Which>::blocked ? start[Which] : first[Which]; }

    template <int Which> int factor_k(int index) const {
        return Side<Which>::blocked ? 0 : first_k + index * Config::depth;
    }

    int output_corner(int side) const { return Config::sampled ? start[side] : first[side]; }

    // How many of a step's values of k lie inside the matrix. Two sparse factors both have padding of zeros.
    int step_depth(const Step& step) const {
        if (!has_steps) return inner;
        if (Side<0>::blocked && Side<1>::blocked) return Config::depth;
        return min(Config::depth, inner - step.index[Side<0>::blocked] * Config::depth);
    }
};

template <int Which> inline int factor_plane(int index) { return Side<Which>::blocked ? index : 0; }

// The factor's row for one of the lines that a tile loads. If it is gathered, the line must be inside the tile.
template <int Which> inline int row_of_line(const Params& params, const Tile& tile, int line) {
    constexpr int outputs = Side<Which>::outputs;
    if (Side<Which>::gated) return tile.first[Which] + line % outputs + line / outputs * params.outer[Which];
    if (!Side<Which>::gathered) return tile.factor_row<Which>() + line;
    const u32 row = params.gather[tile.first[Which] + line];
    // After the last group it may be anything. `list_groups.cu` reports any other that is out of range.
    return row < params.rows_to_gather_from ? row : 0;
}

inline Step load_step(const Params& params, u32 at) {
    if (!has_steps) return {};
    const int2 pair = load_constant(reinterpret_cast<const int2*>(params.steps + at));
    return schedule_is_swapped ? Step{{pair.y, pair.x}} : Step{{pair.x, pair.y}};
}

// Kernels that lay a job's steps end to end along k pad each with zeros to a multiple of 8.
constexpr u32 padded_depth = has_steps ? 8 * ceil_div(Config::depth, 8) : 1u << 31;

// A job's values of k, end to end, up to the edge of the matrix.
inline int job_terms(const Params& params, const Tile& tile) {
    if (tile.steps() == 0) return 0;
    return (tile.steps() - 1) * padded_depth + tile.step_depth(load_step(params, tile.job.end_step - 1));
}

inline Job load_job(const Params& params, u32 at) {
    if (!has_steps && !Config::sampled) return {0, 1, {0, 0}, 0, -1};
    const int2* job = reinterpret_cast<const int2*>(params.jobs + at);
    const int2 steps = load_constant(job);
    const int2 place = load_constant(job + 1);
    const int2 target = load_constant(job + 2);
    if (schedule_is_swapped) return {u32(steps.x), u32(steps.y), {place.y, place.x}, target.x, target.y};
    return {u32(steps.x), u32(steps.y), {place.x, place.y}, target.x, target.y};
}

// Only the device knows how many jobs groups of rows have. The grid then counts one.
inline u32 unit_count(const Params& params) {
    return Config::row_groups ? params.spans->count * params.grid.units : params.grid.units;
}

// A unit's place along each side, in clusters, and its job and batch.
struct Place {
    u32 along[2], job, batch;
};

INLINE inline Place place_of(const Params& params, u32 unit) {
    const Grid& grid = params.grid;
    const u32 spans = Config::row_groups ? params.spans->count : 1;
    Place place{};
    if (!Config::row_groups) {
        place.batch = unit;
        unit = grid.batch_units.take(place.batch);
    }
    const bool is_last = unit >= grid.last_panel_start * spans;
    if (is_last) unit -= grid.last_panel_start * spans;
    const u32 within = (is_last ? grid.last_panel_tiles : grid.panel_tiles).take(unit);
    place.along[1 - Config::panel_side] = grid.other_tiles.take(unit);
    if (Config::row_groups) {
        place.job = unit % spans;
        unit /= spans;
    } else {
        place.job = grid.jobs.take(unit);
    }
    place.along[Config::panel_side] = (is_last ? grid.last_panel : unit) * grid.panel_tiles.value + within;
    return place;
}

INLINE inline void take_span(const Params& params, Tile& tile, u32 job) {
    const int4 span = *reinterpret_cast<const int4*>(params.spans->items() + job);
    tile.batch = max(span.x, 0);
    tile.first[token_side] = span.y + tile.start[token_side];
    tile.size[token_side] = span.z - tile.start[token_side];
    tile.job.end_step = span.x >= 0;
}

INLINE inline void take_range_of_k(const Params& params, Tile& tile) {
    const int start = tile.batch > 0 ? params.offsets[tile.batch - 1] : 0;
    const int end = params.offsets[tile.batch];
    const bool is_sound = 0 <= start && start <= end && end <= params.inner;
    if (!is_sound) atomicMax(params.fault_word, bad_offsets);
    tile.first_k = is_sound ? start : 0;
    tile.inner = is_sound ? end - start : 0;
}

// `rank` is the block's place in its cluster.
INLINE inline Tile locate_tile(const Params& params, u32 unit, int rank = 0) {
    const Place place = place_of(params, unit);
    Tile tile;
    tile.job = load_job(params, place.job);
    tile.batch = place.batch;
    UNROLL
    for (int side = 0; side < 2; ++side) {
        const bool is_shared_out = side == Config::cluster_side;
        const int index = is_shared_out ? place.along[side] * Config::cluster_blocks + rank : place.along[side];
        tile.start[side] = index * (side ? Side<1>::outputs : Side<0>::outputs);
        tile.first[side] = tile.job.place[side] * params.extent[side] + tile.start[side];
        tile.size[side] = min(params.extent[side] - tile.start[side], params.outer[side] - tile.first[side]);
    }
    tile.first_k = 0;
    tile.inner = params.inner;
    if (Config::row_groups) take_span(params, tile, place.job);
    if (Config::inner_groups) take_range_of_k(params, tile);
    const bool has_scale = Config::has_matrix_scale && tile.steps() > 0 && tile.inner > 0;
    tile.matrix_scale = has_scale ? *params.matrix_scales.row(tile.batch, 0, 0) : 1.0f;
    return tile;
}

// Calls `work` with each of this block's tiles. The longest come first, so the clusters of a persistent launch take each
// wave of units in the opposite order to the last.
template <class Work> INLINE inline void for_each_tile(const Params& params, Work work) {
    const u32 units = unit_count(params);
    const u32 clusters = gridDim.x / Config::cluster_blocks;
    const int rank = blockIdx.x % Config::cluster_blocks;
    u32 worker = blockIdx.x / Config::cluster_blocks;
    NO_UNROLL
    for (u32 wave = 0; wave + worker < units; wave += clusters, worker = clusters - 1 - worker) {
        const Tile tile = locate_tile(params, wave + worker, rank);
        if (tile.is_wanted(rank)) work(tile);
    }
}
