// What the launches around the two passes of a shared prefix have in common. `prefix/mod.rs` explains them.
#pragma once
#include "attention/sequence.cuh"
#include "flashcore/pdl.cuh"

// Each has an entry for each sequence, and `cu_seqlens_q` one more.
struct PrefixTables {
    // The pages that it has in common with the sequence before it.
    int* links;
    // For the pass over the prefixes, in which a group's first sequence has all of the group's queries.
    int* cu_seqlens_q;
    int* q_lens;
    // The keys of its group's prefix.
    int* prefix_keys;
};

struct PrefixParams {
    Batch batch;
    PrefixTables tables;
    // A shorter link joins no sequences.
    int least_pages;
};
