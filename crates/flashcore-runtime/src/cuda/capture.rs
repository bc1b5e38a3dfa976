//! Captures a stream's work in a graph, and keeps alive what a graph refers to by address.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::allocation::Allocation;
use super::driver::{Driver, driver, log_failed_release, status};
use super::gpu::Gpu;
use super::streams::RawStream;
use crate::Result;

type Kept = Arc<dyn Any + Send + Sync>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A capture that a stream is in, whoever began it.
pub struct Capture {
    /// No other capture of this process has this number.
    pub(super) id: u64,
    graph: sys::CUgraph,
}

/// What destroyed graphs had kept. The driver hands it back on a thread that may not call the driver.
static HANDED_BACK: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

fn drop_handed_back() {
    let handed_back = std::mem::take(&mut *lock(&HANDED_BACK));
    drop(handed_back);
}

/// # Safety
/// `kept` is the box that [`Capture::keep`] made, and this is the only call with it.
unsafe extern "C" fn hand_back(kept: *mut c_void) {
    // SAFETY: the caller's promise.
    let kept = unsafe { Box::from_raw(kept.cast::<Kept>()) };
    lock(&HANDED_BACK).push(*kept);
}

impl Capture {
    pub(crate) fn of(gpu: &Gpu, stream: RawStream) -> Result<Option<Self>> {
        // CUDA cannot capture the legacy default stream.
        if stream == RawStream::DEFAULT {
            return Ok(None);
        }
        let _bound = gpu.bind()?;
        let mut state = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = Self { id: 0, graph: null_mut() };
        let ask = Driver::get()?.capture_info;
        // SAFETY: the stream is alive, and each output is writable or, where that is allowed, null.
        let outcome =
            unsafe { ask(stream.as_sys(), &mut state, &mut capture.id, &mut capture.graph, null_mut(), null_mut()) };
        status("cuStreamGetCaptureInfo", outcome)?;
        Ok((state == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(capture))
    }

    /// Keeps `kept` alive until the graph and all its instances are destroyed and their last launch has ended.
    pub fn keep(&self, gpu: &Gpu, kept: Kept) -> Result<()> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE_REFERENCE: u32 = 1;
        drop_handed_back();
        let _bound = gpu.bind()?;
        let boxed = Box::into_raw(Box::new(kept)).cast();
        let mut object = null_mut();
        // SAFETY: the driver calls `hand_back` once, and the graph is alive while its capture goes on.
        unsafe {
            driver!(cuUserObjectCreate(&mut object, boxed, Some(hand_back), 1, NO_DESTRUCTOR_SYNC))?;
            driver!(cuGraphRetainUserObject(self.graph, object, 1, MOVE_REFERENCE))
        }
    }

    /// Whether FlashCore itself is capturing any stream. This asks the driver nothing.
    #[inline]
    pub fn any_is_ours() -> bool {
        OPEN_RECORDINGS.load(Ordering::Acquire) > 0
    }
}

/// The tensors' memory that calls have been given during each [`Recording`], by its stream and then its address.
static IN_USE: Mutex<BTreeMap<usize, BTreeMap<u64, Arc<Allocation>>>> = Mutex::new(BTreeMap::new());
static OPEN_RECORDINGS: AtomicUsize = AtomicUsize::new(0);

/// Every view that a call accepts comes by here. Its stream is not known, so every open recording keeps its memory.
#[inline]
pub(crate) fn note_use(allocation: &Arc<Allocation>) {
    if Capture::any_is_ours() {
        for used in lock(&IN_USE).values_mut() {
            used.insert(allocation.address(), allocation.clone());
        }
    }
}

/// A capture that FlashCore began. Dropping it abandons the capture.
pub(crate) struct Recording<'a> {
    gpu: &'a Arc<Gpu>,
    stream: RawStream,
    has_ended: bool,
}

impl<'a> Recording<'a> {
    pub fn begin(gpu: &'a Arc<Gpu>, stream: RawStream) -> Result<Self> {
        let _bound = gpu.bind()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        gpu.memory.between_releases(|| unsafe { driver!(cuStreamBeginCapture_v2(stream.as_sys(), mode)) })?;
        lock(&IN_USE).insert(stream.0, BTreeMap::new());
        OPEN_RECORDINGS.fetch_add(1, Ordering::AcqRel);
        Ok(Self { gpu, stream, has_ended: false })
    }

    pub fn finish(mut self) -> Result<Executable> {
        self.end()
    }

    fn end(&mut self) -> Result<Executable> {
        self.has_ended = true;
        OPEN_RECORDINGS.fetch_sub(1, Ordering::AcqRel);
        let used = lock(&IN_USE).remove(&self.stream.0).unwrap_or_default();
        let _bound = self.gpu.context.bind_beside_captures()?;
        let mut graph = null_mut();
        let mut instance = null_mut();
        // SAFETY: the stream is alive, the results go to locals, and an instance does not need its graph.
        unsafe {
            driver!(cuStreamEndCapture(self.stream.as_sys(), &mut graph))?;
            let instantiated = driver!(cuGraphInstantiateWithFlags(&mut instance, graph, 0));
            log_failed_release(driver!(cuGraphDestroy(graph)));
            instantiated?;
        }
        Ok(Executable { gpu: self.gpu.clone(), instance: Mutex::new(instance as usize), _used: used })
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            log_failed_release(self.end().map(drop));
        }
    }
}

/// A `CUgraphExec`, with the tensors' memory that it uses.
pub(crate) struct Executable {
    gpu: Arc<Gpu>,
    /// The driver lets only one thread at a time use a graph.
    instance: Mutex<usize>,
    _used: BTreeMap<u64, Arc<Allocation>>,
}

impl Executable {
    pub fn launch(&self, stream: RawStream) -> Result<()> {
        let _bound = self.gpu.bind()?;
        let instance = lock(&self.instance);
        // SAFETY: the instance and the stream are alive, and it keeps all memory of FlashCore's that it uses.
        unsafe { driver!(cuGraphLaunch(*instance as sys::CUgraphExec, stream.as_sys())) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let instance = *lock(&self.instance) as sys::CUgraphExec;
        // SAFETY: the instance is not used again. The driver lets its queued launches end.
        let destroy = |_bound| unsafe { driver!(cuGraphExecDestroy(instance)) };
        log_failed_release(self.gpu.context.bind_beside_captures().and_then(destroy));
        drop_handed_back();
    }
}
