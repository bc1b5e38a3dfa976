//! Writes a whole checkpoint again, pruned or made dense, with one matrix in memory at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use flashcore_runtime::Result;
use flashcore_runtime::output::{self, NewFolder, Writers};

use super::array::{Array, Scalar};
use super::checkpoint::{Checkpoint, LAYER_VERSION, Listed, Shard, file_name};
use super::dense_blocks::{DenseBlocks, blocks_of, matrix_of};
use super::folder::{OtherFiles, copy_other_files, expect_unquantized, write_index};
use super::parsed::{Parsed, in_file, refuse};
use super::stored::Matrix;
use super::tensors::{self, Pending, scalar_of};
use super::torch::{SHAPE, VALUES, index_tensors, part_of, values_shape};
use crate::pattern::{Pattern, grid};
use crate::prune::Keep;

/// Which blocks of which matrices stay.
pub struct Pruning<'a> {
    /// The blocks' outputs and inputs, which are their rows and columns unless a layer keeps its weight transposed.
    pub block: [usize; 2],
    /// How many of each matrix stay.
    pub keep: Keep,
    /// Says whether a matrix is pruned.
    pub wants: &'a dyn Fn(&Listed) -> bool,
    /// Hears of each one.
    pub report: &'a dyn Fn(&Pruned),
}

impl Pruning<'_> {
    /// The blocks that the Python package's `sparsify` keeps, and their share of the norm.
    fn choose(&self, matrix: &Array, is_transposed: bool) -> Result<(Pattern, f64)> {
        let block = if is_transposed { [self.block[1], self.block[0]] } else { self.block };
        let blocks = DenseBlocks::new(matrix, block)?;
        match self.keep {
            Keep::Density(share @ 0.0..=1.0) => {
                let places = grid([matrix.shape[0], matrix.shape[1]], block)?.iter().product::<usize>().max(1) as f64;
                // Python rounds half a block to an even count.
                blocks.prune(Keep::Density((share * places).round_ties_even() / places))
            }
            Keep::PerRow(_) if is_transposed => blocks.prune_transposed(self.keep),
            _ => blocks.prune(self.keep),
        }
    }
}

/// A matrix that has been pruned.
pub struct Pruned<'a> {
    /// Its tensor's.
    pub name: &'a str,
    /// The blocks that stay.
    pub pattern: &'a Pattern,
    /// Their share of its Frobenius norm.
    pub norm_kept: f64,
}

/// What becomes of a checkpoint. Whatever is not a pruned or sparse matrix is copied as it is.
pub struct Rewrite<'a> {
    /// Without it, sparse layers keep their blocks.
    pub pruning: Option<Pruning<'a>>,
    /// Whether pruned and sparse matrices are written with their zeros, as any program reads them.
    pub dense: bool,
    /// The type that they are rounded to.
    pub scalar: Option<Scalar>,
}

/// The matrices that are written anew, by their names in the checkpoint.
type Changes = BTreeMap<String, Listed>;

/// What an index must say.
#[derive(Default)]
struct Summary {
    shard_of: BTreeMap<String, String>,
    bytes: usize,
}

/// A matrix of either form, with its zeros.
fn read_dense(checkpoint: &Checkpoint, matrix: &Listed) -> Parsed<Array> {
    Ok(in_file(&checkpoint.path, || match checkpoint.matrix(Some(&matrix.name)) {
        Ok(Matrix::Dense(array)) => Ok(array),
        Ok(Matrix::Sparse(stored)) => {
            let pattern = stored.matrix.pattern();
            let values = Array::from_f64(stored.matrix.values(), stored.scalar.as_float(), &values_shape(pattern))?;
            Ok(matrix_of(&values, pattern)?)
        }
        Err(cause) => refuse!("{:?}: {cause}", matrix.name),
    })?)
}

