//! Finds slow code in GPU kernels without a GPU: from their machine code, and from the emulator's counters.

pub mod cases;
pub mod counters;
pub mod finding;
pub mod kernels;
pub mod sass;
pub mod schedules;
pub mod yardsticks;
