//! Finds slow code in GPU kernels without a GPU: from their machine code, and from the emulator's counters.

pub mod counters;
pub mod sass;
