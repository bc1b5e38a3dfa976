//! Tells a file's format, and reads it.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use flashcore_runtime::Result;

use super::array::Array;
use super::checkpoint::{Checkpoint, Shard};
use super::parsed::{Parsed, in_file, refuse, some_of};
use super::stored::{Arrays, Matrix, StoredMatrix};
use super::tensors::{Seekable, TensorFile};
use super::text::Lines;
use super::torch::{self, COLUMNS, ROW_STARTS};
use super::{dlmc, matrix_market, npy, scipy, suitesparse};
use crate::matrix::BsrMatrix;
use crate::pattern::grid;

enum Contents {
    One(Matrix),
    Archive(Arrays),
    Checkpoint(Checkpoint),
}

fn open(path: &Path) -> Parsed<Contents> {
    if Checkpoint::is_sharded(path) {
        return Ok(Contents::Checkpoint(Checkpoint::open(path)?));
    }
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let is_named = |suffix: &str| path.to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with(suffix);
    let matrix = match file.fill_buf()? {
        [] => refuse!("the file is empty"),
        [0x93, b'N', b'U', b'M', ..] => Matrix::Dense(npy::read(file)?),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => return scipy::read_archive(seekable(file)?).map(Contents::Archive),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            let shard = Shard { path: path.into(), file: TensorFile::open(seekable(file)?)? };
            return Checkpoint::new(path, None, vec![shard]).map(Contents::Checkpoint);
        }
        [0x1f, 0x8b, ..] => read_text(flate2::bufread::MultiGzDecoder::new(file), is_named(".smtx"))?,
        [0x80, 2..=5, ..] => refuse!("this is a pickle, which could run code and is never read"),
        start if start.starts_with(b"MATLAB ") => {
            refuse!("this is MATLAB's format: download or save it as Matrix Market")
        }
        start if start.starts_with(b"version https://git-lfs") => {
            refuse!("this is a Git LFS pointer: run `git lfs pull`")
        }
        _ if is_named(".safetensors") => refuse!("not a valid safetensors file: its header is missing or truncated"),
        _ if is_named(".npy") || is_named(".npz") => refuse!("not a NumPy file: its header is missing or truncated"),
        _ => read_text(file, is_named(".smtx"))?,
    };
    Ok(Contents::One(matrix))
}

/// A pipe has to be read to its end.
fn seekable(mut file: BufReader<File>) -> Parsed<Box<dyn Seekable>> {
    if file.get_ref().metadata()?.is_file() {
        return Ok(Box::new(file));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Box::new(Cursor::new(bytes)))
}

fn read_text(mut from: impl Read, is_dlmc: bool) -> Parsed<Matrix> {
    let mut start = Vec::new();
    let read = from.by_ref().take(suitesparse::TELLING_BYTES as u64).read_to_end(&mut start);
    read.map_err(|error| format!("the file is damaged or truncated: {error}"))?;
    let whole = start.as_slice().chain(from);
    if suitesparse::is_archive(&start) {
        suitesparse::read(whole)
    } else if is_dlmc {
        dlmc::read(Lines::new(whole))
    } else {
        matrix_market::read(Lines::new(whole))
    }
}

/// The tensors of a `.safetensors` file or an `.npz` archive.
pub fn read_tensors(path: &Path) -> Result<Arrays> {
    in_file(path, || match open(path)? {
        Contents::Archive(arrays) => Ok(arrays),
        Contents::Checkpoint(checkpoint) if checkpoint.folder.is_none() => checkpoint.shards[0].file.read_all(),
        Contents::Checkpoint(_) => refuse!("expected a safetensors file of named tensors, found a folder or an index"),
        Contents::One(_) => refuse!("expected a safetensors file of named tensors, found one matrix"),
    })
}

/// The one dense tensor of a file.
pub fn read_dense(path: &Path) -> Result<Array> {
    let not_one = |count: usize, names: String| format!("expected exactly one tensor, found {count}: {names}").into();
    in_file(path, || match open(path)? {
        Contents::One(Matrix::Dense(array)) => Ok(array),
        Contents::One(Matrix::Sparse(_)) => refuse!("expected a dense matrix, found a sparse one"),
        Contents::Archive(arrays) if arrays.len() != 1 => Err(not_one(arrays.len(), some_of(arrays.keys()))),
        Contents::Archive(mut arrays) => Ok(arrays.pop_first().expect("there is one").1),
        Contents::Checkpoint(all) if all.tensor_count() != 1 => Err(not_one(all.tensor_count(), some_of(all.names()))),
        Contents::Checkpoint(all) => all.read(all.names().next().expect("there is one")),
    })
}

/// The matrix of a file, or the one that `name` picks from a checkpoint or an archive.
pub fn read_matrix(path: &Path, name: Option<&str>) -> Result<Matrix> {
    in_file(path, || {
        let matrix = match (open(path)?, name) {
            (Contents::One(matrix), None) => matrix,
            (Contents::One(_), Some(name)) => {
                refuse!("it holds one matrix with no name, so there is no {name:?} to pick")
            }
            (Contents::Archive(arrays), _) => from_archive(arrays, name)?,
            (Contents::Checkpoint(checkpoint), _) => checkpoint.matrix(name)?,
        };
        if let Matrix::Dense(array) = &matrix {
            array.matrix_shape()?;
        }
        Ok(matrix)
    })
}

fn from_archive(mut arrays: Arrays, name: Option<&str>) -> Parsed<Matrix> {
    let names = some_of(arrays.keys());
    match name {
        Some(name) => Ok(Matrix::Dense(arrays.remove(name).ok_or(format!("it has no array {name:?}, but {names}"))?)),
        None if scipy::is_sparse(&arrays) => scipy::read(&arrays).map(Matrix::Sparse),
        None if arrays.contains_key(ROW_STARTS) || arrays.contains_key(COLUMNS) => {
            torch::read(&arrays).map(Matrix::Sparse)
        }
        None if arrays.len() == 1 => Ok(Matrix::Dense(arrays.pop_first().expect("there is one").1)),
        None => refuse!("it holds {names}, which are no sparse matrix. Pick one with --tensor NAME"),
    }
}

/// As [`read_matrix`], in blocks of `block`; by default the file's own, or else those that suit its pattern.
pub fn read_sparse(path: &Path, name: Option<&str>, block: Option<[usize; 2]>) -> Result<StoredMatrix> {
    if let Some(block) = block {
        grid([0, 0], block)?;
    }
    let matrix = read_matrix(path, name)?;
    in_file(path, || Ok(matrix.into_sparse(block)?))
}

impl BsrMatrix {
    /// Reads Matrix Market (`.mtx`, `.mtx.gz`, or SuiteSparse's `.tar.gz`), SciPy's `.npz`, DLMC's `.smtx`, a dense
    /// `.npy`, or PyTorch's BSR or CSR tensors in `.safetensors`. Without `block`, the blocks are the file's own, or
    /// else chosen from the pattern.
    pub fn read(path: impl AsRef<Path>, block: Option<[usize; 2]>) -> Result<Self> {
        read_sparse(path.as_ref(), None, block).map(|stored| stored.matrix)
    }

    /// As [`Self::read`], for one layer of a checkpoint: a `.safetensors` file, an index of shards, or their folder. No
    /// other tensor is read.
    pub fn read_layer(path: impl AsRef<Path>, name: &str, block: Option<[usize; 2]>) -> Result<Self> {
        read_sparse(path.as_ref(), Some(name), block).map(|stored| stored.matrix)
    }
}
