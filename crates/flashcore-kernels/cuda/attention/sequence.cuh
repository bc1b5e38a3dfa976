// Where each sequence of a batch keeps its queries and keys. Lengths and tables come from device memory, so none is
// trusted: a bad length empties its sequence and is reported through the fault word.
//
// The launch before may have written them, and a kernel may start before that has ended. So nothing here or in the
// kernels reads by `__ldg`, which the compiler may move above the wait for that launch.
#pragma once
#include "config.cuh"
#include "flashcore/operand.cuh"

// The arguments that can be at fault, numbered as in `culprit.rs`.
enum Culprit : u32 { key_indices, rotary, cu_seqlens_q, cu_seqlens_k, kv_lens, page_table, kv_starts, q_lens };

constexpr bool is_paged = Config::page_size > 0;
// The page size as a divisor, which is 1 without pages.
constexpr u32 page_keys = is_paged ? Config::page_size : 1;
// Whether other values may lie right behind a sequence's last key.
constexpr bool keys_are_ragged = Config::packed_keys || Config::key_counts;
constexpr bool queries_are_ragged = Config::packed_queries || Config::query_counts;
constexpr bool is_ragged = keys_are_ragged || Config::key_skips || queries_are_ragged;

struct Sequence {
    int index;
    int query_start, queries;
    int key_start, keys;
    // The keys before `key_start` that `kv_starts` leaves out.
    int skipped_keys;

    int query_batch() const { return Config::packed_queries ? 0 : index; }

    int key_batch() const { return Config::packed_keys ? 0 : index; }

    // Masks and the queries' places count the skipped keys too.
    int mask_column(int key) const { return Config::key_skips ? skipped_keys + key : key; }

    // The key at which a query stands.
    int diagonal(int position) const { return Config::bottom_right ? position + keys - queries : position - mask_column(0); }
};

struct Batch {
    const int* query_starts;
    const int* key_starts;
    const int* query_counts;
    const int* key_counts;
    const int* key_skips;
    const int* pages;
    u32* fault_word;
    i64 pages_stride;
    int sequences, page_count;
    // The extent of the row axis, and the longest that one sequence may be.
    int query_rows, key_rows, max_queries, max_keys;

    void report(int index, Culprit culprit) const { atomicMax(fault_word, min(index + 1, 1 << 27) * 16u + culprit); }

    INLINE Sequence sequence(int index) const {
        Sequence found{index, 0, query_rows, 0, max_keys, 0};
        // All loads come first, so that they share one wait.
        const int2 query_span = Config::packed_queries ? span(query_starts, index) : int2{};
        const int2 key_span = Config::packed_keys ? span(key_starts, index) : int2{};
        const int query_count = Config::query_counts ? query_counts[index] : 0;
        const int key_count = Config::key_counts ? key_counts[index] : 0;
        const int key_skip = Config::key_skips ? key_skips[index] : 0;
        if (Config::packed_queries) {
            const bool fits = expect(span_fits(query_span, query_rows, max_queries), index, cu_seqlens_q);
            found.query_start = fits ? query_span.x : 0;
            found.queries = fits ? query_span.y - query_span.x : 0;
        }
        if (Config::packed_keys) {
            const bool fits = expect(span_fits(key_span, key_rows, max_keys), index, cu_seqlens_k);
            found.key_start = fits ? key_span.x : 0;
            found.keys = fits ? key_span.y - key_span.x : 0;
        }
        if (Config::query_counts) found.queries = expect(u32(query_count) <= found.queries, index, q_lens) ? query_count : 0;
        if (Config::key_counts) found.keys = expect(u32(key_count) <= found.keys, index, kv_lens) ? key_count : 0;
        if (Config::key_skips) {
            found.skipped_keys = expect(u32(key_skip) <= found.keys, index, kv_starts) ? key_skip : found.keys;
            found.key_start += found.skipped_keys;
            found.keys -= found.skipped_keys;
        }
        return found;
    }

    // The last sequence whose `first(index, its first query)` is at most `target`.
    template <class First> INLINE int search(int target, First first) const {
        int low = 0;
        for (int high = sequences - 1; low < high;) {
            const int middle = (low + high + 1) / 2;
            if (first(middle, max(0, query_starts[middle])) <= target) {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        return low;
    }

    // The table's entry, which may be out of range. Only a shared prefix skips keys of a paged cache, and it is whole pages.
    int page(const Sequence& sequence, u32 key) const {
        return pages[sequence.index * pages_stride + u32(sequence.mask_column(key)) / page_keys];
    }

    bool has_page(int page) const { return u32(page) < u32(page_count); }

    // Whether the pages of the keys from `start` to `end` are all in the cache; it reports them if not. The whole warp
    // takes part.
    INLINE bool expect_pages(const Sequence& sequence, int start, int end) const {
        if constexpr (!is_paged) return true;
        bool fit = true;
#pragma unroll 4
        for (u32 entry = start / page_keys + lane_index(); start < end && entry <= (end - 1) / page_keys; entry += 32) {
            fit &= has_page(page(sequence, entry * page_keys));
        }
        return expect(__all_sync(all_lanes, fit), sequence.index, page_table);
    }

    // The key's page must have been checked.
    template <class T> T* key_row(const Operand<T>& cache, const Sequence& sequence, int head, u32 key) const {
        if constexpr (is_paged) return cache.row(page(sequence, key), head, key % page_keys);
        return cache.row(sequence.key_batch(), head, sequence.key_start + key);
    }

    bool expect(bool fits, int index, Culprit culprit) const {
        if (!fits) report(index, culprit);
        return fits;
    }

  private:
    static int2 span(const int* starts, int index) { return {starts[index], starts[index + 1]}; }

    static bool span_fits(int2 span, int rows, int most) {
        return 0 <= span.x && span.x <= span.y && span.y <= rows && span.y - span.x <= most;
    }
};
