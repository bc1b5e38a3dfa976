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
// So causal groups descend, but for the last, which evens out the end. If that is also the first, its first wave starts all at
// once, and can descend without harm to LPT. Those tiles begin at their own diagonals, which spaces them out, and turn to the
// last rows once they reach the rows that all of them see. Later tiles then find those rows free.
//
// Tiles that would still end late are split.
#pragma once
#include "backward/work_tile.cuh"

// A split moves as many bytes as a step or two do, and one block adds up all splits.
constexpr float fewest_steps_in_split = 4.0f;
constexpr u32 most_splits = 32;
// The longest work tile, as a fraction of a block's average steps. It depends on what follows it in the list.
struct LongestFraction {
    static constexpr float among_equals = 0.9f;
    static constexpr float in_any_order = 0.7f;
    static constexpr float in_lpt_order = 1.1f;
    // With more splits than heads, the key tiles' additions to one tile of dQ soon take longer than a split does.
    static constexpr float of_one_head = 1.5f;
    // A tile this short fits in anywhere.
    static constexpr float harmless = 0.15f;
    // Of the steps that are not listed yet. As in guided self-scheduling, work tiles then shrink towards the end.
    static constexpr float of_the_rest = 1.3f;
};
// A key tile's steps under a mask are estimated from this many of its classes.
constexpr int sampled_classes = 32;
// Under a mask, neighbouring key tiles advance unevenly, and the more of one head run at once, the more they wait. So a swizzle
// group has up to this many KV heads even if they overflow L2, as long as each step's rows still have so many readers at a time.
constexpr u32 most_interleaved_heads = 8;
constexpr float fewest_readers = 4.0f;
constexpr int all_tiles = 1 << 30;

class Planner {
    static constexpr int chunk = Config::threads;

    const Work& work;
    const WorkList& work_list;
    const u32 group;
    const u32 kv_heads;
    // The steps that a block has on average: of all tiles, and of those that are not listed yet.
    float load = 0.0f;
    float load_left = 0.0f;
    // The steps of the longest key tile.
    u32 longest = 1;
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

    bool has_classes() const { return Config::has_masks && work.classes; }

    // Exact without masks.
    u32 steps_of(const Sequence& sequence, int kv_head, int key_tile) const {
        const Steps seen = row_tiles_seeing(work.window, sequence, key_tile);
        if (!has_classes() || seen.count() == 0) return group * seen.count();
        const u32 first_row = work.row_tile_offset(sequence.index, sequence.query_start) + seen.first;
        const u32 rows_of_head = work.classes_differ_by_head ? work.total_row_tiles.value : 0;
        u32 open = 0;
#pragma unroll 8
        for (u32 sample = 0; sample < sampled_classes; ++sample) {
            u32 rounds = sample;
            const u32 head = kv_head * group + work.heads_per_kv_head.take(rounds);
            const u32 class_row = head * rows_of_head + first_row + (2 * sample + 1) * u32(seen.count()) / (2 * sampled_classes);
            open += work.classes[u64(class_row) * work.class_stride + key_tile] & visible;
        }
        return (u64(group * seen.count()) * open + sampled_classes - 1) / sampled_classes;
    }

    // The threads divide the sequences among them, and where there are few, their tiles.
    void measure_load() {
        const u32 threads_of_sequence = max(chunk / max(work.batch.sequences, 1), 1);
        const u32 measured_heads = has_classes() && work.classes_differ_by_head ? kv_heads : 1;
        u64 tiles = 0;
        u64 steps = 0;
        __shared__ u32 most_steps;
        if (threadIdx.x == 0) most_steps = 1;
        u32 own_most = 0;
        for (u32 at = threadIdx.x; at < work.batch.sequences * threads_of_sequence; at += chunk) {
            const Sequence sequence = work.batch.sequence(at / threads_of_sequence);
            const u32 count = key_tiles(sequence);
            for (u32 tile = at % threads_of_sequence; tile < count * measured_heads; tile += threads_of_sequence) {
                tiles += 1;
                const u32 of_tile = steps_of(sequence, Config::has_masks ? tile / count : 0, Config::has_masks ? tile % count : tile);
                steps += of_tile;
                own_most = max(own_most, of_tile);
            }
        }
        const u32 copies = kv_heads / measured_heads;
        tiles = copies * scan(tiles).total;  // Spare barrier: the first scan has no earlier readers to wait for.
        atomicMax(&most_steps, own_most);
        load = load_left = float(copies * scan(steps).total) / work_list.resident_blocks;
        longest = most_steps;
        const u32 left_over = u32(tiles) % work_list.resident_blocks;
        last_wave = tiles - left_over;
        blocks_in_last_wave = work_list.resident_blocks / max(left_over, 1);
    }

