// Balances tiles that are too few, or too unequal, to be dealt out whole: decoding above all.
//
// Their steps are laid end to end in a **stream**, which is cut into equal **shares**. A sequence so gets blocks in
// proportion to its real length, with no launch before to count them. A share holds at most two parts of cut tiles:
// one that began earlier, whose result goes to place `2 * share`, and one that goes on, whose result goes to the next.
//
// The whole warp takes part in all of this, and gets the same tiles.
#pragma once
#include "flashcore/warp.cuh"
#include "schedule/work.cuh"

class Share {
    // Tiles that are cut alike find each other's keys in L2, which is worth shares that are longer by one step in this many.
    static constexpr u32 slack_for_alike = 16;

    u32 index;
    u32 length;
    // A tile takes at least this much of the stream, so that even one with no keys is visited.
    u32 least_steps;
    // What is left of it, and where that starts among the sequences.
    u32 start = 0, end = 0;
    PlaceInItems place;
    bool offsets_fit;

    struct Totals {
        u32 tiles = 0, steps = 0, longest = 0;
    };

    // Where several blocks share their tiles, the first lists the parts.
    static bool lists_parts() { return lane_index() == 0 && blockIdx.x % Config::blocks_per_tile == 0; }

    // Within a sequence the stream has all members of the first row tile, then those of the next.
    INLINE static u32 row_tiles_of(const Work& work, const Sequence& sequence) {
        return work.is_streamed(sequence) ? ceil_div(sequence.queries, tile_positions) : 0;
    }

    INLINE static u32 length_of(const Work& work, const Sequence& sequence, int row_tile, u32 least_steps) {
        return max(work.tile(sequence, row_tile, 0).steps.count(), least_steps);
    }

    INLINE void add_sequence(Totals& totals, const Work& work, int index, u32 least_steps) const {
        const Sequence sequence = work.batch.sequence(index, offsets_fit);
        NO_UNROLL
        for (int row_tile = 0; row_tile < row_tiles_of(work, sequence); ++row_tile) {
            const u32 length = length_of(work, sequence, row_tile, least_steps);
            totals.tiles += work.members();
            totals.steps += work.members() * length;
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
        const auto stretch_length = [&](int index) INLINE {
            Totals totals;
            add_sequence(totals, work, index, least_steps);
            return totals.steps;
        };
        if constexpr (is_ragged) {
            place = settle(place, work.batch.sequences, stretch_length);
        } else {
            place = {int(start / stretch_length(0)), start % stretch_length(0)};
        }
    }

  public:
    INLINE void begin(const Work& work, u32 share) {
        offsets_fit = work.batch.expect_query_offsets();
        const Totals totals = add_up(work);
        const u32 shares = work.stream_k.shares;
        const bool are_few = 0 < totals.tiles && totals.tiles <= shares;
        index = share;
        length = max(1u, ceil_div(totals.steps, shares));
        if (work.stream_k.cuts_alike && are_few) {
            const u32 alike = ceil_div(totals.steps, shares - shares % totals.tiles);
            if (alike <= length + length / slack_for_alike) length = alike;
        }
        least_steps = 1;
        u32 stream_steps = totals.steps;
        if (are_few && totals.longest <= length + work.stream_k.cut_steps) {
            // Cutting would gain less than it costs, so each share is one tile.
            length = least_steps = totals.longest;
            stream_steps = totals.tiles * length;
        }
        start = min(share * length, stream_steps);
        end = min(start + length, stream_steps);
        place = {0, start};
        if (lists_parts()) work.stream_k.parts[2 * share].count = work.stream_k.parts[2 * share + 1].count = 0;
    }

    // Gives the next tile of the share, or the part of it that lies in the share, if there is one.
    INLINE bool next(const Work& work, Tile& tile) {
        if (start >= end) return false;
        find_sequence(work);
        if (place.index >= work.batch.sequences) return false;
        const Sequence sequence = work.batch.sequence(place.index, offsets_fit);
        const u32 row_tiles = row_tiles_of(work, sequence);
        const auto row_length = [&](int row_tile) INLINE { return work.members() * length_of(work, sequence, row_tile, least_steps); };
        const PlaceInItems row = row_tiles > 1 ? settle({0, place.offset}, row_tiles, row_length) : PlaceInItems{0, place.offset};
        const u32 tile_length = length_of(work, sequence, row.index, least_steps);
        const u32 member = min(row.offset / tile_length, work.members() - 1);
        const u32 skipped = row.offset % tile_length;
        const u32 taken = min(tile_length - skipped, end - start);
        tile = work.tile(sequence, row.index, member);
        const int first_step = tile.steps.first + skipped;
        tile.steps = tile.steps.within({first_step, first_step + int(taken)});

        if (taken < tile_length) {
            const u32 tile_start = start - skipped;
            const u32 first_share = tile_start / length;
            const u32 last_share = min((tile_start + tile_length - 1) / length, work.stream_k.shares - 1);
            tile.split = 2 * index + (skipped == 0);
            if (lists_parts()) {
                work.stream_k.parts[tile.split] = {int(last_share - first_share + 1), int(index - first_share),
                                                sequence.query_batch(), sequence.query_start + tile.first_position,
                                                tile.rows(), tile.first_head, tile.slice};
            }
        }
        start += taken;
        place.offset += taken;
        return true;
    }
};
