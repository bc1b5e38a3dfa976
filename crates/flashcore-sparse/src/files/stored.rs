//! A matrix as a file holds it.

use std::collections::BTreeMap;

use flashcore_runtime::{Error, Result};

use super::array::{Array, Scalar};
use super::parsed::{Parsed, refuse, some_of};
use crate::matrix::BsrMatrix;

pub(super) type Arrays = BTreeMap<String, Array>;

/// A matrix in either form.
pub enum Matrix {
    /// It has two axes, unless it is a dense factor.
    Dense(Array),
    /// In the file's own blocks, or else in 1×1.
    Sparse(StoredMatrix),
}

/// A sparse matrix, with what its file said about it.
pub struct StoredMatrix {
    /// The matrix.
    pub matrix: BsrMatrix,
    /// The type of its values in the file.
    pub scalar: Scalar,
    pub(super) has_blocks: bool,
}

impl Matrix {
    /// In blocks of `block`; by default the file's own, or else those that suit its pattern.
    pub fn into_sparse(self, block: Option<[usize; 2]>) -> Result<StoredMatrix> {
        let stored = match self {
            Self::Sparse(stored) => stored,
            Self::Dense(array) => {
                let shape = [array.shape[0], array.shape[1]];
                let value = |row: usize, column: usize| array.get(row * shape[1] + column);
                let matrix = BsrMatrix::from_fn(shape, block.unwrap_or([1, 1]), value)?;
                StoredMatrix { matrix, scalar: array.scalar, has_blocks: false }
            }
        };
        let own = stored.matrix.pattern().block();
        let block = match block {
            Some(block) => block,
            None if stored.has_blocks => own,
            None => stored.matrix.pattern().recommended_block()?,
        };
        if block == own {
            return Ok(stored);
        }
        Ok(StoredMatrix { matrix: stored.matrix.regroup(block)?, ..stored })
    }
}

pub(super) fn member<'a>(arrays: &'a Arrays, name: &str) -> Parsed<&'a Array> {
    let Some(array) = arrays.get(name) else {
        refuse!("the array `{name}` of a sparse matrix is missing: there is only {}", some_of(arrays.keys()));
    };
    Ok(array)
}

/// What the `shape` array of a sparse matrix says.
pub(super) fn parse_shape(shape: &Array) -> Parsed<[usize; 2]> {
    match shape.indices("shape")?[..] {
        [rows, columns] if rows >= 0 && columns >= 0 => Ok([rows as usize, columns as usize]),
        ref other => {
            refuse!("`shape`: expected the rows and columns of a matrix, found {:?}", &other[..other.len().min(8)])
        }
    }
}

/// A matrix from the arrays that SciPy and PyTorch both have, under their names for row starts, columns and values.
pub(super) fn compressed(arrays: &Arrays, names: [&'static str; 3]) -> Parsed<StoredMatrix> {
    let starts = member(arrays, names[0])?.indices(names[0])?;
    let columns = member(arrays, names[1])?.indices(names[1])?;
    let values = member(arrays, names[2])?;
    let shape = parse_shape(member(arrays, "shape")?)?;
    let block = match values.shape[..] {
        [_] => [1, 1],
        [_, rows, columns] => [rows, columns],
        _ => refuse!("`{}`: expected 1 axis or 3, found shape {:?}", names[2], values.shape),
    };
    let in_the_files_words = |mut error: Error| {
        if let Error::InvalidArgument { argument, .. } = &mut error
            && let Some(at) = ["row_starts", "columns", "values"].iter().position(|own| own == argument)
        {
            *argument = names[at];
        }
        error
    };
    let matrix =
        BsrMatrix::from_blocks(shape, block, &starts, &columns, &values.to_f64()?).map_err(in_the_files_words)?;
    Ok(StoredMatrix { matrix, scalar: values.scalar, has_blocks: values.shape.len() == 3 })
}
