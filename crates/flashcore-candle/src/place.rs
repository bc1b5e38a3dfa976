//! FlashCore's device and stream for a candle device.

use candle_core::{Error, Result, bail};
use flashcore_api::{Device, PlanCache, Stream};

thread_local! {
    pub(crate) static ATTENTION_PLANS: PlanCache = const { PlanCache::new() };
}

/// Where candle runs the work of one device.
pub(crate) struct Place {
    pub stream: Stream,
    pub device: candle_core::Device,
    #[cfg(feature = "cuda")]
    pub cuda_stream: Option<std::sync::Arc<cudarc::driver::CudaStream>>,
}

impl Place {
    pub fn of(device: &candle_core::Device) -> Result<Self> {
        match device {
            candle_core::Device::Cpu => Ok(Self {
                stream: Device::cpu().default_stream(),
                device: device.clone(),
                #[cfg(feature = "cuda")]
                cuda_stream: None,
            }),
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(cuda) => {
                let theirs = cuda.cuda_stream();
                let gpu = Device::cuda(theirs.context().ordinal()).map_err(to_candle)?;
                // A per-thread stream is that of the current context.
                theirs.context().bind_to_thread().map_err(Error::wrap)?;
                // SAFETY: cudarc works in the primary context, and `cuda_stream` keeps the stream alive.
                let stream = unsafe { Stream::from_raw(&gpu, theirs.cu_stream().cast()) };
                Ok(Self { stream, device: device.clone(), cuda_stream: Some(theirs) })
            }
            other => bail!(
                "flashcore: expected the CPU, or a CUDA device with the `cuda` feature of flashcore-candle, got {:?}",
                other.location()
            ),
        }
    }
}

pub(crate) fn to_candle(error: flashcore_api::Error) -> Error {
    Error::wrap(format!("flashcore: {error}"))
}
