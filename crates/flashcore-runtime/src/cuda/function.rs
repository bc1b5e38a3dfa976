//! Loading and launching kernels.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::{Gpu, driver, status};
use crate::compile::{Binary, Source, compile};
use crate::{Result, Stream};

/// A loaded kernel, which takes one struct as its argument.
#[derive(Clone)]
pub struct Function {
    gpu: Arc<Gpu>,
    handle: usize,
    threads: u32,
    shared_bytes: u32,
    starts_early: bool,
}

impl Function {
    pub(super) fn load(gpu: &Arc<Gpu>, source: &Source) -> Result<Self> {
        let kernels = || gpu.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        // The lock is not held while compiling, so that different kernels compile in parallel.
        let loaded = kernels().get(source).copied();
        let handle = match loaded {
            Some(handle) => handle,
            None => {
                let binary = compile(source, gpu.specs.target)?;
                // SAFETY: the binary is NVRTC's, or a copy of it that matches its hash.
                let function =
                    unsafe { Self::from_binary(gpu, &binary, source.entry(), source.threads, source.shared_bytes) }?;
                *kernels().entry(source.clone()).or_insert(function.handle)
            }
        };
        Ok(Self {
            gpu: gpu.clone(),
            handle,
            threads: source.threads,
            shared_bytes: source.shared_bytes,
            starts_early: source.starts_early(),
        })
    }

    /// The GPU that it is loaded on.
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Queues `blocks` blocks.
    ///
    /// # Safety
    /// `P` has the layout of the kernel's parameter, all that `params` addresses is valid for the kernel until it
    /// has run, and `stream` belongs to this GPU.
    #[inline]
    pub unsafe fn launch<P>(&self, stream: &Stream, blocks: usize, params: &P) -> Result<()> {
        // Too many blocks become a count that the driver refuses.
        let grid = [u32::try_from(blocks).unwrap_or(u32::MAX), 1, 1];
        // SAFETY: the caller's promise.
        unsafe { self.launch_grid(stream, grid, params) }
    }

    /// Queues a grid of three axes.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    #[inline]
    pub unsafe fn launch_grid<P>(&self, stream: &Stream, [x, y, z]: [u32; 3], params: &P) -> Result<()> {
        let mut arguments = [std::ptr::from_ref(params).cast_mut().cast::<c_void>()];
        let (function, stream, shared) = (self.handle as sys::CUfunction, stream.as_raw().cast(), self.shared_bytes);
        // SAFETY: the caller's promise; the driver copies the argument before it returns.
        let mut launch = || unsafe {
            if self.starts_early {
                let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
                early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                early.value.programmaticStreamSerializationAllowed = 1;
                let config = sys::CUlaunchConfig {
                    gridDimX: x,
                    gridDimY: y,
                    gridDimZ: z,
                    blockDimX: self.threads,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: shared,
                    hStream: stream,
                    attrs: &mut early,
                    numAttrs: 1,
                };
                return sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut());
            }
            sys::cuLaunchKernel(
                function,
                x,
                y,
                z,
                self.threads,
                1,
                1,
                shared,
                stream,
                arguments.as_mut_ptr(),
                null_mut(),
            )
        };
        // The context is nearly always current already, and the driver says so if it is not.
        let outcome = match launch() {
            CUresult::CUDA_ERROR_INVALID_CONTEXT | CUresult::CUDA_ERROR_INVALID_HANDLE => {
                self.gpu.bind().map(|_bound| launch())?
            }
            outcome => outcome,
        };
        status("cuLaunchKernel", outcome)
    }

    /// Loads a kernel that was compiled elsewhere.
    ///
    /// # Safety
    /// `binary` is a compiler's output.
    pub unsafe fn from_binary(
        gpu: &Arc<Gpu>,
        binary: &Binary,
        entry: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Self> {
        let (_bound, mut module, mut function) = (gpu.bind()?, null_mut(), null_mut());
        let shared_limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller's promise; the PTX ends with a zero, and the results are written to locals.
        unsafe {
            // A driver that cannot run the machine code may still compile the PTX.
            driver!(cuModuleLoadData(&mut module, binary.cubin.as_ptr().cast()))
                .or_else(|_| driver!(cuModuleLoadData(&mut module, format!("{}\0", binary.ptx).as_ptr().cast())))?;
            driver!(cuModuleGetFunction(&mut function, module, format!("{entry}\0").as_ptr().cast()))?;
            driver!(cuFuncSetAttribute(function, shared_limit, shared_bytes as i32))?;
        }
        Ok(Self { gpu: gpu.clone(), handle: function as usize, threads, shared_bytes, starts_early: false })
    }
}
