// Split-KV by stream-K (Osama et al., arXiv 2301.03598), for tiles that are too few or too unequal to be scheduled whole:
// decoding above all.
//
// The steps of all tiles form one iteration space, which is cut into equal ranges. Each sequence so gets blocks in proportion
// to its real length, and no earlier launch has to count them. A range can split only its first and its last tile, so it
// writes at most two partial results.
//
// The whole warp takes part in all of this, and gets the same tiles.
#pragma once
#include "flashcore/warp.cuh"
#include "schedule/work.cuh"

class StreamKRange {
    // Tiles that are split at the same places find each other's keys in L2. That is worth ranges that are longer by one step
    // in this many.
    static constexpr u32 slack_for_alignment = 16;
    // One pass of cascade attention has `q_lens` and the other `kv_starts`.
    static constexpr bool may_be_cascade = is_paged && (Config::has_q_lens || Config::has_kv_starts);

    u32 index;
    u32 length;
    // A tile takes at least this much of the iteration space, so that even one with no keys is visited.
    u32 least_steps;
    // What is left of the range, and where that starts among the sequences.
    u32 start = 0, end = 0;
    PlaceInItems place;
    bool offsets_fit;

    struct Totals {
        u32 tiles = 0, steps = 0, longest = 0;
    };

    // Where several blocks share their tiles, the first describes the splits.
    static bool describes_splits() { return blockIdx.x % Config::blocks_per_tile == 0; }

    // Within a sequence, all head tiles of the first row tile come first, then those of the next.
    INLINE static u32 row_tiles_of(const Work& work, const Sequence& sequence) {
        return work.uses_stream_k(sequence) ? ceil_div(sequence.queries, tile_positions) : 0;
    }

    INLINE static u32 length_of(const Work& work, const Sequence& sequence, int row_tile, u32 least_steps) {
        return max(work.tile(sequence, row_tile, 0).steps.count(), least_steps);
    }

    INLINE void add_sequence(Totals& totals, const Work& work, int index, u32 least_steps) const {
        const Sequence sequence = work.batch.sequence(index, offsets_fit);
        NO_UNROLL
        for (int row_tile = 0; row_tile < row_tiles_of(work, sequence); ++row_tile) {
            const u32 length = length_of(work, sequence, row_tile, least_steps);
            totals.tiles += work.head_tiles();
            totals.steps += work.head_tiles() * length;
            totals.longest = max(totals.longest, length);
        }
    }

    INLINE Totals add_up(const Work& work) const {
        Totals totals;
        if constexpr (!is_ragged) {
            add_sequence(totals, work, 0, 1);
            return {totals.tiles * work.batch.sequences, totals.steps * work.batch.sequences, totals.longest};
        }
        NO_UNROLL
        for (int index = lane_index(); index < work.batch.sequences; index += 32) add_sequence(totals, work, index, 1);
        return {warp_sum(totals.tiles), warp_sum(totals.steps), warp_max(totals.longest)};
    }

    INLINE void find_sequence(const Work& work) {
        const auto steps_of_sequence = [&](int index) INLINE {
            Totals totals;
            add_sequence(totals, work, index, least_steps);
            return totals.steps;
        };
        if constexpr (is_ragged) {
            place = settle(place, work.batch.sequences, steps_of_sequence);
        } else {
            place = {int(start / steps_of_sequence(0)), start % steps_of_sequence(0)};
        }
    }

    // Tells a later launch where the tile's partial results are, if one is to combine them.
    INLINE static void describe_split(const Work& work, const Tile& tile) {
        const StreamK& stream_k = work.stream_k;
        if (stream_k.split_infos && lane_index() == 0) stream_k.split_infos[tile.split] = split_info_of(tile);
        if (!may_be_cascade || !stream_k.row_splits || tile.split_rank > 0) return;
        const u32 rows_before = tile.sequence.query_batch() * work.batch.query_rows + tile.sequence.query_start;
        const u32 heads = work.head_groups.value * Config::packed_heads;
        NO_UNROLL
        for (int row = lane_index(); row < tile.rows(); row += 32) {
            const u64 output_row = (rows_before + tile.position(row)) * heads + tile.head(row);
            stream_k.row_splits[output_row * Config::value_slices + tile.slice] = {tile.split * stream_k.split_rows + row, tile.splits};
        }
    }

  public:
    INLINE void begin(const Work& work, u32 number) {
        const StreamK& stream_k = work.stream_k;
        offsets_fit = work.batch.expect_query_offsets();
        const Totals totals = add_up(work);
        const bool are_few = 0 < totals.tiles && totals.tiles <= stream_k.ranges;
        index = number;
        length = max(1u, ceil_div(totals.steps, stream_k.ranges));
        if (stream_k.aligns_splits && are_few) {
            const u32 aligned = ceil_div(totals.steps, stream_k.ranges - stream_k.ranges % totals.tiles);
            if (aligned <= length + length / slack_for_alignment) length = aligned;
        }
        least_steps = 1;
        u32 all_steps = totals.steps;
        if (are_few && totals.longest <= length + stream_k.split_cost) {
            // Splitting would gain less than it costs, so each range is one tile.
            length = least_steps = totals.longest;
            all_steps = totals.tiles * length;
        }
        start = min(number * length, all_steps);
        end = min(start + length, all_steps);
        place = {0, start};
        if (stream_k.split_infos && describes_splits() && lane_index() == 0) {
            stream_k.split_infos[2 * number].count = stream_k.split_infos[2 * number + 1].count = 0;
        }
    }

    // Gives the range's next tile, or the split of it that lies in the range, if there is one.
    INLINE bool next(const Work& work, Tile& tile) {
        if (start >= end) return false;
        find_sequence(work);
        if (place.index >= work.batch.sequences) return false;
        const Sequence sequence = work.batch.sequence(place.index, offsets_fit);
        const u32 row_tiles = row_tiles_of(work, sequence);
        const auto row_length = [&](int row_tile) INLINE { return work.head_tiles() * length_of(work, sequence, row_tile, least_steps); };
        const PlaceInItems row = row_tiles > 1 ? settle({0, place.offset}, row_tiles, row_length) : PlaceInItems{0, place.offset};
        const u32 tile_length = length_of(work, sequence, row.index, least_steps);
        const u32 head_tile = min(row.offset / tile_length, work.head_tiles() - 1);
        const u32 skipped = row.offset % tile_length;
        const u32 taken = min(tile_length - skipped, end - start);
        tile = work.tile(sequence, row.index, head_tile);
        const int first_step = tile.steps.first + skipped;
        tile.steps = tile.steps.within({first_step, first_step + int(taken)});

        if (taken < tile_length) {
            const u32 tile_start = start - skipped;
            const u32 first_range = tile_start / length;
            const u32 last_range = min((tile_start + tile_length - 1) / length, work.stream_k.ranges - 1);
            tile.split = 2 * index + (skipped == 0);
            tile.splits = last_range - first_range + 1;
            tile.split_rank = index - first_range;
            if (describes_splits()) describe_split(work, tile);
        }
        start += taken;
        place.offset += taken;
        return true;
    }
};
