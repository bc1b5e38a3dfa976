//! New storage for a result, and its place in candle's graph.

use std::sync::{Mutex, PoisonError};

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Layout, Result, Shape, Storage, Tensor, bail};
use flashcore_api::ViewMut;

use crate::memory::Buffer;
use crate::place::{Place, to_candle};

/// How much of an output the work writes.
#[derive(Clone, Copy)]
pub(crate) enum Coverage {
    Whole,
    /// The rest is zero.
    Part,
}

/// A result that is not a tensor yet.
pub(crate) struct Output {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Output {
    pub fn compute(
        place: &Place,
        (shape, dtype): (Shape, DType),
        coverage: Coverage,
        work: impl FnOnce(ViewMut) -> flashcore_api::Result<()>,
    ) -> Result<Self> {
        let layout = Layout::contiguous(&shape);
        let fill = |mut buffer: Buffer| {
            // SAFETY: the buffer was just made on this device, with this type and shape.
            work(unsafe { buffer.view_mut("out", place, dtype, &layout) }?).map_err(to_candle)
        };
        let storage = match (&place.device, coverage) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(cuda), _) => {
                let mut storage = match coverage {
                    // SAFETY: the work writes every element, or fails and the storage is dropped.
                    Coverage::Whole => unsafe { cuda.alloc_uninit(&shape, dtype) },
                    Coverage::Part => cuda.zeros_impl(&shape, dtype),
                }?;
                fill(Buffer::writable_on_gpu("out", &mut storage, place)?)?;
                Storage::Cuda(storage)
            }
            _ => {
                let mut storage = CpuDevice.zeros_impl(&shape, dtype)?;
                fill(Buffer::writable_on_host("out", &mut storage)?)?;
                Storage::Cpu(storage)
            }
        };
        Ok(Self { storage: Mutex::new(Some(storage)), shape })
    }

    /// If an input has a gradient the result hangs from it, so that `backward` fails and does not pass it by.
    pub fn into_tensor<'a>(self, inputs: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
        match inputs.into_iter().find(|input| input.track_op()) {
            Some(tracked) => tracked.apply_op1(self),
            None => Ok(Tensor::from_storage(self.take()?, self.shape, BackpropOp::none(), false)),
        }
    }

    fn take(&self) -> Result<Storage> {
        let storage = self.storage.lock().unwrap_or_else(PoisonError::into_inner).take();
        storage.ok_or_else(|| candle_core::Error::msg("flashcore: an output was taken twice"))
    }

    pub fn take_on_host(&self) -> Result<(CpuStorage, Shape)> {
        let Storage::Cpu(storage) = self.take()? else { bail!("flashcore: the output is not on the CPU") };
        Ok((storage, self.shape.clone()))
    }

    pub fn take_on_gpu(&self) -> Result<(CudaStorage, Shape)> {
        let Storage::Cuda(storage) = self.take()? else { bail!("flashcore: the output is not on a GPU") };
        Ok((storage, self.shape.clone()))
    }
}

impl CustomOp1 for Output {
    fn name(&self) -> &'static str {
        "flashcore"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.take_on_host()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.take_on_gpu()
    }
}
