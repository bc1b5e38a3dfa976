//! A tensor as a file holds it.

use flashcore_runtime::check::{invalid, try_with_capacity, try_zeroed};
use flashcore_runtime::{DType, Device, Float, Float8, Mistake, Result, Tensor, bf16, cpu, f16};

use super::parsed::{Parsed, refuse};
use crate::fallible::try_collect;
use crate::round::round_all;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Scalar {
    Bool,
    /// With its size in bytes.
    Signed(usize),
    Unsigned(usize),
    E4M3,
    E5M2,
    F16,
    BF16,
    F32,
    F64,
}

impl Scalar {
    pub(super) fn size(self) -> usize {
        match self {
            Self::Signed(size) | Self::Unsigned(size) => size,
            Self::Bool | Self::E4M3 | Self::E5M2 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The tensor type that is the same, if there is one.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Bool => Some(DType::Bool),
            Self::Signed(4) => Some(DType::I32),
            Self::E4M3 => Some(DType::E4M3),
            Self::E5M2 => Some(DType::E5M2),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            Self::F32 => Some(DType::F32),
            Self::Signed(_) | Self::Unsigned(_) | Self::F64 => None,
        }
    }

    /// That of a tensor, if files can hold it.
    pub fn of(dtype: DType) -> Result<Self> {
        let all = [Self::Bool, Self::Signed(4), Self::E4M3, Self::E5M2, Self::F16, Self::BF16, Self::F32];
        let found = all.into_iter().find(|scalar| scalar.dtype() == Some(dtype));
        found.ok_or_else(|| invalid(Mistake::DType, "tensor", "a type that files hold", dtype))
    }

    /// Itself if it is a floating-point type, else the one that holds its values.
    pub fn as_float(self) -> Self {
        match self {
            Self::Bool | Self::Signed(..=2) | Self::Unsigned(..=2) | Self::E4M3 | Self::E5M2 => Self::F32,
            Self::Signed(_) | Self::Unsigned(_) => Self::F64,
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 => self,
        }
    }
}

impl From<Float> for Scalar {
    fn from(float: Float) -> Self {
        match float {
            Float::F16 => Self::F16,
            Float::BF16 => Self::BF16,
            Float::F32 => Self::F32,
        }
    }
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Signed(size) => write!(f, "i{}", 8 * size),
            Self::Unsigned(size) => write!(f, "u{}", 8 * size),
            other => f.pad(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// Row-major, little-endian elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// Their type.
    pub scalar: Scalar,
    /// The extent of each axis.
    pub shape: Vec<usize>,
    pub(super) bytes: Vec<u8>,
}

impl Array {
    /// A copy of `tensor`.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { scalar: Scalar::of(tensor.dtype())?, shape: tensor.shape().to_vec(), bytes: tensor.to_bytes()? })
    }

    /// `values` rounded to a floating-point type. One that would become infinite is an error.
    pub(super) fn from_f64(values: &[f64], scalar: Scalar, shape: &[usize]) -> Result<Self> {
        let bytes = match scalar.dtype() {
            Some(dtype) => cpu::to_bytes(dtype, &round_all("values", values.iter().copied(), dtype)?)?,
            None => try_collect(bytemuck::cast_slice(values).iter().copied())?,
        };
        Ok(Self { scalar, shape: shape.to_vec(), bytes })
    }

    /// Signed integers of `size` bytes.
    pub(super) fn from_indices(indices: &[u32], size: usize) -> Result<Self> {
        let mut bytes = try_with_capacity(indices.len() * size)?;
        for &index in indices {
            bytes.extend_from_slice(&u64::from(index).to_le_bytes()[..size]);
        }
        Ok(Self { scalar: Scalar::Signed(size), shape: vec![indices.len()], bytes })
    }

    /// Its values in a floating-point type.
    pub(super) fn rounded(self, scalar: Scalar) -> Result<Self> {
        if scalar == self.scalar { Ok(self) } else { Self::from_f64(&self.to_f64()?, scalar, &self.shape) }
    }