impl Rewrite<'_> {
    /// Writes a `.safetensors` file for a lone file, and else a folder, whole or not at all.
    pub fn run(&self, checkpoint: &Checkpoint, output: &Path) -> Result<OtherFiles> {
        let is_changed = |matrix: &Listed| self.pruning_of(matrix).is_some() || (self.dense && matrix.blocks.is_some());
        let changed = checkpoint.matrices()?.into_iter().filter(is_changed);
        let changes = Changes::from_iter(changed.map(|matrix| (matrix.name.clone(), matrix)));
        let is_file = output.extension().is_some_and(|extension| extension == "safetensors");
        in_file(output, || match (&checkpoint.folder, is_file) {
            (None, true) => output::write(output, Writers::Usual, |file| {
                self.write_shard(checkpoint, &checkpoint.shards[0], &changes, file, &mut Summary::default())
            })
            .map(|()| OtherFiles::default()),
            (None, false) => {
                refuse!("expected a name that ends in .safetensors for a whole checkpoint; --tensor picks one matrix")
            }
            (Some(_), true) => {
                refuse!("expected the name of a new folder for a whole checkpoint; --tensor picks one matrix")
            }
            (Some(folder), false) => self.write_folder(checkpoint, &changes, folder, NewFolder::new(output)?),
        })
    }

    fn write_folder(
        &self,
        checkpoint: &Checkpoint,
        changes: &Changes,
        old: &Path,
        mut new: NewFolder,
    ) -> Parsed<OtherFiles> {
        if self.pruning.is_some() {
            expect_unquantized(old)?;
        }
        let other_files = copy_other_files(checkpoint, old, &mut new)?;
        let mut summary = Summary::default();
        for shard in &checkpoint.shards {
            let name = shard.path.file_name().unwrap_or_default();
            new.add(name, |file| self.write_shard(checkpoint, shard, changes, file, &mut summary))?;
        }
        if let Some(index) = &checkpoint.index {
            write_index(index, summary.shard_of, summary.bytes, &mut new)?;
        }
        new.finish()?;
        Ok(other_files)
    }

    fn write_shard(
        &self,
        checkpoint: &Checkpoint,
        shard: &Shard,
        changes: &Changes,
        file: &mut BufWriter<&File>,
        summary: &mut Summary,
    ) -> Parsed<()> {
        let mut tensors = Vec::new();
        for name in shard.file.header.offset_keys() {
            let info = checkpoint.info(&name).expect("it has each of its names");
            let (owner, part) = checkpoint.sparse_layer_of(&name).unwrap_or((&name, VALUES));
            match changes.get(owner) {
                Some(matrix) if part == VALUES => tensors.extend(self.changed(checkpoint, matrix)?),
                // A sparse layer's other parts go with its values.
                Some(_) => {}
                None => {
                    let copy = move |to: &mut dyn Write| {
                        shard.file.with_bytes(info, |from| Ok(std::io::copy(from, to).map(drop)?))
                    };
                    tensors.push(Pending { name, dtype: info.dtype, shape: info.shape.clone(), write: Box::new(copy) });
                }
            }
        }
        for tensor in &tensors {
            summary.bytes = summary.bytes.saturating_add(tensor.bytes());
            if summary.shard_of.insert(tensor.name.clone(), file_name(&shard.path)).is_some() {
                refuse!("two tensors would be named {:?}", tensor.name);
            }
        }
        let notes = shard.file.header.metadata().clone().unwrap_or_default();
        tensors::write(file, tensors, notes)
    }

    fn pruning_of(&self, matrix: &Listed) -> Option<&Pruning<'_>> {
        self.pruning.as_ref().filter(|pruning| (pruning.wants)(matrix))
    }

    fn changed<'c>(&self, checkpoint: &'c Checkpoint, matrix: &'c Listed) -> Parsed<Vec<Pending<'c>>> {
        let name = matrix.module();
        let (Some(own_scalar), Some(shape)) = (matrix.scalar, matrix.shape) else {
            refuse!("the sparse layer {name:?} has no `{SHAPE}`, or values of a type that is not supported");
        };
        if matrix.blocks.is_some() && checkpoint.info(&matrix.tensor).is_some_and(|dense| dense.shape != [1]) {
            refuse!("{name:?} has both blocks and a dense tensor");
        }
        // A quantized layer's stand-in has the type of its model.
        let stand_in = checkpoint.info(&matrix.tensor).filter(|_| own_scalar == Scalar::E4M3);
        let own_scalar = stand_in.and_then(|info| scalar_of(info.dtype)).unwrap_or(own_scalar);
        let scalar = self.scalar.unwrap_or(own_scalar.as_float());
        let read = move || read_dense(checkpoint, matrix);
        let Some(pruning) = self.pruning_of(matrix) else {
            return Ok(vec![Pending::new(matrix.tensor.clone(), scalar, &shape, move || Ok(read()?.rounded(scalar)?))]);
        };
        let (pattern, norm_kept) = pruning.choose(&read()?, matrix.is_transposed)?;
        (pruning.report)(&Pruned { name: &matrix.tensor, pattern: &pattern, norm_kept });

        let kept = pattern.clone();
        let values = move || Parsed::Ok(blocks_of(&read()?, &kept)?.rounded(scalar)?);
        if self.dense {
            let dense = move || Ok(matrix_of(&values()?, &pattern)?);
            return Ok(vec![Pending::new(matrix.tensor.clone(), scalar, &shape, dense)]);
        }
        let mut tensors = index_tensors(name, &pattern)?;
        tensors.push(Pending::new(part_of(name, VALUES), scalar, &values_shape(&pattern), values));
        tensors.push(Pending::ready(matrix.tensor.clone(), Array::from_f64(&[LAYER_VERSION], scalar, &[1])?));
        Ok(tensors)
    }
}
