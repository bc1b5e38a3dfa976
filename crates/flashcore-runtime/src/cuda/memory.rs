//! Gets and frees one GPU's memory, in the order of its streams.
//!
//! Nothing here waits for the context while a graph may be under capture, since that spoils the capture. Tensors come
//! from a pool of the driver's, and go back to it on the default stream, behind the work of every stream in use. What a
//! plan owns may also have been used on streams that are gone, so it is freed by `cuMemFree`, which waits for them.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUresult};

use super::context::Context;
use super::driver::{driver, log_failed_release, status};
use super::streams::RawStream;
use crate::{Error, Result};

/// The freed memory that the pool keeps. The driver takes longer to map memory than a short kernel takes to run.
const KEPT_BYTES: u64 = 256 << 20;

/// Memory that was got here.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: u64,
    is_pooled: bool,
}

pub(super) struct Memory {
    context: Context,
    /// Some virtual GPUs have no pools.
    pool: Option<usize>,
    /// For work that the host waits for at once. Users' kernels are never in its way.
    pub transfers: RawStream,
    state: Mutex<State>,
    /// Shared by waits for the context, and taken alone to start a capture.
    capture_gate: RwLock<()>,
}

#[derive(Default)]
struct State {
    /// The streams that a `Stream` stands for, but for the built-in ones. A handle may be here several times.
    streams: Vec<RawStream>,
    /// Streams that were let go during a capture, so that their earlier work could not be followed.
    unfollowed: Vec<RawStream>,
    pooled_blocks: usize,
    /// Blocks that were dropped during a capture.
    dropped: Vec<Block>,
}

