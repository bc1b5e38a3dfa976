//! How a GPU's blocks share a call's work. `cuda/schedule` is the device's side, and `work.cuh` there defines the words.

mod deal;
mod preparation;
mod tiling;
mod walk;
mod work;

pub(crate) use deal::{Deal, Streamed};
pub(crate) use preparation::Preparation;
pub(crate) use tiling::Tiling;
pub(crate) use walk::walk;
pub use walk::{Unit, Walk};
pub(crate) use work::{Stream, Work};
