//! Runs races: checks each contender of a case, then times them in turns.
//!
//! Contenders run in two other processes, one native and one Python, so that a fault or a hang costs one figure.

mod native;
mod process;
mod programs;
mod protocol;
mod track;
mod worker;

pub use native::serve;
pub use track::{Rules, Track};
