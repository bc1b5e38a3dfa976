// Where each sequence of a batch keeps its queries and keys. Lengths and tables come from device memory, so none is
// trusted: a bad length is reported through the fault word, and leaves its sequence with no keys and results of NaN.
//
// The launch before may have written them, and a kernel may start before that has ended. So nothing here or in the
// kernels reads by `__ldg`, which the compiler may move above the wait for that launch.
#pragma once
#include "config.cuh"
#include "flashcore/operand.cuh"

// The arguments that can be at fault, numbered as in `culprit.rs`.
enum class Culprit : u32 { key_indices, rotary, page_table, kv_starts, kv_lens, q_lens, cu_seqlens_k, cu_seqlens_q };

constexpr bool is_paged = Config::page_size > 0;
// The page size as a divisor, which is 1 without pages.
constexpr u32 page_keys = is_paged ? Config::page_size : 1;
// Whether other values may lie right behind a sequence's last key.
constexpr bool keys_are_ragged = Config::packed_keys || Config::has_kv_lens;
constexpr bool queries_are_ragged = Config::packed_queries || Config::has_q_lens;
constexpr bool is_ragged = keys_are_ragged || Config::has_kv_starts || queries_are_ragged;

struct Sequence {
    static constexpr int bad_mark = -1;

    int index;
    int query_start, queries;
    int key_start, keys;
    // The keys before `key_start` that `kv_starts` leaves out, or `bad_mark`.
    int skipped_keys;

    // Whether one of its lengths is out of range. It then has no keys, and its queries are all that it has room for.
    bool is_bad() const { return is_ragged && skipped_keys == bad_mark; }

    int query_batch() const { return Config::packed_queries ? 0 : index; }

    int key_batch() const { return Config::packed_keys ? 0 : index; }

    // Masks and the queries' places count the skipped keys too.
    int mask_column(int key) const { return Config::has_kv_starts ? skipped_keys + key : key; }

    // Pages count them too.
    u32 page_slot(int key) const { return u32(mask_column(key)) / page_keys; }

    u32 row_in_page(int key) const { return u32(mask_column(key)) % page_keys; }

    // The key at which a query stands.
    int diagonal(int position) const { return Config::bottom_right ? position + keys - queries : position - mask_column(0); }
};

struct Batch {
    const int* cu_seqlens_q;
    const int* cu_seqlens_k;
    const int* q_lens;
    const int* kv_lens;
    const int* kv_starts;
    const int* pages;
    u32* fault_word;
    i64 pages_stride;
    int sequences, page_count;
    // The extent of the row axis, and the longest that one sequence may be.
    int query_rows, key_rows, max_queries, max_keys;

    void report(int index, Culprit culprit) const { atomicMax(fault_word, min(index + 1, 1 << 27) * 16u + u32(culprit)); }

    INLINE Sequence sequence(int index) const {
        Sequence found{index, 0, query_rows, 0, max_keys, 0};
        // All loads come first, so that they share one wait.
        const int2 query_span = Config::packed_queries ? span(cu_seqlens_q, index) : int2{};
        const int2 key_span = Config::packed_keys ? span(cu_seqlens_k, index) : int2{};
        const int query_count = Config::has_q_lens ? q_lens[index] : 0;
        const int key_count = Config::has_kv_lens ? kv_lens[index] : 0;
        const int kv_start = Config::has_kv_starts ? kv_starts[index] : 0;
        bool is_good = true;
        if (Config::packed_queries) {
            is_good = expect(query_span_fits(query_span), index, Culprit::cu_seqlens_q);
            found.query_start = is_good ? query_span.x : 0;
            found.queries = is_good ? query_span.y - query_span.x : 0;
        }
        if (Config::packed_keys) {
            const bool fits = expect(span_fits(key_span, key_rows, max_keys), index, Culprit::cu_seqlens_k);
            found.key_start = fits ? key_span.x : 0;
            found.keys = fits ? key_span.y - key_span.x : 0;
            is_good &= fits;
        }
        if (Config::has_q_lens) {
            const bool fits = expect(u32(query_count) <= found.queries, index, Culprit::q_lens);
            if (fits) found.queries = query_count;
            is_good &= fits;
        }
        if (Config::has_kv_lens) {
            const bool fits = expect(u32(key_count) <= found.keys, index, Culprit::kv_lens);
            if (fits) found.keys = key_count;
            is_good &= fits;
        }
        if (Config::has_kv_starts) is_good &= expect(u32(kv_start) <= found.keys, index, Culprit::kv_starts);
        found.skipped_keys = is_good ? kv_start : Sequence::bad_mark;
        found.key_start += is_good ? kv_start : 0;
        found.keys = is_good ? found.keys - kv_start : 0;
        return found;
    }

    // Whether all of `cu_seqlens_q` is in range and in order; it reports what is not. The whole warp takes part.
    INLINE bool expect_query_offsets() const {
        if constexpr (!Config::packed_queries) return true;
        int last_bad = -1;
#pragma unroll 4
        for (int index = lane_index(); index < sequences; index += 32) {
            if (!query_span_fits(span(cu_seqlens_q, index))) last_bad = index;
        }
        return __all_sync(all_lanes, expect(last_bad < 0, last_bad, Culprit::cu_seqlens_q));
    }

    // With one bad offset, no row of a packed batch is known to be any sequence's own. The first sequence is then bad and has
    // all rows, so that each is still written once.
    INLINE Sequence sequence(int index, bool offsets_fit) const {
        if (Config::packed_queries && !offsets_fit) return {index, 0, index == 0 ? query_rows : 0, 0, 0, Sequence::bad_mark};
        return sequence(index);
    }

    // The last sequence whose `first(index, its first query)` is at most `target`.
    template <class First> INLINE int search(int target, First first) const {
        int low = 0;
        for (int high = sequences - 1; low < high;) {
            const int middle = (low + high + 1) / 2;
            if (first(middle, max(0, cu_seqlens_q[middle])) <= target) {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        return low;
    }

    // The table's entry, which may be out of range.
    int page(const Sequence& sequence, u32 key) const { return pages[sequence.index * pages_stride + sequence.page_slot(key)]; }

    bool has_page(int page) const { return u32(page) < u32(page_count); }

    // Whether the pages of the keys from `start` to `end` are all in the cache; it reports them if not. The whole warp
    // takes part.
    INLINE bool expect_pages(const Sequence& sequence, int start, int end) const {
        if constexpr (!is_paged) return true;
        bool fit = true;
#pragma unroll 4
        for (u32 slot = sequence.page_slot(start) + lane_index(); start < end && slot <= sequence.page_slot(end - 1); slot += 32) {
            fit &= has_page(pages[sequence.index * pages_stride + slot]);
        }
        return expect(__all_sync(all_lanes, fit), sequence.index, Culprit::page_table);
    }

    // The key's page must have been checked.
    template <class T> T* key_row(const Operand<T>& cache, const Sequence& sequence, int head, u32 key) const {
        if constexpr (is_paged) return cache.row(page(sequence, key), head, sequence.row_in_page(key));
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

    bool query_span_fits(int2 span) const { return span_fits(span, query_rows, max_queries); }
};
