//! The sizes of one cell, and its tensors.

use candle_core::{Context, DType, Device, Result, Shape, Tensor};
use serde_json::Value;

pub const CPU: &Device = &Device::Cpu;

pub struct Cell<'a> {
    request: &'a Value,
    pub dtype: DType,
    /// candle multiplies no bf16 on a CPU. Its inputs are widened beforehand, which is not timed.
    pub stock_dtype: DType,
    pub is_training: bool,
}

impl<'a> Cell<'a> {
    pub fn new(request: &'a Value) -> Result<Self> {
        let dtype = request["type"].as_str().and_then(|name| name.parse().ok()).context("type: expected a dtype")?;
        let stock_dtype = if dtype == DType::BF16 { DType::F32 } else { dtype };
        fastrand::seed(0);
        Ok(Self { request, dtype, stock_dtype, is_training: request["training"] == true })
    }

    pub fn sizes<const N: usize>(&self, names: [&str; N]) -> Result<[usize; N]> {
        let mut sizes = [0; N];
        for (size, name) in sizes.iter_mut().zip(names) {
            *size = self.request[name].as_u64().with_context(|| format!("{name}: expected a size"))? as usize;
        }
        Ok(sizes)
    }

    /// Values from -1 to 1.
    pub fn values(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        let values = Vec::from_iter((0..shape.elem_count()).map(|_| 2.0 * fastrand::f32() - 1.0));
        Tensor::from_vec(values, shape, CPU)?.to_dtype(self.dtype)
    }

    pub fn for_stock(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.to_dtype(self.stock_dtype)
    }
}

pub fn integers(values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Tensor::from_iter(values.into_iter().map(|value| value as u32), CPU)
}
