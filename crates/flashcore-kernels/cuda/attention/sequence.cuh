// Where each sequence of a batch keeps its queries and keys. Lengths and tables come from device memory, so none is
// trusted: a bad one empties its sequence and is reported through the status word.
#pragma once
#include "flashcore/operand.cuh"
#include "config.cuh"

// The arguments that can be at fault, numbered as in `sequence.rs`.
enum Culprit : u32 { cu_seqlens_q, cu_seqlens_k, kv_lens, page_table };

// The page size as a divisor, which is 1 without pages.
constexpr u32 page_keys = Config::page_size > 0 ? Config::page_size : 1;

struct Sequence {
    int index;
    int query_start, queries;
    int key_start, keys;

    int query_batch() const { return Config::packed_queries ? 0 : index; }

    int key_batch() const { return Config::packed_keys ? 0 : index; }

    // Query i stands at key i + shift.
    int shift() const { return Config::bottom_right ? keys - queries : 0; }
};

struct Batch {
    const int* query_starts;
    const int* key_starts;
    const int* key_counts;
    const int* pages;
    u32* status;
    i64 pages_stride;
    int sequences, page_count;
    // The extent of the row axis, and the longest that one sequence may be.
    int query_rows, key_rows, max_queries, max_keys;

    void report(int index, Culprit culprit) const { atomicMax(status, (index + 1) << 2 | culprit); }

    INLINE Sequence sequence(int index) const {
        Sequence found{index, 0, query_rows, 0, max_keys};
        if (Config::packed_queries) {
            span(query_starts, query_rows, max_queries, cu_seqlens_q, index, found.query_start, found.queries);
        }
        if (Config::packed_keys) span(key_starts, key_rows, max_keys, cu_seqlens_k, index, found.key_start, found.keys);
        if (Config::key_counts) {
            const int count = __ldg(key_counts + index);
            const bool fits = u32(count) <= u32(found.keys);
            if (!fits) report(index, kv_lens);
            found.keys = fits ? count : 0;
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
    INLINE void span(const int* starts, int rows, int most, Culprit culprit, int index, int& start, int& count) const {
        const int first = __ldg(starts + index), end = __ldg(starts + index + 1);
        const bool fits = 0 <= first && first <= end && end <= rows && end - first <= most;
        if (!fits) report(index, culprit);
        start = fits ? first : 0;
        count = fits ? end - first : 0;
    }
};
