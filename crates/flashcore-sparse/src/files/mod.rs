//! Matrices and tensors in the files of SciPy, NumPy, PyTorch, Matrix Market and the DLMC collection.
//!
//! A file is known by its first bytes, since downloads are often misnamed. One that is written is known by its name.

mod array;
mod dlmc;
mod matrix_market;
mod npy;
mod scipy;
mod tensors;
mod text;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

pub use array::{Array, Scalar};
use flashcore_runtime::{Error, Result};

use self::text::Lines;
use crate::BsrMatrix;

/// What is wrong with a file, before its name is added.
type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

macro_rules! refuse {
    ($($message:tt)+) => {
        return Err(format!($($message)+).into())
    };
}

use refuse;

/// What a file holds.
enum Contents {
    Dense(Array),
    Named(BTreeMap<String, Array>),
    Sparse(StoredMatrix),
}

/// A sparse matrix, with what its file said about it.
pub struct StoredMatrix {
    /// The matrix.
    pub matrix: BsrMatrix,
    /// The type of its values in the file.
    pub scalar: Scalar,
    has_blocks: bool,
}

fn in_file<T>(path: &Path, work: impl FnOnce() -> Parsed<T>) -> Result<T> {
    work().map_err(|cause| Error::file(path, cause))
}

fn read(path: &Path) -> Parsed<Contents> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let is_named = |suffix: &str| path.to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with(suffix);
    let text = |lines: Lines| if is_named(".smtx") { dlmc::read(lines) } else { matrix_market::read(lines) };
    match file.fill_buf()? {
        [] => refuse!("the file is empty"),
        [0x93, b'N', b'U', b'M', ..] => npy::read(file).map(Contents::Dense),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => scipy::read_archive(file).map(Contents::Named),
        [0x1f, 0x8b, ..] => text(Lines::new(flate2::bufread::MultiGzDecoder::new(file))),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => tensors::read(file).map(Contents::Named),
        [0x80, 2..=5, ..] => refuse!("this is a pickle, which could run code and is never read"),
        start if start.starts_with(b"version https://git-lfs") => {
            refuse!("this is a Git LFS pointer: run `git lfs pull`")
        }
        _ if is_named(".safetensors") => refuse!("not a valid safetensors file: its header is missing or truncated"),
        _ if is_named(".npy") || is_named(".npz") => refuse!("not a NumPy file: its header is missing or truncated"),
        _ => text(Lines::new(file)),
    }
}

/// The tensors of a `.safetensors` file or an `.npz` archive.
pub fn read_tensors(path: &Path) -> Result<BTreeMap<String, Array>> {
    in_file(path, || match read(path)? {
        Contents::Named(tensors) => Ok(tensors),
        _ => refuse!("expected a safetensors file of named tensors, found one matrix"),
    })
}

/// The one dense tensor of a file.
pub fn read_dense(path: &Path) -> Result<Array> {
    in_file(path, || match read(path)? {
        Contents::Dense(array) => Ok(array),
        Contents::Named(mut tensors) if tensors.len() == 1 => Ok(tensors.pop_first().expect("there is one").1),
        Contents::Named(tensors) => {
            refuse!("expected exactly one tensor, found {}: {:?}", tensors.len(), tensors.keys())
        }
        Contents::Sparse(_) => refuse!("expected a dense matrix, found a sparse one"),
    })
}

/// A matrix in blocks of `block`; by default the file's own, or else those that suit its pattern.
pub fn read_sparse(path: &Path, block: Option<[usize; 2]>) -> Result<StoredMatrix> {
    block.map(|block| crate::pattern::grid([0, 0], block)).transpose()?;
    in_file(path, || {
        let from_dense = |array: Array| -> Parsed<StoredMatrix> {
            let &[rows, columns] = &array.shape[..] else {
                refuse!("expected a matrix of 2 axes, found shape {:?}", array.shape)
            };
            let matrix = BsrMatrix::from_fn([rows, columns], block.unwrap_or([1, 1]), |row, column| {
                array.get(row * columns + column)
            })?;
            Ok(StoredMatrix { matrix, scalar: array.scalar, has_blocks: false })
        };
        let stored = match read(path)? {
            Contents::Sparse(stored) => stored,
            Contents::Dense(array) => from_dense(array)?,
            Contents::Named(mut tensors) if tensors.len() == 1 => {
                from_dense(tensors.pop_first().expect("there is one").1)?
            }
            Contents::Named(tensors) if tensors.contains_key("format") => scipy::read(&tensors)?,
            Contents::Named(tensors) => torch::read(&tensors)?,
        };
        let own = stored.matrix.pattern().block();
        let block = match block {
            Some(block) => block,
            None if stored.has_blocks => own,
            None => stored.matrix.pattern().recommended_block()?,
        };
        Ok(if block == own { stored } else { StoredMatrix { matrix: stored.matrix.regroup(block)?, ..stored } })
    })
}

