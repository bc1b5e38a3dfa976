// The tile scheduler of the backward pass. One block lists the call's work tiles in the order in which blocks will take them,
// while the other blocks of `prepare_rows.cu` prepare the rows.
//
// KV heads go in swizzle groups whose Q, d_out and dQ fit L2, and a group goes key tile by key tile. Neighbouring key tiles of
// one head should reach each tile of dQ some steps apart, so that neither waits for the other's addition:
//
// - In descending order, each causal key tile starts at its own diagonal, behind the one before it, and never catches up.
//   FlashAttention-3 orders its deterministic mode so. But the longest tiles then come last.
// - In ascending order the longest come first (LPT), but all start at the same tile of dQ and wait in line.
//
// So causal groups descend, but for the last, which evens out the end. Tiles that would still end late are split.
#pragma once
#include "backward/work_tile.cuh"

// A split moves as many bytes as a few steps do, and one block adds up all splits.
constexpr u32 fewest_steps_in_split = 8;
constexpr u32 most_splits = 32;
// As fractions of a block's average steps: a longer work tile would end last, and a shorter one fits in anywhere.
constexpr float longest_fraction = 0.9f;
constexpr float harmless_fraction = 0.25f;
// A key tile's steps under a mask are estimated from this many of its classes.
constexpr int sampled_classes = 16;

class Planner {
    static constexpr int chunk = Config::threads;
    // Whether a sequence's first key tiles are its longest.
    static constexpr bool is_triangular = Config::window_right && !Config::window_left;

    const Work& work;
    const WorkList& work_list;
    const u32 group;
    const u32 kv_heads;
    // The steps that a block has on average: of all tiles, and of those that are not listed yet.
    float load = 0.0f;
    float load_left = 0.0f;
    // The most tiles of queries that a key tile has.
    u32 most_row_tiles = 1;
    // The last wave starts at this tile, and each of its tiles could have so many blocks.
    u64 last_wave = 0;
    u32 blocks_in_last_wave = 1;
    u64 tiles_listed = 0;
    u32 entries_listed = 0;
    u32 partials_taken = 0;
    // The order of the swizzle group that is being listed.
    bool descends;

    struct Scan {
        u64 before, total;
    };

    // The sum of `value` over the threads before this one, and over all.
    static Scan scan(u64 value) {
        __shared__ u64 of_warps[chunk / 32];
        u64 through = value;
        UNROLL
        for (int distance = 1; distance < 32; distance *= 2) {
            const u64 earlier = __shfl_up_sync(all_lanes, through, distance);
            through += lane_index() >= distance ? earlier : 0;
        }
        __syncthreads();
        if (lane_index() == 31) of_warps[threadIdx.x / 32] = through;
        __syncthreads();
        Scan sums{through - value, 0};
        UNROLL
        for (int warp = 0; warp < chunk / 32; ++warp) {
            sums.before += warp < threadIdx.x / 32 ? of_warps[warp] : 0;
            sums.total += of_warps[warp];
        }
        return sums;
    }

    static u32 key_tiles(const Sequence& sequence) { return ceil_div(sequence.keys, Config::tile_keys); }

    // Exact without masks.
    u32 steps_of(const Sequence& sequence, int kv_head, int key_tile) const {
        const Steps seen = row_tiles_seeing(work.window, sequence, key_tile);
        if (!Config::has_masks || !work.classes || seen.count() == 0) return group * seen.count();
        u32 open = 0;
        UNROLL
        for (int sample = 0; sample < sampled_classes; ++sample) {
            const int row_tile = seen.first + (2 * sample + 1) * u32(seen.count()) / (2 * sampled_classes);
            open += work.classes[u64(work.tile(sequence, row_tile, kv_head * group).class_row) * work.class_stride + key_tile] & visible;
        }
        return group * ceil_div(seen.count() * open, sampled_classes);
    }

