//! A linear layer with a block-sparse weight.

use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use flashcore_api::{BsrMatrix, BsrTensor, Matmul, MatmulInputs, PlanCache, View, ViewMut};

use crate::memory::{dtype_of, read};
use crate::output::{Coverage, Output};
use crate::place::{Place, to_candle};

/// `x Wᵀ + bias`, where `W` is `[out, in]` and stores only some of its blocks. Clones share the weight.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use flashcore_candle::BlockSparseLinear;
///
/// let weight = Tensor::new(&[[1_f32, 2.0, 0.0, 0.0], [0.0, 0.0, 3.0, 4.0]], &Device::Cpu)?;
/// let layer = BlockSparseLinear::from_dense(&weight, [1, 2], None)?;
/// let y = layer.forward(&Tensor::new(&[1_f32; 4], &Device::Cpu)?)?;
/// assert_eq!((y.to_vec1::<f32>()?, layer.density()), (vec![3.0, 7.0], 0.5));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockSparseLinear {
    weight: Arc<BsrTensor>,
    bias: Option<Tensor>,
    dtype: DType,
    device: Device,
    plans: Arc<PlanCache>,
}

impl BlockSparseLinear {
    /// Rounds `weight` to `dtype` on `device`. `bias` is `[out]`, of that type or f32. [`BsrMatrix::prune`] drops a
    /// matrix's smallest blocks.
    pub fn new(weight: &BsrMatrix, bias: Option<Tensor>, dtype: DType, device: &Device) -> Result<Self> {
        Self::stored_as(dtype, weight, bias, dtype, device)
    }

    /// As [`Self::new`], but `weight` is kept in E4M3 with a scale for each block. `dtype` is that of the input.
    pub fn quantized(weight: &BsrMatrix, bias: Option<Tensor>, dtype: DType, device: &Device) -> Result<Self> {
        Self::stored_as(DType::F8E4M3, weight, bias, dtype, device)
    }

    fn stored_as(
        stored: DType,
        weight: &BsrMatrix,
        bias: Option<Tensor>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
            bail!("flashcore: dtype: expected type f16, bf16 or f32, got {}", dtype.as_str());
        }
        let [outputs, _] = weight.pattern().shape();
        if let Some(bias) = bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            bail!("flashcore: bias: expected shape [{outputs}], got {:?}", bias.dims());
        }
        let place = Place::of(device)?;
        let weight = weight.to_device(place.stream.device(), dtype_of("dtype", stored)?).map_err(to_candle)?;
        Ok(Self { weight: Arc::new(weight), bias, dtype, device: device.clone(), plans: Arc::default() })
    }

    /// Keeps the blocks of `weight` that are not all zero, in its type and on its device.
    pub fn from_dense(weight: &Tensor, block: [usize; 2], bias: Option<Tensor>) -> Result<Self> {
        let &[outputs, inputs] = weight.dims() else {
            bail!("flashcore: weight: expected 2 axes [out, in], got shape {:?}", weight.dims());
        };
        let values = weight.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        let matrix = BsrMatrix::from_dense([outputs, inputs], block, &values).map_err(to_candle)?;
        Self::new(&matrix, bias, weight.dtype(), weight.device())
    }

    /// The stored share of the weight, from 0 to 1.
    pub fn density(&self) -> f64 {
        self.weight.pattern().density()
    }

    fn multiply(&self, place: &Place, x: View, bias: Option<View>, out: ViewMut) -> flashcore_api::Result<()> {
        let mut inputs = MatmulInputs::new(x, self.weight.view().transpose());
        if let Some(bias) = bias {
            inputs = inputs.bias(bias);
        }
        self.plans.matmul(&Matmul::new().out_dtype(x.dtype()), &place.stream, inputs, out)
    }
}

impl Module for BlockSparseLinear {
    /// `x` is `[.., in]`. Only one that has over three axes and is not contiguous is copied.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [outputs, inputs] = self.weight.pattern().shape();
        if x.dims().last() != Some(&inputs) || x.dtype() != self.dtype {
            bail!("flashcore: x: expected [.., {inputs}] of {:?}, got {:?} of {:?}", self.dtype, x.dims(), x.dtype());
        }
        let leading = &x.dims()[..x.rank() - 1];
        let is_one_matrix = x.is_contiguous() || x.rank() > 3;
        let rows = if is_one_matrix { x.reshape((leading.iter().product::<usize>(), inputs))? } else { x.clone() };
        let shape = [&rows.dims()[..rows.rank() - 1], &[outputs]].concat();
        let place = Place::of(&self.device)?;
        let output = read(&place, [("x", &rows)], [("bias", self.bias.as_ref())], |[x], [bias]| {
            let multiply = |out: ViewMut| self.multiply(&place, x, bias, out);
            Output::compute(&place, (shape.into(), self.dtype), Coverage::Whole, multiply)
        })?;
        output.into_tensor([x].into_iter().chain(&self.bias))?.reshape([leading, &[outputs]].concat())
    }
}

impl std::fmt::Debug for BlockSparseLinear {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "BlockSparseLinear({:?})", self.weight.pattern())
    }
}
