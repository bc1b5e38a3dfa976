//! PyTorch's BSR and CSR tensors, as their parts in a `.safetensors` file. In a checkpoint each part's name follows the
//! layer's and a dot.

use super::array::Array;
use super::parsed::Parsed;
use super::stored::{Arrays, StoredMatrix, compressed};
use super::tensors::Pending;
use crate::pattern::Pattern;

pub(super) const ROW_STARTS: &str = "crow_indices";
pub(super) const COLUMNS: &str = "col_indices";
pub(super) const VALUES: &str = "values";
pub(super) const SHAPE: &str = "shape";
pub(super) const PARTS: [&str; 4] = [ROW_STARTS, COLUMNS, VALUES, SHAPE];

/// The name of one of a layer's tensors.
pub(super) fn part_of(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.into() } else { format!("{layer}.{part}") }
}

pub(super) fn read(parts: &Arrays) -> Parsed<StoredMatrix> {
    compressed(parts, [ROW_STARTS, COLUMNS, VALUES])
}

/// The shape of the values of `pattern`.
pub(super) fn values_shape(pattern: &Pattern) -> [usize; 3] {
    [pattern.columns().len(), pattern.block()[0], pattern.block()[1]]
}

/// All parts but the values.
pub(super) fn index_tensors<'a>(layer: &str, pattern: &Pattern) -> Parsed<Vec<Pending<'a>>> {
    let shape = pattern.shape().map(|extent| extent as u32);
    let mut tensors = Vec::new();
    for (part, indices) in [(ROW_STARTS, pattern.row_starts()), (COLUMNS, pattern.columns()), (SHAPE, &shape)] {
        tensors.push(Pending::ready(part_of(layer, part), Array::from_indices(indices, 8)?));
    }
    Ok(tensors)
}