    static u32 splits_within(u32 steps, float limit) { return min(u32(ceilf(steps / fmaxf(limit, fewest_steps_in_split))), most_splits); }

    // Tiles that are all split alike still go longest first.
    u32 splits_in_lpt_order() const {
        if (work_list.partial_capacity == 0) return 1;
        const u32 splits = splits_within(longest, LongestFraction::in_lpt_order * load);
        return splits <= group ? max(splits, 1u) : max(group, splits_within(longest, LongestFraction::of_one_head * load));
    }

    // Where the group descends, no split is shorter than `least`.
    u32 splits_of(u32 steps, bool is_in_last_wave, float load_from_here, float least) const {
        if (steps == 0 || partials_taken >= work_list.partial_capacity) return 1;
        if (descends) {
            const float limit = fminf(LongestFraction::in_any_order * load, LongestFraction::of_the_rest * load_from_here);
            return max(splits_within(steps, fmaxf(limit, least)), 1u);
        }
        if (is_triangular) return steps <= LongestFraction::harmless * load ? 1 : min(splits_in_lpt_order(), ceil_div(steps, 2));
        if (is_in_last_wave) return min(splits_within(steps, 0.0f), blocks_in_last_wave);
        return splits_within(steps, LongestFraction::among_equals * load);
    }

    // Each thread brings a key tile, or none. They join the list in the threads' order.
    void list_tiles(bool has_tile, const Sequence& sequence, int kv_head, int key_tile, int reversed_key_tiles) {
        const u32 own_steps = has_tile ? steps_of(sequence, kv_head, key_tile) : 0;
        const Scan tiles = scan(has_tile);
        const Scan steps = scan(own_steps);
        const bool is_in_last_wave = tiles_listed + tiles.before >= last_wave;
        const float load_from_here = load_left - float(steps.before) / work_list.resident_blocks;
        tiles_listed += tiles.total;
        load_left -= float(steps.total) / work_list.resident_blocks;

        // The longest tiles of a group that descends may come last. They must not find the partial results used up, so the
        // splits grow until they fit, and leave half for the tiles that are still to come.
        const u32 room = (work_list.partial_capacity - partials_taken) / (load_left < 1.0f ? 1 : 2);
        u32 splits;
        Scan partials;
        NO_UNROLL
        for (float least = fewest_steps_in_split;; least *= 1.5f) {
            splits = splits_of(own_steps, is_in_last_wave, load_from_here, least);
            partials = scan(splits > 1 ? splits : 0);
            if (!descends || partials.total <= room) break;
        }
        const u32 first_partial = partials_taken + partials.before;
        if (first_partial + splits > work_list.partial_capacity) splits = 1;
        const Scan listed = scan(has_tile ? splits : 0);

        WorkTile work_tile;
        work_tile.sequence = sequence;
        work_tile.key_tile = key_tile;
        work_tile.kv_head = kv_head;
        work_tile.first_head = kv_head * group;
        work_tile.row_tiles = row_tiles_seeing(work.window, sequence, key_tile);
        work_tile.row_tile_offset = work.row_tile_offset(sequence.index, sequence.query_start);
        work_tile.first_partial = first_partial;
        work_tile.splits = splits;
        work_tile.reversed_key_tiles = reversed_key_tiles;
        work_tile.ascending_row_tiles = descends ? all_tiles : 0;
        if (!descends && key_tile < reversed_key_tiles) {
            work_tile.ascending_row_tiles = row_tiles_seeing(work.window, sequence, reversed_key_tiles - 1).first - work_tile.row_tiles.first;
        }
        // Sequences that overlap can ask for more work tiles than there is room for. No work tile waits for a later one.
        const u32 first_entry = entries_listed + listed.before;
        NO_UNROLL
        for (u32 split = 0; has_tile && split < splits && first_entry + split < work_list.capacity; ++split) {
            work_tile.split = split;
            work_list.list[first_entry + split] = work_tile;
        }
        partials_taken = min(partials_taken + u32(partials.total), work_list.partial_capacity);
        entries_listed = min(entries_listed + u32(listed.total), work_list.capacity);
    }

