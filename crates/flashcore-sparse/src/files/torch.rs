//! PyTorch's BSR and CSR tensors, as their parts in a `.safetensors` file.

use std::collections::BTreeMap;
use std::io::Write;

use super::{Array, Parsed, Scalar, StoredMatrix, compressed, tensors};
use crate::BsrMatrix;

const NAMES: [&str; 3] = ["crow_indices", "col_indices", "values"];

pub(super) fn read(tensors: &BTreeMap<String, Array>) -> Parsed<StoredMatrix> {
    compressed(tensors, NAMES)
}

pub(super) fn write(to: &mut impl Write, matrix: &BsrMatrix, scalar: Scalar) -> Parsed<()> {
    let pattern = matrix.pattern();
    let [starts, columns] = [pattern.row_starts(), pattern.columns()]
        .map(|indices| Array::from_indices(indices.iter().map(|&at| at as usize), 8));
    let values = Array::from_f64(
        matrix.values(),
        scalar.as_float(),
        &[pattern.columns().len(), pattern.block()[0], pattern.block()[1]],
    )?;
    let shape = Array::from_indices(pattern.shape().into_iter(), 8);
    tensors::write(to, &[(NAMES[0], &starts), (NAMES[1], &columns), (NAMES[2], &values), ("shape", &shape)])
}
