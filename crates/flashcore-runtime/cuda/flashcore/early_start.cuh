// Programmatic dependent launch (sm_90 and later): a launch sets itself up while the one before it ends.
#pragma once
#include "config.cuh"

// Lets the next launch start, and waits until the last one has ended. Every block must get here, before it touches
// global memory, and must not read by `__ldg`: the compiler may move such a load above the wait.
inline void start_early() {
    if constexpr (Config::early_start) asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
}
