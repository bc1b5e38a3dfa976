//! A case's seeded inputs: how they are made, and a copy of them on one device.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashcore_api::{BsrMatrix, BsrTensor, DType, Device, Pattern, Tensor};
use flashcore_runtime::sample;
use sha2::{Digest, Sha256};

/// A large tensor repeats this many seeded values. It is prime, so that no two rows or heads are alike.
pub(crate) const PERIOD: usize = 1_048_573;

/// `period`, repeated until there are `count` items.
fn repeat<T: Copy>(period: &[T], count: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).context("the case does not fit in memory")?;
    while items.len() < count {
        items.extend_from_slice(&period[..period.len().min(count - items.len())]);
    }
    Ok(items)
}

/// A tensor as one period of its elements. That is all that has to be drawn, hashed or sent to a peer.
pub struct Periodic {
    /// The whole tensor's shape.
    pub shape: Vec<usize>,
    /// Its type.
    pub dtype: DType,
    /// The period's native-endian bytes.
    pub bytes: Vec<u8>,
    /// The period's values, if they are floating-point.
    values: Vec<f32>,
}

impl Periodic {
    /// Draws from the standard normal distribution.
    pub(crate) fn normal(seed: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::floats(sample::normal(seed, element_count(shape).min(PERIOD), dtype), dtype, shape)
    }

    pub(crate) fn floats(values: Vec<f32>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = Tensor::from_f32(&Device::cpu(), dtype, &values, &[values.len()])?.to_bytes()?;
        Ok(Self { shape: shape.to_vec(), dtype, bytes, values })
    }

    /// Pairs of E2M1 codes. An element's value is the number of its byte.
    pub(crate) fn pairs(bytes: Vec<u8>, shape: &[usize]) -> Self {
        let values = bytes.iter().map(|&byte| byte.into()).collect();
        Self { shape: shape.to_vec(), dtype: DType::E2M1x2, bytes, values }
    }

    /// Its values times `factor`, rounded to its type.
    pub(crate) fn scaled(&self, factor: f32) -> Result<Self> {
        let values: Vec<f32> = self.values.iter().map(|value| value * factor).collect();
        let rounded = Tensor::from_f32(&Device::cpu(), self.dtype, &values, &[values.len()])?.to_f32()?;
        Self::floats(rounded, self.dtype, &self.shape)
    }

    pub(crate) fn integers(values: impl IntoIterator<Item = usize>, shape: &[usize]) -> Self {
        let bytes = values.into_iter().flat_map(|value| (value as i32).to_ne_bytes()).collect();
        Self { shape: shape.to_vec(), dtype: DType::I32, bytes, values: Vec::new() }
    }

    pub(crate) fn booleans(values: impl IntoIterator<Item = bool>, shape: &[usize]) -> Self {
        let bytes = values.into_iter().map(u8::from).collect();
        Self { shape: shape.to_vec(), dtype: DType::Bool, bytes, values: Vec::new() }
    }

    /// The floating-point element at a row-major place.
    pub(crate) fn at(&self, place: usize) -> f64 {
        self.values[place % self.values.len()].into()
    }

    pub(crate) fn count(&self) -> usize {
        element_count(&self.shape)
    }

    pub(crate) fn size_in_bytes(&self) -> usize {
        self.count().saturating_mul(self.dtype.size())
    }

    pub(crate) fn to_device(&self, device: &Device) -> Result<Tensor> {
        let bytes = repeat(&self.bytes, self.size_in_bytes())?;
        Ok(Tensor::from_bytes(device, self.dtype, &bytes, &self.shape)?)
    }
}

fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
}

/// A block-sparse matrix with seeded values.
pub struct SeededMatrix {
    /// All of it.
    pub matrix: BsrMatrix,
    /// Its values, as `[blocks, rows, columns]`. Unlike the matrix's, they are not zero where a block sticks out.
    pub values: Periodic,
}

impl SeededMatrix {
    /// Block row `i` stores `count(i)` blocks at random places.
    pub(crate) fn new(
        seed: u64,
        shape: [usize; 2],
        block: [usize; 2],
        dtype: DType,
        count: impl FnMut(usize) -> usize,
    ) -> Result<Self> {
        let grid = [shape[0].div_ceil(block[0]), shape[1].div_ceil(block[1])];
        let places = flashcore_sparse::sample::matrix(seed, grid, [1, 1], dtype, count)?;
        let places = places.pattern();
        let values = Periodic::normal(seed, dtype, &[places.columns().len(), block[0], block[1]])?;
        let all_values = repeat(&values.values, values.count())?;
        let matrix = BsrMatrix::from_blocks(shape, block, places.row_starts(), places.columns(), &all_values)?;
        Ok(Self { matrix, values })
    }

    /// Its stored blocks.
    pub fn pattern(&self) -> &Pattern {
        self.matrix.pattern()
    }
}

/// All that a case's inputs are made from.
#[derive(Default)]
pub struct Recipe {
    /// The dense ones, by name.
    pub tensors: BTreeMap<&'static str, Periodic>,
    /// The sparse ones, or the pattern of a sampled output.
    pub matrices: Vec<SeededMatrix>,
}

impl Recipe {
    /// The SHA-256 of each period and each pattern.
    pub fn sha256(&self) -> String {
        let mut parts: Vec<&[u8]> = self.tensors.values().map(|tensor| &tensor.bytes[..]).collect();
        for matrix in &self.matrices {
            parts.push(bytemuck::cast_slice(matrix.pattern().row_starts()));
            parts.push(bytemuck::cast_slice(matrix.pattern().columns()));
            parts.push(&matrix.values.bytes);
        }
        sha256(&parts)
    }
}

/// The SHA-256 of some bytes, in hexadecimal.
pub(crate) fn sha256(parts: &[&[u8]]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A case's inputs on one device.
pub struct Inputs {
    /// What they were made from.
    pub recipe: Arc<Recipe>,
    /// Where they are.
    pub device: Device,
    /// The dense ones, by name.
    pub tensors: BTreeMap<&'static str, Tensor>,
    /// The sparse ones. The values of one in E4M3 are the tensor `codes` instead.
    pub sparse: Vec<BsrTensor>,
}

impl Inputs {
    pub(crate) fn new(recipe: Arc<Recipe>, device: &Device) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (&name, tensor) in &recipe.tensors {
            tensors.insert(name, tensor.to_device(device)?);
        }
        let mut sparse = Vec::new();
        for seeded in &recipe.matrices {
            if seeded.values.dtype == DType::E4M3 {
                // They are codes already, which the matrix's own upload would scale and round again.
                let codes = Vec::from_iter(seeded.matrix.values().iter().map(|&code| code as f32));
                tensors.insert("codes", Tensor::from_f32(device, DType::E4M3, &codes, &seeded.values.shape)?);
            } else {
                sparse.push(seeded.matrix.to_device(device, seeded.values.dtype)?);
            }
        }
        Ok(Self { recipe, device: device.clone(), tensors, sparse })
    }
}
