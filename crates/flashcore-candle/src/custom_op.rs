//! The custom operation of `candle-flash-attn`.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp3, DType, Device, Layout, Result, Shape, Tensor};

use crate::attention::Attention;
use crate::backward::{forward_with_lse, gradients};
use crate::flash_attn::scored;
use crate::memory::Buffer;
use crate::output::Output;
use crate::place::Place;

/// [`flash_attn_alibi_windowed_softcap`](crate::flash_attn_alibi_windowed_softcap) as a [`CustomOp3`].
///
/// ```
/// use candle_core::{Device, Tensor, test_utils::to_vec1_round};
///
/// let kv = Tensor::new(&[1_f32, 3.0], &Device::Cpu)?.reshape((1, 2, 1, 1))?;
/// let causal = flashcore_candle::FlashAttn {
///     softmax_scale: 1.0,
///     alibi_slopes: None,
///     window_size_left: None,
///     window_size_right: Some(0),
///     softcap: None,
/// };
/// let out = kv.zeros_like()?.apply_op3(&kv, &kv, causal)?;
/// assert_eq!(to_vec1_round(&out.flatten_all()?, 3)?, [1.0, 2.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FlashAttn {
    /// What the dot products are multiplied by.
    pub softmax_scale: f32,
    /// An f32 slope for each head.
    pub alibi_slopes: Option<Tensor>,
    /// The keys that a query sees before its own place. `None` is unbounded.
    pub window_size_left: Option<usize>,
    /// The keys that a query sees after its own place. `Some(0)` is causal.
    pub window_size_right: Option<usize>,
    /// Turns each scaled score `s` into `softcap · tanh(s / softcap)`.
    pub softcap: Option<f32>,
}

/// One of the three tensors, as candle lends it.
struct Operand<'a> {
    buffer: Buffer<'a>,
    dtype: DType,
    layout: &'a Layout,
}

impl FlashAttn {
    /// # Safety
    /// Each operand's buffer is on `place`, and has its type and layout.
    unsafe fn compute(&self, place: &Place, [q, k, v]: [Operand; 3]) -> Result<Output> {
        // SAFETY: the caller's promise.
        let views = unsafe {
            [
                q.buffer.view("q", place, q.dtype, q.layout)?,
                k.buffer.view("k", place, k.dtype, k.layout)?,
                v.buffer.view("v", place, v.dtype, v.layout)?,
            ]
        };
        self.attention().call.forward(place, views, None)
    }

    fn attention(&self) -> Attention<'_> {
        let window = [self.window_size_left, self.window_size_right];
        scored(self.alibi_slopes.as_ref(), self.softmax_scale, window, self.softcap.unwrap_or(0.0))
    }
}

impl CustomOp3 for FlashAttn {
    fn name(&self) -> &'static str {
        "flashcore"
    }

    /// It has nowhere to keep the softmax's sums, so it runs the forward pass again. The functions need not.
    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        d_out: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let call = self.attention().call;
        let (_, lse) = forward_with_lse(&call, &Place::of(q.device())?, [q, k, v])?;
        Ok(gradients(&call, [q, k, v], [out, &lse, d_out])?.0)
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let place = Place::of(&Device::Cpu)?;
        let operands = [
            Operand { buffer: Buffer::readable_on_host("q", q)?, dtype: q.dtype(), layout: q_layout },
            Operand { buffer: Buffer::readable_on_host("k", k)?, dtype: k.dtype(), layout: k_layout },
            Operand { buffer: Buffer::readable_on_host("v", v)?, dtype: v.dtype(), layout: v_layout },
        ];
        // SAFETY: each storage is on the host, and candle gave it with its layout.
        unsafe { self.compute(&place, operands) }?.take_on_host()
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &candle_core::CudaStorage,
        q_layout: &Layout,
        k: &candle_core::CudaStorage,
        k_layout: &Layout,
        v: &candle_core::CudaStorage,
        v_layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        use candle_core::backend::BackendDevice;

        if !q.device.same_device(&k.device) || !q.device.same_device(&v.device) {
            candle_core::bail!("flashcore: k and v: expected the device of q");
        }
        let place = Place::of(&Device::Cuda(q.device.clone()))?;
        let operands = [
            Operand { buffer: Buffer::readable_on_gpu("q", q, &place)?, dtype: q.dtype(), layout: q_layout },
            Operand { buffer: Buffer::readable_on_gpu("k", k, &place)?, dtype: k.dtype(), layout: k_layout },
            Operand { buffer: Buffer::readable_on_gpu("v", v, &place)?, dtype: v.dtype(), layout: v_layout },
        ];
        // SAFETY: each storage is on this device, and candle gave it with its layout.
        unsafe { self.compute(&place, operands) }?.take_on_gpu()
    }
}