fn member<'a>(tensors: &'a BTreeMap<String, Array>, name: &str) -> Parsed<&'a Array> {
    tensors.get(name).ok_or_else(|| format!("there is no array `{name}` among {:?}", tensors.keys()).into())
}

/// The `shape` array of a sparse matrix.
fn matrix_shape(tensors: &BTreeMap<String, Array>) -> Parsed<[usize; 2]> {
    match member(tensors, "shape")?.indices("shape")?[..] {
        [rows, columns] if rows >= 0 && columns >= 0 => Ok([rows as usize, columns as usize]),
        ref other => refuse!("`shape`: expected the rows and columns of a matrix, found {other:?}"),
    }
}

/// A matrix from the arrays that SciPy and PyTorch both have, under their names for row starts, columns and values.
fn compressed(tensors: &BTreeMap<String, Array>, names: [&'static str; 3]) -> Parsed<StoredMatrix> {
    let (shape, values) = (matrix_shape(tensors)?, member(tensors, names[2])?);
    let (starts, columns) =
        (member(tensors, names[0])?.indices(names[0])?, member(tensors, names[1])?.indices(names[1])?);
    let block = match values.shape[..] {
        [_] => [1, 1],
        [_, rows, columns] => [rows, columns],
        _ => refuse!("`{}`: expected 1 axis or 3, found shape {:?}", names[2], values.shape),
    };
    let matrix = BsrMatrix::from_blocks(shape, block, &starts, &columns, &values.to_f64()?).map_err(|mut error| {
        if let Error::InvalidArgument { argument, .. } = &mut error {
            *argument = ["row_starts", "columns", "values"]
                .iter()
                .position(|own| own == argument)
                .map_or(argument, |at| names[at]);
        }
        error
    })?;
    Ok(StoredMatrix { matrix, scalar: values.scalar, has_blocks: values.shape.len() == 3 })
}

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Parsed<()>) -> Result<()> {
    in_file(path, || {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if !folder.is_dir() {
            refuse!("there is no folder {}", folder.display());
        }
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder.tempfile_in(folder)?;
        let mut buffered = BufWriter::new(file.as_file());
        write(&mut buffered)?;
        buffered.into_inner().map_err(|error| error.into_error())?.sync_data()?;
        file.persist(path).map_err(|error| error.error)?;
        Ok(())
    })
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Checks that [`write_tensors`] can write a first tensor of this type to `path`, before the work of computing it.
pub fn check_output(path: &Path, scalar: Scalar) -> Result<()> {
    in_file(path, || match extension(path).as_str() {
        "safetensors" => Ok(()),
        "npy" => npy::descriptor(scalar).map(drop),
        _ => refuse!("expected a name that ends in .safetensors or .npy"),
    })
}

/// Writes all `tensors` to a `.safetensors` file, or the first to an `.npy` file.
pub fn write_tensors(path: &Path, tensors: &[(&str, &Array)]) -> Result<()> {
    tensors.first().map_or(Ok(()), |(_, first)| check_output(path, first.scalar))?;
    write_whole(path, |file| match tensors {
        [(_, first), ..] if extension(path) == "npy" => npy::write(file, first),
        _ => tensors::write(file, tensors),
    })
}

/// Writes a matrix as `.npz`, `.safetensors`, `.mtx` or `.mtx.gz`, with its values rounded to `scalar`.
pub fn write_sparse(path: &Path, matrix: &BsrMatrix, scalar: Scalar) -> Result<()> {
    write_whole(path, |file| match extension(path).as_str() {
        "npz" => scipy::write(file, matrix, scalar),
        "safetensors" => torch::write(file, matrix, scalar),
        "mtx" => matrix_market::write(file, matrix, scalar),
        "gz" => {
            let mut compressed = BufWriter::new(flate2::write::GzEncoder::new(file, flate2::Compression::default()));
            matrix_market::write(&mut compressed, matrix, scalar)?;
            Ok(compressed.into_inner().map_err(|error| error.into_error())?.finish()?.flush()?)
        }
        _ => refuse!("expected a name that ends in .npz, .safetensors, .mtx or .mtx.gz"),
    })
}

impl BsrMatrix {
    /// Reads Matrix Market (`.mtx`, `.mtx.gz`), SciPy's `.npz`, DLMC's `.smtx`, a dense `.npy`, or PyTorch's BSR or CSR
    /// tensors in `.safetensors`. Without `block`, the blocks are the file's own, or else chosen from the pattern.
    pub fn read(path: impl AsRef<Path>, block: Option<[usize; 2]>) -> Result<Self> {
        read_sparse(path.as_ref(), block).map(|stored| stored.matrix)
    }

    /// Writes `.npz`, `.safetensors`, `.mtx` or `.mtx.gz`, whole or not at all, with its values in f64.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_sparse(path.as_ref(), self, Scalar::F64)
    }
}
