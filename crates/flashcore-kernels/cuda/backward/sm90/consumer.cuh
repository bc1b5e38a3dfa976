// What the two warpgroups that compute do around their steps, however they divide those.
#pragma once
#include "attention/store_rows.cuh"
#include "backward/hidden_keys.cuh"
#include "backward/parts.cuh"
#include "backward/scores.cuh"
#include "backward/sm90/products.cuh"

// dK or dV. TMA fills a chunk up with zeros, so a product may take more columns than the head has.
template <int Columns> using SumsOf = Fragment<Config::column_multiple * ceil_div(Columns, Config::column_multiple)>;
using KeySums = SumsOf<Config::head_dim>;
using ValueSums = SumsOf<Config::value_dim>;

// Named barriers; 0 is the block's.
constexpr int consumers_barrier = 1;
constexpr int factors_barrier = 2;

inline void sync_consumers() { named_barrier_sync<consumer_threads>(consumers_barrier); }

// TMA clips at the tensor's edge, not the sequence's or the window's, and a weight of zero does not stop a NaN.
template <int Chunks, int Rows> INLINE inline void clear_rows_outside(u32 tile, Steps valid) {
    NO_UNROLL
    for (int at = own_piece(); at < Rows * 128; at += 16 * consumer_threads) {
        if (valid.first <= at / 128 && at / 128 < valid.end) continue;
        UNROLL
        for (int chunk = 0; chunk < Chunks; ++chunk) store_shared_piece(tile + chunk * Rows * 128 + at, {0, 0, 0, 0});
    }
}

struct Consumer {
    const Params& params;
    const Shared& shared;
    const int warp;
    u32 tiles_done = 0;
    u32 steps_done = 0;
    PipelineState<1> key_at;
    StepScores<tile_rows>::KeyWords key_words;
    u32 step_flags;

    const Handover& handover() const { return shared.handover(tiles_done % work_tile_stages); }

    const WorkTile& work_tile() const { return handover().work_tile; }

    // The first of this warp's 16 keys in the tile.
    int first_key() const { return 16 * (divides_roles ? warp % 4 : warp); }

    u32 queries() const { return shared.query(steps_done % query_stages); }

    u32 d_outs() const { return shared.d_out(steps_done % Config::d_out_stages); }

    void await_d_outs() const { shared.d_outs.wait_full(after<Config::d_out_stages>(steps_done)); }

    void release_d_outs() const {
        PipelineState<Config::d_out_stages> at = after<Config::d_out_stages>(steps_done);
        shared.d_outs.release(at);
    }

    void release_queries() const {
        PipelineState<query_stages> at = after<query_stages>(steps_done);
        shared.queries.release(at);
    }

    INLINE void await_keys() const {
        shared.keys.wait_full(key_at);
        const KeyRange rows = params.work.window.keys_seen(work_tile().sequence).from(work_tile().first_key());
        constexpr bool may_have_stray_keys = keys_are_ragged || Config::window_left || has_unseen_last_keys;
        const bool has_stray_keys = may_have_stray_keys && uniform(rows.first > 0 || rows.end < tile_keys);
        if (!has_stray_keys && !Config::has_masks) return;
        // V lies right behind K.
        if (has_stray_keys) clear_rows_outside<head_chunks + value_chunks, tile_keys>(shared.key(), {rows.first, rows.end});
        if (Config::has_masks) make_keys_finite<consumer_threads>(shared.key());
        fence_async_proxy();
        sync_consumers();
    }

    const Step& step() const { return shared.step(steps_done % query_stages); }

    INLINE void await_queries() {
        shared.queries.wait_full(after<query_stages>(steps_done));
        step_flags = uniform(step().flags);
        if (!queries_are_ragged || !(step_flags & has_stray_rows)) return;
        const int valid_rows = work_tile().sequence.queries - step().first_position;
        await_d_outs();
        clear_rows_outside<head_chunks, tile_rows>(queries(), {0, valid_rows});
        clear_rows_outside<value_chunks, tile_rows>(d_outs(), {0, valid_rows});
        fence_async_proxy();
        sync_consumers();
    }

    // Ask for it only when the scores are there, or what it reads takes registers until then.
    INLINE StepScores<tile_rows> scores() const {
        const Step current{step().first_position, step().head, step_flags};
        const float* stats = shared.stats(steps_done % query_stages);
        return {params, work_tile().sequence, current, stats, work_tile().first_key() + first_key(), 0, key_words};
    }

    // Calls `take_step()` for each step of the work tile, once its queries are there.
    template <class TakeStep> INLINE void for_each_step(TakeStep take_step) {
        if (!uniform(handover().has_steps)) return;
        key_words = key_words.from(params, work_tile().sequence, work_tile().first_key() + first_key());
        await_keys();
        NO_UNROLL
        do {
            await_queries();
            take_step();
            ++steps_done;
        } while (!(step_flags & is_last_step));
        shared.keys.release(key_at);
    }

    template <int Columns, int Width> INLINE void store(const Operand<Element>& gradient, Fragment<Width>& sums, float factor) const {
        const WorkTile& work_tile = this->work_tile();
        Element* first = key_row(gradient, work_tile.sequence, work_tile.kv_head, work_tile.first_key() + first_key());
        const auto row_at = [&](int row) { return first + row * gradient.row_stride; };
        const int rows = work_tile.keys_left() - first_key();
        sums.scale_rows({factor, factor});
        if (Columns % 8 == 0 && params.gradients_are_aligned) {
            store_lines(sums, rows, Columns, row_at, shared.staging(steps_done, warp));
        } else {
            store_elements(sums, rows, Columns, row_at, gradient.column_stride);
        }
    }

    // Calls `compute_work_tile()` for each of the block's work tiles.
    template <class ComputeWorkTile> INLINE void for_each_work_tile(ComputeWorkTile compute_work_tile) {
        NO_UNROLL
        for (;; ++tiles_done) {
            PipelineState<work_tile_stages> at = after<work_tile_stages>(tiles_done);
            shared.work_tiles.wait_full(at);
            if (uniform(work_tile().sequence.index) < 0) return;
            compute_work_tile();
            // The staging memory is about to be written by other warps.
            sync_consumers();
            shared.work_tiles.release(at);
        }
    }
};
