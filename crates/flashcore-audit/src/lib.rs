//! Finds slow code in GPU kernels without a GPU: from their machine code, and from the emulator's counters.

pub mod cases;
pub mod counters;
pub mod finding;
mod instruction;
pub mod kernels;
mod register_reuse;
pub mod sass;
pub mod schedules;
pub mod yardsticks;