    // The threads divide the sequences among them, and where there are few, their tiles.
    void measure_load() {
        const u32 threads_of_sequence = max(chunk / max(work.batch.sequences, 1), 1);
        u64 tiles = 0;
        u64 steps = 0;
        __shared__ u32 most_steps;
        if (threadIdx.x == 0) most_steps = group;
        u32 own_most = 0;
        for (u32 at = threadIdx.x; at < work.batch.sequences * threads_of_sequence; at += chunk) {
            const Sequence sequence = work.batch.sequence(at / threads_of_sequence);
            for (u32 tile = at % threads_of_sequence; tile < key_tiles(sequence); tile += threads_of_sequence) {
                tiles += 1;
                const u32 of_tile = steps_of(sequence, 0, tile);
                steps += of_tile;
                own_most = max(own_most, of_tile);
            }
        }
        tiles = kv_heads * scan(tiles).total;  // Spare barrier: the first scan has no earlier readers to wait for.
        atomicMax(&most_steps, own_most);
        load = load_left = float(kv_heads * scan(steps).total) / work_list.resident_blocks;
        most_row_tiles = most_steps / group;
        const u32 left_over = u32(tiles) % work_list.resident_blocks;
        last_wave = tiles - left_over;
        blocks_in_last_wave = work_list.resident_blocks / max(left_over, 1);
    }

    struct Splitting {
        u32 heads, head_splits;
        u32 row_tiles, row_splits;

        u32 count() const { return head_splits * row_splits; }
    };

    // Heads are divided first. Their splits keep pace with the neighbouring tiles', which ranges of rows may not.
    Splitting splitting_of(u32 row_tiles, u32 steps, bool is_in_last_wave, float load_from_here) const {
        const Splitting whole{group, 1, row_tiles, 1};
        if (steps <= fewest_steps_in_split || partials_taken >= work_list.partial_capacity) return whole;
        float limit = longest_fraction * load;
        // The rows by which its heads are counted out.
        u32 rows = ceil_div(steps, group);
        if (descends) {
            // The longest tiles may come last, and must then be short. Some partial results are always kept for them.
            const float affordable = 2.0f * load_left * work_list.resident_blocks / (work_list.partial_capacity - partials_taken);
            limit = fmaxf(fminf(load_from_here, load / 2), affordable);
        } else if (is_triangular) {
            // Tiles that are all split alike still go longest first.
            if (steps <= harmless_fraction * load) return whole;
            rows = most_row_tiles;
        } else if (is_in_last_wave) {
            limit = ceil_div(steps, blocks_in_last_wave);
        }
        limit = fmaxf(limit, max(fewest_steps_in_split, ceil_div(steps, most_splits)));
        const u32 head_splits = ceil_div(group, max(min(u32(limit) / rows, group), 1));
        const u32 heads = ceil_div(group, head_splits);
        // Ranges of rows count those that the masks hide too.
        const u32 rows_in_split = fmaxf(fminf(limit * (float(group * row_tiles) / steps), row_tiles), 1.0f);
        return {heads, ceil_div(group, heads), rows_in_split, ceil_div(row_tiles, rows_in_split)};
    }

    // Each thread brings a key tile, or none. They join the list in the threads' order.
    void list_tiles(bool has_tile, const Sequence& sequence, int kv_head, int key_tile) {
        const Steps seen = has_tile ? row_tiles_seeing(work.window, sequence, key_tile) : Steps{};
        const u32 own_steps = has_tile ? steps_of(sequence, kv_head, key_tile) : 0;
        const Scan tiles = scan(has_tile);
        const Scan steps = scan(own_steps);
        const float load_from_here = load_left - float(steps.before) / work_list.resident_blocks;
        Splitting plan = splitting_of(seen.count(), own_steps, tiles_listed + tiles.before >= last_wave, load_from_here);
        const Scan partials = scan(plan.count() > 1 ? plan.count() : 0);
        const u32 first_partial = partials_taken + partials.before;
        if (first_partial + plan.count() > work_list.partial_capacity) plan = {group, 1, u32(seen.count()), 1};
        const Scan listed = scan(has_tile ? plan.count() : 0);

        // Sequences that overlap can ask for more work tiles than there is room for. No work tile waits for a later one.
        const u32 first_entry = entries_listed + listed.before;
        NO_UNROLL
        for (u32 split = 0; has_tile && split < plan.count() && first_entry + split < work_list.capacity; ++split) {
            const int heads_before = split % plan.head_splits * plan.heads;
            const int rows_before = split / plan.head_splits * plan.row_tiles;
            const int first_row_tile = descends ? seen.first + rows_before : seen.end - rows_before - plan.row_tiles;
            WorkTile work_tile;
            work_tile.sequence = sequence;
            work_tile.key_tile = key_tile;
            work_tile.kv_head = kv_head;
            work_tile.first_head = kv_head * group + heads_before;
            work_tile.heads = min(plan.heads, group - heads_before);
            work_tile.row_tiles = seen.within({first_row_tile, first_row_tile + int(plan.row_tiles)});
            work_tile.row_tile_offset = work.row_tile_offset(sequence.index, sequence.query_start);
            work_tile.first_partial = first_partial;
            work_tile.split = split;
            work_tile.splits = plan.count();
            work_tile.descends = descends;
            work_list.list[first_entry + split] = work_tile;
        }
        tiles_listed += tiles.total;
        load_left -= float(steps.total) / work_list.resident_blocks;
        partials_taken = min(partials_taken + u32(partials.total), work_list.partial_capacity);
        entries_listed = min(entries_listed + u32(listed.total), work_list.capacity);
    }

