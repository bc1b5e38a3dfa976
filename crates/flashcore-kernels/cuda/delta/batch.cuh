// Where each sequence of a call keeps its tokens and its state. The tables come from device memory, so none is trusted:
// a bad entry is reported through the fault word, and its sequence touches no state. A slot that two sequences use is
// reported too, but both still write to it.
#pragma once
#include "config.cuh"
#include "flashcore/operand.cuh"

// The arguments that can be at fault, numbered as in `fault.rs`.
enum class Culprit : u32 { state_indices, accepted_tokens, cu_seqlens, unused, count };

// In `state_indices`, it marks a sequence that only pads the batch, or a draft whose state is not wanted.
constexpr int no_slot = -1;

// A strided table of integers.
struct Table {
    const int* data;
    i64 row_stride, column_stride;

    int at(int row, int column = 0) const { return data[row * row_stride + column * column_stride]; }
};

struct Sequence {
    int index;
    // Its tokens are those from `start` on, in this row of the batch.
    int batch, start, tokens;
    // Its entry of the initial and final states, or the slot of the pool that it starts from.
    int slot;
    // A sequence with `no_slot` is not computed, and its outputs get this value: zero for padding, NaN after a fault.
    float filler;
};

// A run of tokens of one sequence.
struct Segment {
    Sequence sequence;
    // Counted from the sequence's start. A segment with no tokens belongs to no sequence.
    int first_token, tokens;
};

struct Batch {
    Table cu_seqlens, state_indices, accepted_tokens;
    u32* fault_word;
    // `tokens` is the extent of the token axis, and `rows` counts the tokens of all rows of the batch.
    int sequences, tokens, rows;
    int pool_slots, draft_columns;

    // The tokens that packed sequences cover. The others are padding.
    int2 covered() const {
        if (!Config::packed) return {0, tokens};
        const int first = min(max(cu_seqlens.at(0), 0), tokens);
        return {first, min(max(cu_seqlens.at(sequences), first), tokens)};
    }

    // A sequence, without a look at the pool's tables.
    Sequence tokens_of(int index) const {
        if (!Config::packed) return {index, index, 0, tokens, index, 0.0f};
        const int start = cu_seqlens.at(index), end = cu_seqlens.at(index + 1);
        const int2 all = covered();
        if (all.x <= start && start <= end && end <= all.y) return {index, 0, start, end - start, index, 0.0f};
        return rejected({index, 0, 0, 0}, Culprit::cu_seqlens);
    }

    // By a whole warp.
    Sequence sequence(int index) const {
        Sequence found = tokens_of(index);
        if (!Config::pooled) return found;
        if (found.tokens == 0) return {index, found.batch, found.start, 0, no_slot, 0.0f};
        const int accepted = accepted_of(index);
        if (accepted < 1 || accepted > draft_columns) return rejected(found, Culprit::accepted_tokens);
        found.slot = state_indices.at(index, accepted - 1);
        if (found.slot == no_slot) return found;
        bool is_outside = u32(found.slot) >= pool_slots;
        if (Config::state_per_token) {
            if (found.tokens > draft_columns) return rejected(found, Culprit::cu_seqlens);
            for (int token = lane_index(); token < found.tokens; token += 32) {
                const int slot = state_indices.at(index, token);
                is_outside |= slot != no_slot && u32(slot) >= pool_slots;
            }
            is_outside = __any_sync(all_lanes, is_outside);
        }
        return is_outside ? rejected(found, Culprit::state_indices) : found;
    }

    // The slot that takes the state after a draft token, or `no_slot`.
    int draft_slot(const Sequence& sequence, int token) const {
        const int slot = state_indices.at(sequence.index, token);
        return u32(slot) < pool_slots ? slot : no_slot;
    }

    // Sequences are cut into segments of `Length` tokens, numbered through the whole batch. A packed sequence's first
    // number follows from its offset alone, at the price of at most one unused number for each sequence.
    template <int Length> int first_segment(const Sequence& sequence) const {
        return Config::packed ? sequence.start / Length + sequence.index : sequence.index * ceil_div(tokens, Length);
    }

    // By a whole warp.
    template <int Length> Segment segment(int number) const {
        int index = Config::packed ? 0 : number / ceil_div(tokens, Length);
        // Each round of the search leaves a 32nd of the sequences.
        for (int left = Config::packed ? sequences : 1; left > 1;) {
            const int stride = ceil_div(left, 32), probe = index + lane_index() * stride;
            const bool has_begun = lane_index() * stride < left && cu_seqlens.at(probe) / Length + probe <= number;
            const int skipped = (31 - __clz(__ballot_sync(all_lanes, has_begun) | 1)) * stride;
            index += skipped;
            left = min(stride, left - skipped);
        }
        const Sequence owner = tokens_of(index);
        const int place = number - first_segment<Length>(owner);
        if (u32(place) >= ceil_div(owner.tokens, Length)) return {owner, 0, 0};
        return {owner, place * Length, min(Length, owner.tokens - place * Length)};
    }

    // By the whole grid: zeroes the rows of `output` that no sequence has.
    template <class T> void clear_padding(const Operand<T>& output, int heads, int columns) const {
        if (!Config::packed) return;
        const int2 all = covered();
        constexpr int warps = Config::threads / 32;
        const u32 count = (tokens - (all.y - all.x)) * heads;
        NO_UNROLL
        for (u64 at = u64(blockIdx.x) * warps + threadIdx.x / 32; at < count; at += u64(gridDim.x) * warps) {
            const int padding = u32(at) / heads, token = padding < all.x ? padding : padding + (all.y - all.x);
            NO_UNROLL
            for (int column = lane_index(); column < columns; column += 32) {
                *output.at(0, u32(at) % heads, token, column) = narrow<T>(0.0f);
            }
        }
    }

    // By the whole grid: each warp compares some entries of `state_indices` with those of all later sequences.
    void report_shared_slots() const {
        if (!Config::pooled) return;
        constexpr int warps = Config::threads / 32;
        const u32 columns = Config::state_per_token ? draft_columns : 1, entries = sequences * columns;
        NO_UNROLL
        for (u64 own = u64(blockIdx.x) * warps + threadIdx.x / 32; own + columns < entries; own += u64(gridDim.x) * warps) {
            const int index = u32(own) / columns, column = u32(own) % columns, slot = state_indices.at(index, column);
            NO_UNROLL
            for (u32 other = (index + 1) * columns + lane_index(); other < entries; other += 32) {
                if (slot == no_slot || state_indices.at(other / columns, other % columns) != slot) continue;
                if (is_used(index, column) && is_used(other / columns, other % columns)) report(index, Culprit::state_indices);
            }
        }
    }

  private:
    int accepted_of(int index) const { return Config::state_per_token && accepted_tokens.data ? accepted_tokens.at(index) : 1; }

    // Whether a sequence reads or writes the slot in this column of `state_indices`.
    bool is_used(int index, int column) const {
        const int own_tokens = tokens_of(index).tokens, start_column = accepted_of(index) - 1;
        if (own_tokens == 0 || u32(start_column) >= draft_columns || state_indices.at(index, start_column) == no_slot) return false;
        return column == start_column || column < own_tokens;
    }

    void report(int index, Culprit culprit) const { atomicMax(fault_word, (index + 1) * u32(Culprit::count) + u32(culprit)); }

    Sequence rejected(Sequence sequence, Culprit culprit) const {
        report(sequence.index, culprit);
        sequence.slot = no_slot;
        sequence.filler = __int_as_float(0x7fffffff);
        return sequence;
    }
};
