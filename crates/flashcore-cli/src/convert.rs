//! `flashcore convert` and `flashcore prune`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashcore_api::{BsrMatrix, Keep};
use flashcore_sparse::files::{
    Checkpoint, Listed, OtherFiles, Pruned, Pruning, Rewrite, Role, Scalar, check_sparse_output, printable,
    write_dense, write_sparse,
};

use crate::common::{Float, note};
use crate::matrix_file::{MatrixFile, summary};

/// Write a matrix in another format, block shape or type, or a pruned checkpoint as a dense one
#[derive(clap::Args)]
pub struct Convert {
    #[command(flatten)]
    input: MatrixFile,
    /// The result: SciPy's .npz, PyTorch's BSR in .safetensors, .mtx, .mtx.gz or a dense .npy. For a whole checkpoint, a
    /// .safetensors file or a new folder, as the input is
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Round the values to this type [default: the file's own]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// Write the zeros too, so that any program can read the result
    #[arg(long)]
    dense: bool,
}

impl Convert {
    pub fn run(self) -> Result<String> {
        if !self.is_of_checkpoint() {
            check_sparse_output(&self.output)?;
            let stored = self.input.read()?;
            return self.write(&stored.matrix, stored.scalar);
        }
        ensure!(
            self.dense && self.input.block.is_none(),
            "{}: pick one of its matrices with --tensor NAME, or make all of them dense with --dense alone",
            self.input.path.display()
        );
        let checkpoint = Checkpoint::open(&self.input.path)?;
        let count = checkpoint.matrices()?.iter().filter(|matrix| matrix.blocks.is_some()).count();
        note_files(&Rewrite { pruning: None, dense: true, scalar: self.scalar() }.run(&checkpoint, &self.output)?);
        Ok(format!("{count} sparse matrices are now dense"))
    }

    fn is_of_checkpoint(&self) -> bool {
        self.input.tensor.is_none() && Checkpoint::has_many_tensors(&self.input.path)
    }

    fn scalar(&self) -> Option<Scalar> {
        self.dtype.map(|dtype| flashcore_runtime::Float::from(dtype).into())
    }

    fn write(&self, matrix: &BsrMatrix, own_scalar: Scalar) -> Result<String> {
        let scalar = self.scalar().unwrap_or(own_scalar);
        if self.dense {
            write_dense(&self.output, self.input.tensor.as_deref().unwrap_or("weight"), matrix, scalar)?;
        } else {
            write_sparse(&self.output, matrix, scalar)?;
        }
        Ok(summary(matrix.pattern()))
    }
}

fn note_files(files: &OtherFiles) {
    for (what, paths) in [("copied as it is", &files.copied_weights), ("not copied", &files.left_out)] {
        for path in paths {
            note(format!("{what}: {}", printable(&path.to_string_lossy())));
        }
    }
}

/// A line for each kind of matrix, with `*` for the numbers of layers and experts.
fn note_matrices_left<'a>(matrices: impl Iterator<Item = &'a Listed>) {
    let mut counts = BTreeMap::new();
    for matrix in matrices {
        let parts = matrix.tensor.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        *counts.entry((matrix.role, Vec::from_iter(parts).join("."))).or_insert(0) += 1;
    }
    for ((role, name), count) in counts {
        let times = if count > 1 { format!(", {count} of them") } else { String::new() };
        note(format!("left as it is: {} ({role}{times})", printable(&name)));
    }
}

/// Keep the largest blocks, by their sum of squares, of a matrix or of each layer of a checkpoint
///
/// This alone ruins a trained model, unless it is then trained further. The Python package's `flashcore.sparsify` picks
/// blocks by their effect on sample inputs.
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
    /// Of a checkpoint, prune only the linear layers with this in their names, and any other matrix whose name ends in it
    /// [default: all that `flashcore list` shows as linear layers]
    #[arg(long, value_name = "TEXT", conflicts_with = "tensor")]
    only: Vec<String>,
    /// Of a checkpoint, leave matrices with this in their names as they are
    #[arg(long, value_name = "TEXT", conflicts_with = "tensor")]
    skip: Vec<String>,
}

impl Prune {
    pub fn run(self) -> Result<String> {
        let keep = self.density.map_or(Keep::PerRow(self.top_k.unwrap_or_default()), Keep::Density);
        if self.files.is_of_checkpoint() {
            return self.prune_checkpoint(keep);
        }
        ensure!(self.only.is_empty() && self.skip.is_empty(), "--only and --skip pick among a checkpoint's matrices");
        check_sparse_output(&self.files.output)?;
        let stored = self.files.input.read()?;
        let pruned = stored.matrix.prune(keep)?;
        let energy = |matrix: &BsrMatrix| matrix.values().iter().map(|x| x * x).sum::<f64>();
        if energy(&stored.matrix).is_normal() {
            note(format!("kept {:.1}% of the sum of squares", 100.0 * energy(&pruned) / energy(&stored.matrix)));
        }
        self.files.write(&pruned, stored.scalar)
    }

    fn wants(&self, matrix: &Listed) -> bool {
        let is_linear = matrix.role == Role::Linear;
        let picks = |text: &String| {
            let is_named = |name: &str| name == text || name.ends_with(&format!(".{text}"));
            (is_linear && matrix.tensor.contains(text)) || is_named(&matrix.tensor) || is_named(matrix.module())
        };
        let is_chosen = if self.only.is_empty() { is_linear } else { self.only.iter().any(picks) };
        is_chosen && matrix.role != Role::Quantized && !self.skip.iter().any(|text| matrix.tensor.contains(text))
    }

    fn prune_checkpoint(&self, keep: Keep) -> Result<String> {
        let Convert { input, output, dense, .. } = &self.files;
        let block =
            input.block.context("a whole checkpoint needs a --block, such as 32x32; --tensor picks one matrix")?;
        let checkpoint = Checkpoint::open(&input.path)?;
        let matrices = checkpoint.matrices()?;
        let count = matrices.iter().filter(|matrix| self.wants(matrix)).count();
        note_matrices_left(matrices.iter().filter(|matrix| !self.wants(matrix)));
        ensure!(
            count > 0,
            "{}: none of its {} matrices is chosen; --only picks one by the end of its name, unless it is quantized",
            input.path.display(),
            matrices.len()
        );
        let report = |Pruned { name, pattern, norm_kept }: &Pruned| {
            note(format!("{}: {}, {:.1}% of the norm", printable(name), summary(pattern), 100.0 * norm_kept));
        };
        let pruning = Pruning { block, keep, wants: &|matrix| self.wants(matrix), report: &report };
        let rewrite = Rewrite { pruning: Some(pruning), dense: *dense, scalar: self.files.scalar() };
        note_files(&rewrite.run(&checkpoint, output)?);
        Ok(format!("pruned {count} of {} matrices", matrices.len()))
    }
}
