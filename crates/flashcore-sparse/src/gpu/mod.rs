//! The GPU's kernels. To add one: a CUDA file in `sources`, a module that lists its variants, and a line in
//! `candidates`.

mod bands;
mod candidates;
mod cost;
mod csr;
mod dealing;
mod grid;
mod jobs;
mod launcher;
mod list_groups;
mod load;
mod params;
mod portable;
mod sm80;
mod sm90;
mod sm90_bands;
mod sources;
mod stream;
mod tiling;
mod variant;

pub(crate) use candidates::candidates;
pub use dealing::Dealing;
pub use sources::FILES;
