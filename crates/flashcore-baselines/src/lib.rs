//! cuBLASLt, cuSPARSE and CUTLASS behind one interface. Each is loaded at run time, and does all its set-up, with the
//! choice of its fastest algorithm, before it is timed.

mod cublaslt;
mod cusparse;
pub mod cutlass;
pub mod formats;

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flashcore_runtime::cuda::Gpu;
use flashcore_runtime::timing::Stopwatch;
use flashcore_runtime::{Backend, DType, Stream, Tensor};
use flashcore_sparse::BsrMatrix;

/// `c = a · b`, with a row-major `b` of f16 or bf16 and an f32 result.
pub struct Gemm<'a> {
    /// Where it runs.
    pub stream: &'a Stream,
    /// A dense baseline multiplies all of it, zeros too.
    pub a: &'a BsrMatrix,
    /// On the stream's GPU.
    pub b: &'a Tensor,
}

/// A baseline that is ready to run.
pub struct Prepared<'a> {
    /// What it chose, for the report.
    pub detail: String,
    /// Its result.
    pub c: Tensor,
    launch: Box<dyn Fn() -> Result<()> + 'a>,
}

impl Prepared<'_> {
    /// Queues the product.
    pub fn run(&self) -> Result<()> {
        (self.launch)()
    }
}

/// Sets a baseline up, or says why it cannot run.
pub type Prepare = for<'a> fn(&Gemm<'a>) -> Result<Prepared<'a>>;

/// Every baseline, by name.
pub const BASELINES: [(&str, Prepare); 7] = [
    ("cuBLASLt dense", cublaslt::prepare),
    ("CUTLASS dense, example 48's tile", |gemm| cutlass::prepare(gemm, "sm90_example")),
    ("CUTLASS dense, tuned tile", |gemm| cutlass::prepare(gemm, "sm90_tuned")),
    ("CUTLASS dense, Ampere", |gemm| cutlass::prepare(gemm, "sm80")),
    ("cuSPARSE Blocked-ELL", cusparse::blocked_ell),
    ("cuSPARSE BSR", cusparse::bsr),
    ("cuSPARSE CSR", cusparse::csr),
];

/// The name and version of each NVIDIA library that loads.
pub fn versions() -> Vec<(&'static str, String)> {
    [("cuBLASLt", cublaslt::version()), ("cuSPARSE", cusparse::version())]
        .into_iter()
        .filter_map(|(name, version)| Some((name, version?)))
        .collect()
}

impl Gemm<'_> {
    fn gpu(&self) -> Result<&Arc<Gpu>> {
        let Backend::Cuda(gpu) = Backend::of(self.stream.device()) else { bail!("it needs a GPU") };
        ensure!(self.b.device() == self.stream.device(), "b is not on the stream's GPU");
        ensure!(matches!(self.b.shape(), &[rows, _] if rows == self.a.pattern().shape()[1]), "b does not match a");
        Ok(gpu)
    }

    /// NVIDIA's libraries need the whole driver, and ship no PTX that the emulator could run.
    fn real_gpu(&self) -> Result<&Arc<Gpu>> {
        Some(self.gpu()?).filter(|gpu| !gpu.is_emulated()).context("it does not run on the emulator")
    }

    /// M, N and K.
    fn sizes(&self) -> [usize; 3] {
        [self.a.pattern().shape()[0], self.b.shape()[1], self.b.shape()[0]]
    }

    fn upload(&self, values: impl Iterator<Item = f32>) -> Result<Tensor> {
        let values: Vec<f32> = values.collect();
        Ok(Tensor::from_f32(self.stream.device(), self.b.dtype(), &values, &[values.len()])?)
    }

    fn dense_a(&self) -> Result<Tensor> {
        self.upload(self.a.to_dense()?.into_iter().map(|value| value as f32))
    }

    fn new_c(&self) -> Result<Tensor> {
        Ok(Tensor::zeros(self.stream.device(), DType::F32, &self.sizes()[..2])?)
    }

    /// The fastest of some ways to run, among those that the library accepts.
    fn fastest<T>(&self, ways: impl IntoIterator<Item = Result<T>>, run: impl Fn(&T) -> Result<()>) -> Result<T> {
        let mut best = Err(anyhow::anyhow!("the library offers no algorithm"));
        for way in ways {
            let timed = way.and_then(|way| {
                let mut stopwatch = Stopwatch::new(self.stream, 1, |_| run(&way))?;
                let seconds = (0..5)
                    .try_fold(f64::INFINITY, |least, _| stopwatch.device_seconds().map(|time| time.min(least)))?;
                drop(stopwatch);
                Ok((way, seconds))
            });
            best = match (best, timed) {
                (Ok((_, least)), Ok((way, seconds))) if seconds < least => Ok((way, seconds)),
                (Ok(best), _) => Ok(best),
                (Err(_), timed) => timed,
            };
        }
        best.map(|(way, _)| way)
    }
}

fn pointer(tensor: &Tensor) -> *mut std::ffi::c_void {
    tensor.view().as_ptr().cast_mut()
}

/// A library's object, with the function that destroys it and the memory that it points to.
struct Owned<T: Copy, Status> {
    raw: T,
    destroy: unsafe fn(T) -> Status,
    _memory: Vec<Box<dyn Any>>,
}

impl<T, Status> Owned<*mut T, Status> {
    /// # Safety
    /// `create` writes an object that `destroy` destroys, or fails.
    unsafe fn new(
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        create(&mut raw).map(|()| Self { raw, destroy, _memory: Vec::new() })
    }

    fn keeping(mut self, memory: impl Any) -> Self {
        self._memory.push(Box::new(memory));
        self
    }
}

impl<T: Copy, Status> Drop for Owned<T, Status> {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`, and the object is not used again.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// Calls a function of the library that is in scope as `sys`. Both give 0 for success.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match sys::$function($($argument),*) {
            status if status as u32 == 0 => Ok(()),
            status => Err(anyhow::anyhow!("{} failed with {status:?}", stringify!($function))),
        }
    };
}

use call;
