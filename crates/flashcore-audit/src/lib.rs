//! Finds slow code in GPU kernels without a GPU: from their machine code, and from the emulator's counters.

mod bound;
pub mod cases;
pub mod compiler;
mod control_flow;
pub mod counters;
pub mod finding;
mod instruction;
pub mod kernels;
pub mod pipes;
mod register_reuse;
pub mod roles;
pub mod sass;
pub mod schedules;
pub mod sweep;
pub mod threads;
pub mod yardsticks;
