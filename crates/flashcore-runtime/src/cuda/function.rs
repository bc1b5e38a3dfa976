//! Loading and launching kernels.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::driver::{driver, driver_version, raw_driver, status};
use super::gpu::{Gpu, Module};
use crate::compile::{Binary, Source, compile, recompile};
use crate::{Error, Result, Stream};

/// Before CUDA 12.3 a graph cannot hold a launch that starts early.
const FIRST_DRIVER_TO_START_EARLY: u32 = 12_030;

/// Each rule of a user's has kernels of its own. With this many loaded, those that no plan holds are unloaded.
const MOST_KERNELS: usize = 1024;

/// A loaded kernel, which takes one struct as its argument.
#[derive(Clone)]
pub struct Function {
    gpu: Arc<Gpu>,
    module: Arc<Module>,
    threads: u32,
    shared_bytes: u32,
    starts_early: bool,
}

impl Gpu {
    /// The kernel of `source`: from memory, a pack, the disk cache or NVRTC, in that order.
    pub fn function(self: &Arc<Self>, source: &Source) -> Result<Function> {
        let kernels = || self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        // The lock is not held while compiling, so that different kernels compile in parallel.
        let loaded = kernels().get(source).cloned();
        let module = match loaded {
            Some(module) => module,
            None => {
                self.unload_unused(MOST_KERNELS)?;
                let function = Function::load(self, source)?;
                kernels().entry(source.clone()).or_insert(function.module).clone()
            }
        };
        Ok(Function {
            gpu: self.clone(),
            module,
            threads: source.threads,
            shared_bytes: source.shared_bytes,
            starts_early: source.uses_pdl() && driver_version()? >= FIRST_DRIVER_TO_START_EARLY,
        })
    }

    /// If `limit` kernels are loaded, unloads those that no [`Function`] holds. That waits for their last launches.
    #[doc(hidden)]
    pub fn unload_unused(&self, limit: usize) -> Result<()> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        let is_unused = |module: &Arc<Module>| Arc::strong_count(module) == 1;
        if kernels.len() < limit || !kernels.values().any(is_unused) || self.memory.sees_capture()? {
            return Ok(());
        }
        let unused: Vec<_> = kernels.extract_if(|_, module| is_unused(module)).collect();
        drop(kernels);
        self.synchronize()?;
        let _bound = self.context.bind_beside_captures()?;
        for (_, module) in unused {
            // SAFETY: nothing else refers to the module, and its launches have ended.
            unsafe { driver!(cuModuleUnload(module.module as sys::CUmodule)) }?;
        }
        Ok(())
    }
}

impl Function {
    fn load(gpu: &Arc<Gpu>, source: &Source) -> Result<Self> {
        let load = |binary: Binary| {
            let function = gpu.memory.with_room(|| {
                // SAFETY: the binary is NVRTC's, or a copy of it that matches its hash.
                unsafe { Self::from_binary(gpu, &binary, source.entry(), source.threads, source.shared_bytes) }
            })?;
            function.expect_registers(source)?;
            Ok(function)
        };
        // A stored kernel may come from an NVRTC that is too new for this driver.
        load(compile(source, gpu.specs.target)?).or_else(|error: Error| {
            if error.is_out_of_gpu_memory() {
                return Err(error);
            }
            tracing::warn!(%error, kernel = source.entry(), "a compiled kernel does not load, so it is compiled again");
            load(recompile(source, gpu.specs.target)?)
        })
    }

    /// A kernel that moves registers between its warps would wait for ever if it were given fewer than it counts on.
    fn expect_registers(&self, source: &Source) -> Result<()> {
        let Some(needed) = source.needed_registers() else { return Ok(()) };
        let _bound = self.gpu.bind()?;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS;
        let mut given = 0;
        // SAFETY: the function is loaded, and `given` is writable.
        unsafe { driver!(cuFuncGetAttribute(&mut given, attribute, self.handle())) }?;
        // The hardware hands out registers eight at a time.
        if (given as usize).next_multiple_of(8) < needed {
            let log = format!("it has {given} registers for each thread, and its setmaxnreg counts on {needed}");
            return Err(Error::Compile { kernel: source.entry().into(), log });
        }
        Ok(())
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
        let _bound = gpu.context.bind_beside_captures()?;
        let shared_limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let mut module = null_mut();
        let mut function = null_mut();
        // SAFETY: the caller's promise; both texts end with a zero, and the results are written to locals.
        unsafe {
            // A driver that cannot run the machine code may still compile the PTX.
            if let Err(error) = driver!(cuModuleLoadData(&mut module, binary.cubin.as_ptr().cast())) {
                if error.is_out_of_gpu_memory() {
                    return Err(error);
                }
                tracing::debug!(%error, kernel = entry, "the machine code does not load, so the PTX is tried");
                driver!(cuModuleLoadData(&mut module, format!("{}\0", binary.ptx).as_ptr().cast()))?;
            }
            driver!(cuModuleGetFunction(&mut function, module, format!("{entry}\0").as_ptr().cast()))?;
            driver!(cuFuncSetAttribute(function, shared_limit, shared_bytes as i32))?;
        }
        let module = Arc::new(Module { module: module as usize, function: function as usize });
        Ok(Self { gpu: gpu.clone(), module, threads, shared_bytes, starts_early: false })
    }

    #[inline]
    fn handle(&self) -> sys::CUfunction {
        self.module.function as sys::CUfunction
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
    pub unsafe fn launch_grid<P>(&self, stream: &Stream, grid: [u32; 3], params: &P) -> Result<()> {
        let params = std::ptr::from_ref(params).cast();
        // SAFETY: the caller's promise.
        let mut outcome = unsafe { self.try_launch(stream, grid, params) };
        // The context is nearly always current already, and the driver says so if it is not.
        if matches!(outcome, CUresult::CUDA_ERROR_INVALID_CONTEXT | CUresult::CUDA_ERROR_INVALID_HANDLE) {
            let _bound = self.gpu.bind()?;
            // SAFETY: the caller's promise.
            outcome = unsafe { self.try_launch(stream, grid, params) };
        }
        status("cuLaunchKernel", outcome)
    }

    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn try_launch(&self, stream: &Stream, grid: [u32; 3], params: *const c_void) -> CUresult {
        // SAFETY: all zeros is the attribute that the driver ignores.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.raw().as_sys(),
            attrs: &mut early,
            numAttrs: self.starts_early.into(),
        };
        let mut arguments = [params.cast_mut()];
        // SAFETY: the caller's promise; the driver copies the argument before it returns.
        unsafe { raw_driver!(cuLaunchKernelEx(&config, self.handle(), arguments.as_mut_ptr(), null_mut())) }
    }
}
