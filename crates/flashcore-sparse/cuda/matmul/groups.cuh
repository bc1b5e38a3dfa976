// What `list_groups.cu` tells a grouped product.
#pragma once
#include "flashcore/common.cuh"

// Numbered as in `call/grouped.rs`.
enum Fault : u32 { bad_offsets = 1, bad_gather = 2 };

// Some tokens of one group: at most a tile for each block of a cluster. Those after the last group have the group -1.
struct alignas(16) Span {
    int group, first, length;
};

struct SpanList {
    u32 count;

    Span* items() const { return reinterpret_cast<Span*>(const_cast<SpanList*>(this)) + 1; }
};
