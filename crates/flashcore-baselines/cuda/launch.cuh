// What the host half of a CUTLASS baseline is asked, and what it answers. `cutlass.rs` has the same layout.
//
// It only fills in the kernel's parameters. The launch goes through the driver, as FlashCore's own do, so that the two
// are timed alike and the emulator can run both.
#pragma once
#include <cstring>

// c[m, n] = a[m, k] * b[k, n], all row-major: f16 in, f32 out.
struct Request {
    void *a, *b, *c;
    int m, n, k, multiprocessors;
    // For Hopper's tile scheduler.
    int swizzle;
    bool along_m, every_sm;
};

struct alignas(128) Launch {
    unsigned char params[4096];
    unsigned grid[3], threads, shared_bytes;

    template <class Params> void set(const Params& filled, dim3 blocks, unsigned block_threads, unsigned bytes) {
        static_assert(sizeof(Params) <= sizeof(params));
        std::memcpy(params, &filled, sizeof(Params));
        grid[0] = blocks.x, grid[1] = blocks.y, grid[2] = blocks.z;
        threads = block_threads, shared_bytes = bytes;
    }
};