    /// The same array, if its elements were in column-major order.
    pub(super) fn reordered_from_column_major(self) -> Result<Self> {
        let size = self.scalar.size();
        let rank = self.shape.len();
        let strides: Vec<usize> = (0..rank).map(|axis| self.shape[..axis].iter().product()).collect();
        let mut bytes = try_zeroed::<u8>(&[self.bytes.len()])?;
        let mut place = vec![0; rank];
        let mut from = 0;
        for to in bytes.chunks_exact_mut(size) {
            to.copy_from_slice(&self.bytes[from * size..][..size]);
            for axis in (0..rank).rev() {
                place[axis] += 1;
                from += strides[axis];
                if place[axis] < self.shape[axis] {
                    break;
                }
                from -= place[axis] * strides[axis];
                place[axis] = 0;
            }
        }
        Ok(Self { bytes, ..self })
    }

    pub(super) fn matrix_shape(&self) -> Parsed<[usize; 2]> {
        let [rows, columns] = self.shape[..] else {
            refuse!("expected a matrix of 2 axes, found shape {:?}", self.shape)
        };
        Ok([rows, columns])
    }

    fn count(&self) -> usize {
        self.bytes.len() / self.scalar.size()
    }

    #[inline]
    fn bits(&self, at: usize) -> u64 {
        match self.scalar.size() {
            1 => self.bytes[at].into(),
            2 => u16::from_le_bytes(self.bytes.as_chunks().0[at]).into(),
            4 => u32::from_le_bytes(self.bytes.as_chunks().0[at]).into(),
            _ => u64::from_le_bytes(self.bytes.as_chunks().0[at]),
        }
    }

    fn signed(&self, at: usize) -> i64 {
        let spare = 64 - 8 * self.scalar.size();
        (self.bits(at) << spare) as i64 >> spare
    }

    #[inline]
    pub(super) fn get(&self, at: usize) -> f64 {
        match self.scalar {
            Scalar::Bool => (self.bits(at) != 0).into(),
            Scalar::Signed(_) => self.signed(at) as f64,
            Scalar::Unsigned(_) => self.bits(at) as f64,
            Scalar::E4M3 => Float8::E4M3.widen(self.bytes[at]).into(),
            Scalar::E5M2 => Float8::E5M2.widen(self.bytes[at]).into(),
            Scalar::F16 => f16::from_bits(self.bits(at) as u16).into(),
            Scalar::BF16 => bf16::from_bits(self.bits(at) as u16).into(),
            Scalar::F32 => f32::from_bits(self.bits(at) as u32).into(),
            Scalar::F64 => f64::from_bits(self.bits(at)),
        }
    }

    /// Its elements, widened.
    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> {
        (0..self.count()).map(|at| self.get(at))
    }

    pub(super) fn to_f64(&self) -> Result<Vec<f64>> {
        try_collect(self.values())
    }

    /// Its elements, which must be integers.
    pub fn integers(&self, name: &'static str) -> Result<Vec<i64>> {
        match self.scalar {
            Scalar::Signed(_) => try_collect((0..self.count()).map(|at| self.signed(at))),
            Scalar::Unsigned(_) => try_collect((0..self.count()).map(|at| self.bits(at).min(i64::MAX as u64) as i64)),
            other => Err(invalid(Mistake::DType, name, "an integer type", other)),
        }
    }

    pub(super) fn indices(&self, name: &'static str) -> Parsed<Vec<i64>> {
        if self.shape.len() != 1 {
            refuse!("`{name}`: expected 1 axis, found shape {:?}", self.shape);
        }
        Ok(self.integers(name)?)
    }

    /// A copy on `device`, rounded to `dtype`. A finite value that would become infinite is an error.
    pub fn to_device(&self, name: &'static str, device: &Device, dtype: DType) -> Result<Tensor> {
        if self.shape.len() > 4 {
            return Err(invalid(Mistake::Shape, name, "at most 4 axes", format!("shape {:?}", self.shape)));
        }
        if self.scalar.dtype() == Some(dtype) {
            return Tensor::from_bytes(device, dtype, &self.bytes, &self.shape);
        }
        Tensor::from_f32(device, dtype, &round_all(name, self.values(), dtype)?, &self.shape)
    }
}