    // The KV heads of the next swizzle group, of which the first has the most keys.
    u32 swizzle_size(const Sequence& first, u32 heads_left) const {
        const u32 tiles = key_tiles(first);
        const u32 typical = max(steps_of(first, 0, tiles / 2), 1);
        const u32 longest = is_triangular ? 2 * typical : typical;
        const u32 fit = max(work_list.steps_in_l2 / typical, 1);
        // The last group needs enough short tiles to even out its long ones.
        const float load_after = load_left - float(fit) * tiles * typical / work_list.resident_blocks;
        const bool is_last = is_triangular && load_after < 1.5f * fminf(longest, load);
        return is_last || heads_left < fit + fit / 2 ? heads_left : fit;
    }

    void list_chunk(const Sequence* sorted, u32 sequences) {
        const u32 all_heads = sequences * kv_heads;
        for (u32 first = 0, size; first < all_heads && sorted[first / kv_heads].keys > 0; first += size) {
            const u32 ranks = key_tiles(sorted[first / kv_heads]);
            size = min(swizzle_size(sorted[first / kv_heads], all_heads - first), (1u << 30) / ranks);
            // A batch-invariant call has no room for splits. Its order must not depend on the other sequences.
            const bool may_descend = order_may_vary && work_list.partial_capacity > 0;
            descends = Config::last_keys_first || (may_descend && uniform(first + size < all_heads));
            for (u32 start = 0; start < size * ranks; start += chunk) {
                const u32 rank = (start + threadIdx.x) / size;
                const u32 head = first + (start + threadIdx.x) % size;
                const Sequence sequence = sorted[head / kv_heads];
                // Shorter sequences join later, with tiles as long as those beside them.
                const u32 tiles_after = ranks - 1 - rank;
                const u32 tiles = key_tiles(sequence);
                list_tiles(tiles_after < tiles, sequence, head % kv_heads, descends ? tiles_after : tiles - 1 - tiles_after);
            }
        }
    }

    // Puts a chunk of sequences in order of their keys, most first.
    void sort_chunk(Sequence* sorted, int first, int count) const {
        __shared__ int keys[chunk];
        const bool has_one = threadIdx.x < count;
        const Sequence sequence = has_one ? work.batch.sequence(first + threadIdx.x) : Sequence{};
        keys[threadIdx.x] = sequence.keys;
        __syncthreads();
        int rank = is_ragged ? 0 : threadIdx.x;
        for (int other = 0; is_ragged && other < count; ++other) {
            rank += keys[other] > sequence.keys || (keys[other] == sequence.keys && other < threadIdx.x);
        }
        if (has_one) sorted[rank] = sequence;
        __syncthreads();
    }

  public:
    Planner(const Work& work, const WorkList& work_list)
        : work(work), work_list(work_list), group(work.heads_per_kv_head.value), kv_heads(work.head_groups.value / group) {}

    void plan() {
        __shared__ Sequence sorted[chunk];
        for (u32 at = threadIdx.x; at < work_list.partial_capacity * summing_warps; at += chunk) work_list.split_semaphores[at] = 0;
        measure_load();
        for (int first = 0; first < work.batch.sequences; first += chunk) {
            const int count = min(chunk, work.batch.sequences - first);
            sort_chunk(sorted, first, count);
            list_chunk(sorted, count);
        }
        if (threadIdx.x == 0) {
            *work_list.count = entries_listed;
            *work_list.tile_counter = 0;
        }
    }
};
