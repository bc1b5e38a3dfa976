//! Gets and frees one GPU's memory, in the order of its streams.
//!
//! All memory comes from a pool of the driver's, and goes back to it behind the work of every stream that may use it.
//! A tensor's goes back on the default stream, where the next one can reuse it at once. A plan's goes back on a stream
//! that runs nothing else, so that no framework's streams are ever made to wait for each other.
//!
//! Nothing here waits for the context while a graph may be under capture, since that spoils the capture.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUresult};

use super::context::Context;
use super::driver::{driver, log_failed_release, raw_driver, status};
use super::streams::RawStream;
use crate::{Error, Result};

/// The freed memory that the pool keeps. The driver takes longer to map memory than a short kernel takes to run.
const KEPT_BYTES: u64 = 256 << 20;

static RELEASE_CACHED: OnceLock<fn()> = OnceLock::new();

/// Names the function by which a framework gives its cached memory back to the driver, for when a GPU has no other.
pub fn on_out_of_memory(release_cached: fn()) {
    RELEASE_CACHED.get_or_init(|| release_cached);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Tensor,
    Plan,
}

/// Memory that was got here.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: u64,
    owner: Owner,
}

pub(super) struct Memory {
    context: Context,
    /// Some virtual GPUs have no pools.
    pool: Option<usize>,
    /// For work that the host waits for at once. Users' kernels are never in its way.
    pub transfers: RawStream,
    /// Where plans' memory is freed.
    frees: RawStream,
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
    tensors: usize,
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
}

impl Memory {
    pub fn new(context: Context, device: sys::CUdevice, has_pools: bool) -> Result<Self> {
        let _bound = context.bind_beside_captures()?;
        let pool = if has_pools { Some(create_pool(device)?) } else { None };
        Ok(Self {
            context,
            pool,
            transfers: RawStream::create()?,
            frees: RawStream::create()?,
            state: Mutex::default(),
            capture_gate: RwLock::default(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A block for work that follows what `stream` holds now.
    pub fn allocate(&self, owner: Owner, stream: RawStream, bytes: usize) -> Result<Block> {
        let _bound = self.context.bind_beside_captures()?;
        let address = self.with_room(|| self.try_allocate(stream, bytes))?;
        self.lock().tensors += usize::from(owner == Owner::Tensor);
        Ok(Block { address, owner })
    }

    /// If `attempt` finds no memory, releases all that is only cached, and calls it again.
    pub fn with_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.is_out_of_gpu_memory() => {
                let _bound = self.context.bind_beside_captures()?;
                if let Some(release_cached) = RELEASE_CACHED.get() {
                    release_cached();
                }
                self.wait_for_work()?;
                if let Some(pool) = self.pool {
                    // SAFETY: the pool lasts for good.
                    unsafe { driver!(cuMemPoolTrimTo(pool as sys::CUmemoryPool, 0)) }?;
                }
                attempt()
            }
            outcome => outcome,
        }
    }

    fn try_allocate(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        // The driver refuses a size of zero.
        let size = bytes.max(1);
        let mut address = 0;
        // SAFETY: the context is current, the pool and the stream are alive, and `address` is writable.
        let outcome = unsafe {
            match self.pool {
                Some(pool) => raw_driver!(cuMemAllocFromPoolAsync(&mut address, size, pool as _, stream.as_sys())),
                None => raw_driver!(cuMemAlloc_v2(&mut address, size)),
            }
        };
        if outcome == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::out_of_gpu_memory(bytes));
        }
        status("cuMemAlloc", outcome).map(|()| address)
    }

    /// The stream on which memory of this owner is freed.
    fn freeing_stream(&self, owner: Owner) -> RawStream {
        match owner {
            Owner::Tensor => RawStream::DEFAULT,
            Owner::Plan => self.frees,
        }
    }

    fn free_dropped(&self, state: &mut State) -> Result<()> {
        if state.dropped.is_empty() || !state.unfollowed.is_empty() || state.any_stream_is_captured()? {
            return Ok(());
        }
        for owner in [Owner::Tensor, Owner::Plan] {
            let freeing = self.freeing_stream(owner);
            if state.dropped.iter().all(|block| block.owner != owner) {
                continue;
            }
            for &stream in [RawStream::DEFAULT].iter().chain(&state.streams).filter(|&&stream| stream != freeing) {
                freeing.follow(stream)?;
            }
            // `cuMemFree` need not wait for queued work.
            if self.pool.is_none() {
                freeing.synchronize()?;
            }
        }
        while let Some(Block { address, owner }) = state.dropped.pop() {
            state.tensors -= usize::from(owner == Owner::Tensor);
            // SAFETY: the block is not used again, and all work that may use it comes before the free.
            unsafe {
                match self.pool {
                    Some(_) => driver!(cuMemFreeAsync(address, self.freeing_stream(owner).as_sys())),
                    None => driver!(cuMemFree_v2(address)),
                }
            }?;
        }
        Ok(())
    }

    /// Frees `block` behind all work that is queued, or at a later call if a graph is being captured.
    pub fn release(&self, block: Block) {
        let mut state = self.lock();
        state.dropped.push(block);
        log_failed_release(self.context.bind_beside_captures().and_then(|_bound| self.free_dropped(&mut state)));
    }

    /// From now on, memory is freed behind this stream's work too.
    pub fn watch(&self, stream: RawStream) {
        if !stream.is_built_in() {
            self.lock().streams.push(stream);
        }
    }

    /// Ends one [`Self::watch`]. The stream may then be destroyed, so the streams that free memory follow its work now.
    pub fn unwatch(&self, stream: RawStream, uses_plan_memory: bool) -> Result<()> {
        let mut state = self.lock();
        let Some(place) = state.streams.iter().position(|&watched| watched == stream) else { return Ok(()) };
        state.streams.swap_remove(place);
        let may_use_memory = state.tensors > 0 || uses_plan_memory;
        if !may_use_memory && state.dropped.is_empty() && state.unfollowed.is_empty() {
            return Ok(());
        }
        let _bound = self.context.bind_beside_captures()?;
        let was_unfollowed = state.unfollowed.contains(&stream);
        // This may be the last sight of a stream that is being captured.
        if stream.is_caught_in_capture()? || RawStream::DEFAULT.is_caught_in_capture()? {
            if may_use_memory && !was_unfollowed {
                state.unfollowed.push(stream);
            }
            return Ok(());
        }
        if state.tensors > 0 {
            RawStream::DEFAULT.follow(stream)?;
        } else if uses_plan_memory || was_unfollowed {
            self.frees.follow(stream)?;
        }
        state.unfollowed.retain(|&other| other != stream);
        self.free_dropped(&mut state)
    }

    /// Whether a stream in use is being captured.
    pub fn sees_capture(&self) -> Result<bool> {
        let _bound = self.context.bind_beside_captures()?;
        self.lock().any_stream_is_captured()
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
        self.free_dropped(&mut state)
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
