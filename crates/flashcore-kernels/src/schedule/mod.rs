//! How a GPU's blocks share a call's work. `cuda/schedule` is the device's side, and `work.cuh` there defines the words.

mod preparation;
mod strategy;
mod tiling;
mod walk;
mod work;

pub(crate) use preparation::Preparation;
pub(crate) use strategy::{Strategy, Streamed};
pub(crate) use tiling::Tiling;
pub(crate) use walk::walk;
pub use walk::{Unit, Walk};
pub(crate) use work::{StreamK, Work};
