// Where each sequence of a batch keeps its queries and keys. Lengths and tables come from device memory, so none is
// trusted: a bad one empties its sequence and is reported through the fault word.
#pragma once
#include "flashcore/operand.cuh"
#include "config.cuh"

// The arguments that can be at fault, numbered as in `culprit.rs`.
enum Culprit : u32 { cu_seqlens_q, cu_seqlens_k, kv_lens, page_table, kv_starts, q_lens };

// The page size as a divisor, which is 1 without pages.
constexpr u32 page_keys = Config::page_size > 0 ? Config::page_size : 1;

struct Sequence {
    int index;
    int query_start, queries;
    int key_start, keys;
    // The keys before `key_start` that `kv_starts` leaves out. Masks and places still count them.
    int skipped_keys;

    int query_batch() const { return Config::packed_queries ? 0 : index; }

    int key_batch() const { return Config::packed_keys ? 0 : index; }

    // Query i stands at key i + shift.
    int shift() const { return Config::bottom_right ? keys - queries : -skipped_keys; }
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

    void report(int index, Culprit culprit) const { atomicMax(fault_word, min(index + 1, 1 << 28) * 8u + culprit); }

    INLINE Sequence sequence(int index) const {
        Sequence found{index, 0, query_rows, 0, max_keys, 0};
        if (Config::packed_queries) {
            span(query_starts, query_rows, max_queries, cu_seqlens_q, index, found.query_start, found.queries);
        }
        if (Config::packed_keys) span(key_starts, key_rows, max_keys, cu_seqlens_k, index, found.key_start, found.keys);
        if (Config::query_counts) found.queries = count(query_counts, found.queries, q_lens, index, 0);
        if (Config::key_counts) found.keys = count(key_counts, found.keys, kv_lens, index, 0);
        if (Config::key_skips) {
            found.skipped_keys = count(key_skips, found.keys, kv_starts, index, found.keys);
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
            if (first(middle, max(0, __ldg(query_starts + middle))) <= target) {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        return low;
    }

    int page(const Sequence& sequence, u32 key) const {
        return __ldg(pages + sequence.index * pages_stride + key / page_keys);
    }

    template <class T> T* key_row(const Operand<T>& cache, const Sequence& sequence, int head, u32 key) const {
        if constexpr (Config::page_size > 0) return cache.row(page(sequence, key), head, key % page_keys);
        return cache.row(sequence.key_batch(), head, sequence.key_start + key);
    }

  private:
    INLINE int count(const int* counts, int room, Culprit culprit, int index, int if_bad) const {
        const int given = __ldg(counts + index);
        const bool fits = u32(given) <= u32(room);
        if (!fits) report(index, culprit);
        return fits ? given : if_bad;
    }

    INLINE void span(const int* starts, int rows, int most, Culprit culprit, int index, int& start, int& count) const {
        const int first = __ldg(starts + index), end = __ldg(starts + index + 1);
        const bool fits = 0 <= first && first <= end && end <= rows && end - first <= most;
        if (!fits) report(index, culprit);
        start = fits ? first : 0;
        count = fits ? end - first : 0;
    }
};
