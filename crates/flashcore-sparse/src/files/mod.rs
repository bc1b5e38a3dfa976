//! Matrices and tensors in the files of SciPy, NumPy, PyTorch, Matrix Market and the DLMC collection, and models'
//! checkpoints.
//!
//! A file is known by its first bytes, since downloads are often misnamed. One that is written is known by its name.

mod array;
mod checkpoint;
mod dense_blocks;
mod dlmc;
mod folder;
mod matrix_market;
mod npy;
mod output;
mod parsed;
mod read;
mod rewrite;
mod roles;
mod scipy;
mod stored;
mod suitesparse;
mod tensors;
mod text;
mod torch;
mod write;

pub use array::{Array, Scalar};
pub use checkpoint::{Checkpoint, Listed, Role};
pub use dense_blocks::DenseBlocks;
pub use folder::OtherFiles;
pub use output::write_whole;
pub use parsed::printable;
pub use read::{read_dense, read_matrix, read_sparse, read_tensors};
pub use rewrite::{Pruned, Pruning, Rewrite};
pub use stored::{Matrix, StoredMatrix};
pub use write::{check_output, check_sparse_output, write_dense, write_sparse, write_tensors};