impl State {
    fn any_stream_is_captured(&self) -> Result<bool> {
        for stream in [RawStream::DEFAULT].iter().chain(&self.streams) {
            if stream.is_caught_in_capture()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn free_dropped(&mut self) -> Result<()> {
        if self.dropped.is_empty() || !self.unfollowed.is_empty() || self.any_stream_is_captured()? {
            return Ok(());
        }
        if self.dropped.iter().any(|block| block.is_pooled) {
            for &stream in &self.streams {
                RawStream::DEFAULT.follow(stream)?;
            }
        }
        while let Some(block) = self.dropped.pop() {
            if block.is_pooled {
                self.pooled_blocks -= 1;
                // SAFETY: the block is not used again, and the default stream follows all work that may use it.
                unsafe { driver!(cuMemFreeAsync(block.address, null_mut())) }?;
            } else {
                // SAFETY: the block is not used again, and the call waits for queued work.
                unsafe { driver!(cuMemFree_v2(block.address)) }?;
            }
        }
        Ok(())
    }
}

impl Memory {
    pub fn new(context: Context, device: sys::CUdevice, has_pools: bool) -> Result<Self> {
        let _bound = context.bind_beside_captures()?;
        let pool = if has_pools { Some(create_pool(device)?) } else { None };
        Ok(Self {
            context,
            pool,
            transfers: RawStream::create()?,
            state: Mutex::default(),
            capture_gate: RwLock::default(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A block from the pool for work on `stream`, or one of its own for work anywhere.
    pub fn allocate(&self, bytes: usize, stream: Option<RawStream>) -> Result<Block> {
        let _bound = self.context.bind_beside_captures()?;
        match self.try_allocate(bytes, stream) {
            Err(Error::OutOfMemory { .. }) => {
                self.wait_for_work()?;
                if let Some(pool) = self.pool {
                    // SAFETY: the pool lasts for good.
                    unsafe { driver!(cuMemPoolTrimTo(pool as sys::CUmemoryPool, 0)) }?;
                }
                self.try_allocate(bytes, stream)
            }
            outcome => outcome,
        }
    }

    fn try_allocate(&self, bytes: usize, stream: Option<RawStream>) -> Result<Block> {
        // The driver refuses a size of zero.
        let size = bytes.max(1);
        let pooled = self.pool.zip(stream);
        let mut address = 0;
        // SAFETY: the context is current, the pool and the stream are alive, and `address` is writable.
        let outcome = unsafe {
            match pooled {
                Some((pool, stream)) => sys::cuMemAllocFromPoolAsync(&mut address, size, pool as _, stream.as_sys()),
                None => sys::cuMemAlloc_v2(&mut address, size),
            }
        };
        if outcome == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { bytes: bytes as u128, place: "GPU" });
        }
        status("cuMemAlloc", outcome)?;
        self.lock().pooled_blocks += usize::from(pooled.is_some());
        Ok(Block { address, is_pooled: pooled.is_some() })
    }

    /// Frees `block` behind all work that is queued, or at a later call if a graph is being captured.
    pub fn release(&self, block: Block) {
        let mut state = self.lock();
        state.dropped.push(block);
        log_failed_release(self.context.bind_beside_captures().and_then(|_bound| state.free_dropped()));
    }

    /// From now on, memory is freed behind this stream's work too.
    pub fn watch(&self, stream: RawStream) {
        if !stream.is_built_in() {
            self.lock().streams.push(stream);
        }
    }

    /// Ends one [`Self::watch`]. The stream may then be destroyed, so the default stream follows its work now.
    pub fn unwatch(&self, stream: RawStream) -> Result<()> {
        let mut state = self.lock();
        let Some(place) = state.streams.iter().position(|&watched| watched == stream) else { return Ok(()) };
        state.streams.swap_remove(place);
        if state.pooled_blocks == 0 && state.dropped.is_empty() {
            return Ok(());
        }
        let _bound = self.context.bind_beside_captures()?;
        state.unfollowed.retain(|&other| other != stream);
        if state.pooled_blocks > 0 {
            if stream.is_caught_in_capture()? || RawStream::DEFAULT.is_caught_in_capture()? {
                state.unfollowed.push(stream);
            } else {
                RawStream::DEFAULT.follow(stream)?;
            }
        }
        // This may be the last sight of a stream that is being captured.
        if stream.is_caught_in_capture()? { Ok(()) } else { state.free_dropped() }
    }

    /// Waits for all work on the GPU. If a stream in use is being captured, it waits for each of the others instead.
    pub fn wait_for_work(&self) -> Result<()> {
        let _bound = self.context.bind_beside_captures()?;
        let _no_new_capture = self.capture_gate.read().unwrap_or_else(PoisonError::into_inner);
        let state = self.lock();
        if state.any_stream_is_captured()? {
            for stream in [RawStream::DEFAULT].iter().chain(&state.streams) {
                if !stream.is_caught_in_capture()? {
                    stream.synchronize()?;
                }
            }
            return Ok(());
        }
        let unfollowed = state.unfollowed.clone();
        // Other threads go on making and dropping tensors meanwhile.
        drop(state);
        // SAFETY: the context is current.
        unsafe { driver!(cuCtxSynchronize()) }?;
        let mut state = self.lock();
        state.unfollowed.retain(|stream| !unfollowed.contains(stream));
        state.free_dropped()
    }

    /// Calls `begin`, which starts a capture, at a time when no other thread is about to follow or wait for a stream.
    pub fn between_releases<T>(&self, begin: impl FnOnce() -> T) -> T {
        let _no_wait = self.capture_gate.write().unwrap_or_else(PoisonError::into_inner);
        let _no_release = self.lock();
        begin()
    }
}

fn create_pool(device: sys::CUdevice) -> Result<usize> {
    const PINNED: i32 = 1;
    const ON_DEVICE: i32 = 1;
    // `CUmemPoolProps`, whose fields have other names in each version of cudarc's bindings.
    #[repr(C)]
    struct Properties {
        allocation_type: i32,
        handle_types: i32,
        location: [i32; 2],
        unused: [u64; 9],
    }
    const { assert!(size_of::<Properties>() == size_of::<sys::CUmemPoolProps>()) };
    let properties =
        Properties { allocation_type: PINNED, handle_types: 0, location: [ON_DEVICE, device], unused: [0; 9] };
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut kept_bytes = KEPT_BYTES;
    let mut pool = null_mut();
    // SAFETY: the properties have the driver's layout, and this attribute is a u64.
    unsafe {
        driver!(cuMemPoolCreate(&mut pool, std::ptr::from_ref(&properties).cast()))?;
        driver!(cuMemPoolSetAttribute(pool, threshold, std::ptr::from_mut(&mut kept_bytes).cast()))?;
    }
    Ok(pool as usize)
}
