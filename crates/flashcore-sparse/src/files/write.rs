//! Writes the format that a file's name promises.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use flashcore_runtime::Result;
use flashcore_runtime::output::expect_writable;

use super::array::{Array, Scalar};
use super::dense_blocks::matrix_of;
use super::output::write_whole;
use super::parsed::{in_file, refuse};
use super::tensors::{self, Pending, SCALED_VERSION, VERSION_NOTE};
use super::torch::{VALUES, index_tensors, quantized_tensors, values_shape};
use super::{matrix_market, npy, scipy};
use crate::matrix::BsrMatrix;

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Checks that [`write_tensors`] can write a first tensor of this type to `path`, before the work of computing it.
pub fn check_output(path: &Path, scalar: Scalar) -> Result<()> {
    in_file(path, || {
        match extension(path).as_str() {
            "safetensors" => {}
            "npy" => npy::descriptor(scalar).map(drop)?,
            _ => refuse!("expected a name that ends in .safetensors or .npy"),
        }
        Ok(expect_writable(path)?)
    })
}

/// The same for [`write_sparse`].
pub fn check_sparse_output(path: &Path) -> Result<()> {
    in_file(path, || {
        // A plain `.gz` has always meant Matrix Market, but one such as `.npz.gz` promises something else.
        let inner = extension(&path.with_extension(""));
        match extension(path).as_str() {
            "npz" | "safetensors" | "mtx" | "npy" => {}
            "gz" if !["npz", "npy", "safetensors", "smtx", "tar", "csv"].contains(&inner.as_str()) => {}
            _ => refuse!("expected a name that ends in .npz, .safetensors, .mtx, .mtx.gz or .npy"),
        }
        Ok(expect_writable(path)?)
    })
}

/// Writes all `tensors` to a `.safetensors` file, or the first to an `.npy` file.
pub fn write_tensors(path: &Path, tensors: &[(&str, &Array)]) -> Result<()> {
    if let Some((_, first)) = tensors.first() {
        check_output(path, first.scalar)?;
        if extension(path) == "npy" {
            return write_whole(path, |file| npy::write(file, first));
        }
    }
    let tensors = tensors.iter().map(|&(name, array)| Pending::ready(name.into(), array)).collect();
    write_whole(path, |file| tensors::write(file, tensors, HashMap::new()))
}

fn values_of(matrix: &BsrMatrix, scalar: Scalar) -> Result<Array> {
    Array::from_f64(matrix.values(), scalar.as_float(), &values_shape(matrix.pattern()))
}

/// Writes a matrix with its zeros, as `.npy` or as the tensor `name` of a `.safetensors` file.
pub fn write_dense(path: &Path, name: &str, matrix: &BsrMatrix, scalar: Scalar) -> Result<()> {
    check_output(path, scalar.as_float())?;
    let dense = in_file(path, || Ok(matrix_of(&values_of(matrix, scalar)?, matrix.pattern())?))?;
    write_tensors(path, &[(name, &dense)])
}

/// Writes a matrix as `.npz`, `.safetensors`, `.mtx` or `.mtx.gz`, or dense as `.npy`, with its values rounded to
/// `scalar`.
pub fn write_sparse(path: &Path, matrix: &BsrMatrix, scalar: Scalar) -> Result<()> {
    check_sparse_output(path)?;
    if extension(path) == "npy" {
        return write_dense(path, "", matrix, scalar);
    }
    write_whole(path, |file| match extension(path).as_str() {
        "npz" => scipy::write(file, matrix, scalar),
        "safetensors" => {
            let mut tensors = index_tensors("", matrix.pattern())?;
            tensors.push(Pending::ready(VALUES.into(), values_of(matrix, scalar)?));
            tensors::write(file, tensors, HashMap::new())
        }
        "mtx" => matrix_market::write(file, matrix, scalar),
        _ => {
            let mut compressed = BufWriter::new(flate2::write::GzEncoder::new(file, flate2::Compression::default()));
            matrix_market::write(&mut compressed, matrix, scalar)?;
            Ok(compressed.into_inner().map_err(|error| error.into_error())?.finish()?.flush()?)
        }
    })
}

impl BsrMatrix {
    /// Writes `.npz`, `.safetensors`, `.mtx`, `.mtx.gz` or a dense `.npy`, whole or not at all, with its values in f64.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_sparse(path.as_ref(), self, Scalar::F64)
    }

    /// Writes a `.safetensors` file, whole or not at all, with its values in E4M3 and an f32 scale for each block. These
    /// are what [`Self::to_device`] makes for E4M3, also from the matrix that [`Self::read`] gives back.
    pub fn write_quantized(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        in_file(path, || match extension(path).as_str() {
            "safetensors" => Ok(expect_writable(path)?),
            _ => refuse!("expected a name that ends in .safetensors, the one format that holds block scales"),
        })?;
        write_whole(path, |file| {
            let mut parts = index_tensors("", self.pattern())?;
            parts.extend(quantized_tensors(self)?);
            tensors::write(file, parts, HashMap::from([(VERSION_NOTE.into(), SCALED_VERSION.into())]))
        })
    }
}
