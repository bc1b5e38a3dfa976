//! The GPU's product kernels. To add one, put its CUDA file in `cuda/`, write a module that lists its variants, and call
//! that from `candidates`.

mod assignment;
mod candidates;
mod cost;
mod csr;
mod gemv;
mod grid;
mod job_lengths;
mod jobs;
mod launcher;
mod list_groups;
mod params;
mod portable;
mod row_windows;
mod scaling;
mod sm80;
mod sm90;
mod sm90_row_window;
mod sources;
mod tiling;
mod variant;

pub use assignment::TileAssignment;
pub(crate) use candidates::candidates;
pub use sources::FILES;
