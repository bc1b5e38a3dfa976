//! `flashcore convert` and `flashcore prune`.

use std::path::PathBuf;

use anyhow::Result;
use flashcore_api::{BsrMatrix, DType, Keep};
use flashcore_sparse::files::{read_sparse, write_sparse};

use crate::common::{Float, block_shape};
use crate::inspect::summary;

/// Write a sparse matrix in another format, block shape or type
#[derive(clap::Args)]
pub struct Convert {
    /// The matrix, in any format that `spmm` reads
    input: PathBuf,
    /// The result: SciPy's .npz, PyTorch's BSR in .safetensors, .mtx or .mtx.gz
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Regroup into this block shape [default: the file's own, else chosen from the pattern]
    #[arg(long, value_name = "RxC", value_parser = block_shape)]
    block: Option<[usize; 2]>,
    /// Round the values to this type [default: the file's own]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
}

impl Convert {
    pub fn run(self) -> Result<String> {
        self.rewrite(Ok)
    }

    fn rewrite(self, change: impl FnOnce(BsrMatrix) -> Result<BsrMatrix>) -> Result<String> {
        let stored = read_sparse(&self.input, self.block)?;
        let matrix = change(stored.matrix)?;
        write_sparse(&self.output, &matrix, self.dtype.map_or(stored.scalar, |dtype| DType::from(dtype).into()))?;
        Ok(summary(matrix.pattern()))
    }
}

/// Keep a matrix's largest blocks, by their sum of squares
#[derive(clap::Args)]
pub struct Prune {
    #[command(flatten)]
    files: Convert,
    /// Keep this share of all blocks, from 0 to 1
    #[arg(
        long,
        value_name = "SHARE",
        required_unless_present = "top_k",
        conflicts_with = "top_k",
        allow_negative_numbers = true
    )]
    density: Option<f64>,
    /// Keep this many blocks in each block row
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
}

impl Prune {
    pub fn run(self) -> Result<String> {
        let keep = self.density.map_or(Keep::PerRow(self.top_k.unwrap_or_default()), Keep::Density);
        self.files.rewrite(|matrix| {
            let (pruned, energy) =
                (matrix.prune(keep)?, |matrix: &BsrMatrix| matrix.values().iter().map(|x| x * x).sum::<f64>());
            if energy(&matrix).is_normal() {
                eprintln!("kept {:.1}% of the sum of squares", 100.0 * energy(&pruned) / energy(&matrix));
            }
            Ok(pruned)
        })
    }
}
