//! The arguments that name a matrix, and the line that describes one.

use std::path::PathBuf;

use anyhow::Result;
use flashcore_api::Pattern;
use flashcore_sparse::files::{StoredMatrix, read_sparse};

use crate::common::block_shape;

#[derive(clap::Args)]
pub struct MatrixFile {
    /// The matrix: .mtx, .mtx.gz, SuiteSparse's .tar.gz, SciPy's .npz, .smtx, a dense .npy, PyTorch's BSR or CSR in
    /// .safetensors, or a checkpoint's file, index or folder
    #[arg(value_name = "MATRIX")]
    pub path: PathBuf,
    /// Take this matrix of a checkpoint, by the name of its tensor or its layer
    #[arg(long, value_name = "NAME")]
    pub tensor: Option<String>,
    /// Regroup it into this block shape [default: the file's own, else chosen from the pattern]
    #[arg(long, value_name = "RxC", value_parser = block_shape)]
    pub block: Option<[usize; 2]>,
}

impl MatrixFile {
    pub fn read(&self) -> Result<StoredMatrix> {
        Ok(read_sparse(&self.path, self.tensor.as_deref(), self.block)?)
    }
}

pub fn summary(pattern: &Pattern) -> String {
    let [rows, columns] = pattern.shape();
    let [height, width] = pattern.block();
    let blocks = pattern.columns().len();
    format!("{rows} x {columns}, {blocks} stored blocks of {height}x{width}, density {:.3}%", 100.0 * pattern.density())
}
