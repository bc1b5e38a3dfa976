//! PyTorch's BSR and CSR tensors, as their parts in a `.safetensors` file. In a checkpoint each part's name follows the
//! layer's and a dot. E4M3 values may have one more part, with a scale for each block.

use flashcore_runtime::{DType, cpu};

use super::array::{Array, Scalar};
use super::parsed::{Parsed, refuse};
use super::stored::{Arrays, StoredMatrix, compressed};
use super::tensors::Pending;
use crate::matrix::BsrMatrix;
use crate::pattern::Pattern;
use crate::round::quantize_blocks;

pub(super) const ROW_STARTS: &str = "crow_indices";
pub(super) const COLUMNS: &str = "col_indices";
pub(super) const VALUES: &str = "values";
pub(super) const SHAPE: &str = "shape";
pub(super) const SCALES: &str = "scales";
pub(super) const PARTS: [&str; 5] = [ROW_STARTS, COLUMNS, VALUES, SHAPE, SCALES];

/// The name of one of a layer's tensors.
pub(super) fn part_of(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.into() } else { format!("{layer}.{part}") }
}

pub(super) fn read(parts: &Arrays) -> Parsed<StoredMatrix> {
    let names = [ROW_STARTS, COLUMNS, VALUES];
    let (Some(values), Some(scales)) = (parts.get(VALUES), parts.get(SCALES)) else { return compressed(parts, names) };
    if values.scalar != Scalar::E4M3 || scales.scalar != Scalar::F32 || values.shape.get(..1) != Some(&scales.shape[..])
    {
        refuse!(
            "`{SCALES}`: expected an f32 for each block of e4m3 values, found {} of shape {:?} beside {} of shape {:?}",
            scales.scalar,
            scales.shape,
            values.scalar,
            values.shape
        );
    }
    let area = values.shape[1..].iter().product::<usize>();
    let mut exact = values.to_f64()?;
    for (block, scale) in exact.chunks_mut(area.max(1)).zip(scales.values()) {
        block.iter_mut().for_each(|value| *value *= scale);
    }
    let mut widened = parts.clone();
    widened.insert(VALUES.into(), Array::from_f64(&exact, Scalar::F64, &values.shape)?);
    Ok(StoredMatrix { scalar: Scalar::E4M3, ..compressed(&widened, names)? })
}

/// The values of `matrix` in E4M3, and their scales.
pub(super) fn quantized_tensors<'a>(matrix: &BsrMatrix) -> Parsed<[Pending<'a>; 2]> {
    let shape = values_shape(matrix.pattern());
    let (codes, scales) = quantize_blocks(matrix.values(), shape[1] * shape[2])?;
    let values = Array { scalar: Scalar::E4M3, shape: shape.to_vec(), bytes: cpu::to_bytes(DType::E4M3, &codes)? };
    let scales = Array { scalar: Scalar::F32, shape: vec![shape[0]], bytes: cpu::to_bytes(DType::F32, &scales)? };
    Ok([Pending::ready(VALUES.into(), values), Pending::ready(SCALES.into(), scales)])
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
