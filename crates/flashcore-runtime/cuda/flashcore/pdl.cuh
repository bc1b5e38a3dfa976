// Programmatic dependent launch (sm_90 and later): a launch sets itself up while the one before it ends.
#pragma once
#include "config.cuh"

// Waits until the last launch has ended, and lets the next one start. Every block must get here, before it touches
// global memory, and must not read by `__ldg`: the compiler may move such a load above the wait.
//
// The wait comes first, since another library's kernel may read, before its own wait, what was written two launches back.
inline void pdl_wait() {
    if constexpr (Config::pdl) asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}
