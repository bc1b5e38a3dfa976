//! The product that every baseline computes, and a baseline that is ready to run.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use flashcore_runtime::cuda::Gpu;
use flashcore_runtime::timing::Stopwatch;
use flashcore_runtime::{Backend, DType, Stream, Tensor};
use flashcore_sparse::BsrMatrix;

use crate::formats::Blocks;

/// One run that takes this long is a good enough measure of an algorithm.
const SLOW: Duration = Duration::from_millis(5);
/// A faster algorithm is judged by the best of this many graphs, of this many launches each.
const SAMPLES: usize = 3;
const LAUNCHES: usize = 2;

/// The error of a contender that does not serve a case or is not installed, as against one that went wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

pub(crate) fn require(condition: bool, reason: &str) -> Result<(), Unavailable> {
    if condition { Ok(()) } else { Err(Unavailable(reason.into())) }
}

/// `c = a · b`, with row-major `b` and `c` and sums in f32.
pub struct Gemm<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) a: &'a BsrMatrix,
    pub(crate) b: &'a Tensor,
    pub(crate) out_dtype: DType,
    /// Each form of `a` is made once, for all baselines.
    rounded_a: OnceCell<Blocks>,
    dense_a: OnceCell<Tensor>,
}

impl<'a> Gemm<'a> {
    /// `b` is on the stream's device. A dense baseline multiplies all of `a`, zeros too.
    pub fn new(stream: &'a Stream, a: &'a BsrMatrix, b: &'a Tensor, out_dtype: DType) -> Result<Self> {
        ensure!(b.device() == stream.device(), "b is not on the stream's device");
        ensure!(matches!(b.shape(), &[rows, _] if rows == a.pattern().shape()[1]), "b does not match a");
        Ok(Self { stream, a, b, out_dtype, rounded_a: OnceCell::new(), dense_a: OnceCell::new() })
    }

    pub(crate) fn gpu(&self) -> Result<&'a Arc<Gpu>, Unavailable> {
        match Backend::of(self.stream.device()) {
            Backend::Cuda(gpu) => Ok(gpu),
            Backend::Cpu(_) => Err(Unavailable("it needs a GPU".into())),
        }
    }

    /// NVIDIA's libraries need the whole driver, and ship no PTX that the emulator could run.
    pub(crate) fn real_gpu(&self) -> Result<&'a Arc<Gpu>, Unavailable> {
        require(!self.stream.device().is_emulated(), "it does not run on the emulator")?;
        self.gpu()
    }

    /// M, N and K.
    pub(crate) fn sizes(&self) -> [usize; 3] {
        [self.a.pattern().shape()[0], self.b.shape()[1], self.b.shape()[0]]
    }

    /// Copies bytes to the GPU, and waits, since a library's stream is not ordered after the copy.
    pub(crate) fn upload(&self, dtype: DType, bytes: &[u8]) -> Result<Tensor> {
        let device = self.stream.device();
        let tensor = Tensor::from_bytes(device, dtype, bytes, &[bytes.len() / dtype.size()])?;
        device.synchronize()?;
        Ok(tensor)
    }

    pub(crate) fn rounded_a(&self) -> Result<&Blocks> {
        if let Some(blocks) = self.rounded_a.get() {
            return Ok(blocks);
        }
        let blocks = Blocks::rounded(self.a, self.b.dtype())?;
        Ok(self.rounded_a.get_or_init(|| blocks))
    }

    pub(crate) fn dense_a(&self) -> Result<&Tensor> {
        if let Some(dense) = self.dense_a.get() {
            return Ok(dense);
        }
        let dense = self.upload(self.b.dtype(), &self.rounded_a()?.dense())?;
        Ok(self.dense_a.get_or_init(|| dense))
    }

    pub(crate) fn new_c(&self) -> Result<Tensor> {
        let [m, n, _] = self.sizes();
        let c = Tensor::zeros(self.stream.device(), self.out_dtype, &[m, n])?;
        self.stream.device().synchronize()?;
        Ok(c)
    }

    /// The fastest of some ways to compute `c`, among those that the library accepts. The emulator takes the first.
    pub(crate) fn fastest(&self, c: Tensor, ways: impl IntoIterator<Item = Result<Way<'a>>>) -> Result<Prepared<'a>> {
        let mut best = None;
        let mut least_seconds = f64::INFINITY;
        let mut refusal = anyhow!(Unavailable("it has no algorithm for this matrix".into()));
        for way in ways {
            if self.stream.device().is_emulated() {
                best = Some(way?);
                break;
            }
            match way.and_then(|way| Ok((self.seconds(&way)?, way))) {
                Ok((seconds, way)) if seconds < least_seconds => {
                    least_seconds = seconds;
                    best = Some(way);
                }
                Ok(_) => {}
                Err(error) => refusal = error,
            }
        }
        Ok(Prepared { way: best.ok_or(refusal)?, c, gpu: self.gpu()? })
    }

    fn seconds(&self, way: &Way) -> Result<f64> {
        let mut eager = Duration::ZERO;
        // The first run loads the kernel.
        for _ in 0..2 {
            let start = Instant::now();
            (way.launch)()?;
            self.stream.synchronize()?;
            eager = start.elapsed();
        }
        if eager > SLOW {
            return Ok(eager.as_secs_f64());
        }
        let mut stopwatch = Stopwatch::new(self.stream, LAUNCHES, |_| (way.launch)())?;
        let mut least = f64::INFINITY;
        for _ in 0..SAMPLES {
            least = least.min(stopwatch.device_seconds()?);
        }
        Ok(least)
    }
}

/// One algorithm or setting of a baseline.
pub(crate) struct Way<'a> {
    pub detail: String,
    /// It owns or borrows all that it reads.
    pub launch: Box<dyn Fn() -> Result<()> + 'a>,
}

/// A baseline that is ready to run.
pub struct Prepared<'a> {
    way: Way<'a>,
    c: Tensor,
    gpu: &'a Gpu,
}

impl Prepared<'_> {
    /// What it chose, for the report.
    pub fn detail(&self) -> &str {
        &self.way.detail
    }

    /// Where its result goes.
    pub fn output(&self) -> &Tensor {
        &self.c
    }

    /// Queues the product.
    pub fn run(&self) -> Result<()> {
        let _bound = self.gpu.bind()?;
        (self.way.launch)()
    }

    /// The elements at some row-major places of the result, once the queued work is done.
    pub fn sample(&self, places: &[usize]) -> Result<Vec<f32>> {
        let _bound = self.gpu.bind()?;
        self.c.device().synchronize()?;
        let size = self.c.dtype().size();
        let count: usize = self.c.shape().iter().product();
        let mut bytes = vec![0_u8; places.len() * size];
        for (&place, element) in places.iter().zip(bytes.chunks_mut(size)) {
            ensure!(place < count, "the result has no element {place}");
            let address = self.c.view().as_ptr() as u64 + (place * size) as u64;
            // SAFETY: the element lies inside `c`, whose context is current.
            unsafe { cudarc::driver::result::memcpy_dtoh_sync(element, address) }?;
        }
        Ok(Tensor::from_bytes(&flashcore_runtime::Device::cpu(), self.c.dtype(), &bytes, &[places.len()])?.to_f32()?)
    }
}
