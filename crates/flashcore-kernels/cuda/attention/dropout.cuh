// Which weights dropout keeps. `dropout.rs` says how and why, and gives the same pattern on the CPU.
#pragma once
#include "config.cuh"
#include "flashcore/common.cuh"

struct Seed {
    u32 first, second;

    // A bijection of `counter`, in which each bit of it and of the seed reaches every bit.
    u32 scramble(u32 counter) const {
        u32 word = (counter + first) * 0x9e3779b1;
        word = (word ^ word >> 16 ^ second) * 0x85ebca6b;
        word = (word ^ word >> 13) * 0xc2b2ae35;
        return word ^ word >> 16;
    }

    u32 key_word(int mask_column) const { return scramble(mask_column) | 1; }

    u32 query_word(int sequence, int head, int position) const {
        const u32 of_sequence = scramble(~sequence);
        const u32 of_head = Seed{of_sequence, second}.scramble(head);
        return Seed{of_sequence, of_head}.scramble(position) | 1;
    }
};

struct Dropout {
    const u32* seed_words;
    u32 threshold;
    // The share of weights that is kept, and what they are multiplied by to make up for the others.
    float kept_share, gain;

    Seed seed() const { return Config::dropout ? Seed{seed_words[0], seed_words[1]} : Seed{}; }

    // Returns `value`, or 0 if this query drops this key.
    float filter(float value, u32 query_word, u32 key_word) const {
        return !Config::dropout || query_word * key_word > threshold ? value : 0.0f;
    }
};