    // The KV heads of the next swizzle group, of which the first has the most keys.
    u32 swizzle_size(const Sequence& first, u32 heads_left) const {
        const u32 tiles = key_tiles(first);
        const u32 typical = max(steps_of(first, 0, tiles / 2), 1);
        u32 fit = max(work_list.steps_in_l2 / typical, 1);
        if (has_classes()) {
            const float density = float(typical) / max(group * row_tiles_seeing(work.window, first, tiles / 2).count(), 1);
            fit = max(fit, min(u32(ceilf(density * work_list.resident_blocks / fewest_readers)), most_interleaved_heads));
        }
        // The last group needs enough short tiles to even out its long ones.
        const float load_after = load_left - float(fit) * tiles * typical / work_list.resident_blocks;
        const bool is_last = is_triangular && load_after < 1.5f * fminf(2 * typical, load);
        return is_last || heads_left < fit + (has_classes() ? fit : fit / 2) ? heads_left : fit;
    }

    // How many ranks of the first `heads` KV heads the first wave holds whole. Each thread tries one number.
    u32 ranks_in_first_wave(const Sequence* sorted, u32 heads, u32 ranks) const {
        const u32 tried = threadIdx.x + 1;
        u32 tiles = 0;
        for (u32 head = 0; head < heads && tiles <= work_list.resident_blocks; head += kv_heads) {
            const u32 joins_at = ranks - key_tiles(sorted[head / kv_heads]);
            tiles += min(kv_heads, heads - head) * (tried - min(joins_at, tried));
        }
        return scan(tried <= ranks && u64(tiles) * splits_in_lpt_order() <= work_list.resident_blocks).total;  // Spare barrier: its first, as no scan came just before.
    }

    void list_chunk(const Sequence* sorted, u32 sequences) {
        const u32 all_heads = sequences * kv_heads;
        for (u32 first = 0, size; first < all_heads && sorted[first / kv_heads].keys > 0; first += size) {
            const u32 ranks = key_tiles(sorted[first / kv_heads]);
            size = min(swizzle_size(sorted[first / kv_heads], all_heads - first), (1u << 30) / ranks);
            // The order of a batch-invariant call must not depend on the other sequences.
            constexpr bool may_reverse = is_triangular && !Config::batch_invariant;
            // Only splits can even out the end of a group that descends.
            descends = Config::last_keys_first || (may_reverse && work_list.partial_capacity > 0 && uniform(first + size < all_heads));
            u32 reversed_ranks = descends ? ranks : 0;
            if (may_reverse && !descends && tiles_listed == 0) reversed_ranks = ranks_in_first_wave(sorted, size, ranks);
            for (u32 start = 0; start < size * ranks; start += chunk) {
                const u32 place = (start + threadIdx.x) / size;
                const u32 rank = place < reversed_ranks ? reversed_ranks - 1 - place : place;
                const u32 head = first + (start + threadIdx.x) % size;
                const Sequence sequence = sorted[head / kv_heads];
                // Shorter sequences join later, and in LPT order with tiles as long as those beside them.
                const u32 first_rank = descends ? 0 : ranks - key_tiles(sequence);
                const bool has_tile = rank - first_rank < key_tiles(sequence);
                list_tiles(has_tile, sequence, head % kv_heads, has_tile ? rank - first_rank : 0, reversed_ranks - first_rank);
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
