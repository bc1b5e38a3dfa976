//! Loading and launching kernels.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute};

use super::{Gpu, driver};
use crate::compile::{Source, compile};
use crate::{Result, Stream};

/// A loaded kernel, which takes one struct as its argument.
#[derive(Clone)]
pub struct Function {
    gpu: Arc<Gpu>,
    handle: usize,
    threads: u32,
    shared_bytes: u32,
}

impl Function {
    pub(super) fn load(gpu: &Arc<Gpu>, source: &Source) -> Result<Self> {
        let kernels = || gpu.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        // The lock is not held while compiling, so that different kernels compile in parallel.
        let loaded = kernels().get(source).copied();
        let handle = match loaded {
            Some(handle) => handle,
            None => {
                let handle = load_module(gpu, source)?;
                *kernels().entry(source.clone()).or_insert(handle)
            }
        };
        Ok(Self { gpu: gpu.clone(), handle, threads: source.threads, shared_bytes: source.shared_bytes })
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
        let _bound = self.gpu.bind()?;
        let mut arguments = [std::ptr::from_ref(params).cast_mut().cast::<c_void>()];
        // Too many blocks become a count that the driver refuses.
        let blocks = u32::try_from(blocks).unwrap_or(u32::MAX);
        let (function, stream) = (self.handle as sys::CUfunction, stream.as_raw().cast());
        let Self { threads, shared_bytes, .. } = *self;
        // SAFETY: the caller's promise; the driver copies the argument before it returns.
        unsafe {
            driver!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}

fn load_module(gpu: &Gpu, source: &Source) -> Result<usize> {
    let binary = compile(source, gpu.specs.target)?;
    let (_bound, mut module, mut function) = (gpu.bind()?, null_mut(), null_mut());
    let shared_limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: the images are NVRTC's output, the PTX ends with a zero, and the results are written to locals.
    unsafe {
        // A driver that cannot run the machine code may still compile the PTX.
        driver!(cuModuleLoadData(&mut module, binary.cubin.as_ptr().cast()))
            .or_else(|_| driver!(cuModuleLoadData(&mut module, format!("{}\0", binary.ptx).as_ptr().cast())))?;
        driver!(cuModuleGetFunction(&mut function, module, format!("{}\0", source.entry()).as_ptr().cast()))?;
        driver!(cuFuncSetAttribute(function, shared_limit, source.shared_bytes as i32))?;
    }
    Ok(function as usize)
}
