//! The plans that were used last, found by the shapes and strides of their tensors.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::ThreadId;

use cudarc::driver::sys::{CUresult, CUstreamCaptureStatus, cuStreamIsCapturing};
use flashcore_api::{DType, Device, Result, Stream, View};

/// A plan on a GPU holds device memory, so only a few are kept.
const CAPACITY: usize = 32;
/// `CU_STREAM_PER_THREAD`: one handle that stands for another stream in each thread.
const PER_THREAD_STREAM: usize = 2;
/// Kernels are chosen by whether rows start at multiples of this many bytes.
const ALIGNMENT: usize = 16;

#[derive(PartialEq)]
struct Geometry {
    dtype: DType,
    rank: usize,
    axes: [(usize, usize); 4],
    misalignment: usize,
}

impl Geometry {
    fn of(view: &View) -> Self {
        let mut axes = view.shape().iter().copied().zip(view.strides().iter().copied());
        Self {
            dtype: view.dtype(),
            rank: view.shape().len(),
            axes: std::array::from_fn(|_| axes.next().unwrap_or_default()),
            misalignment: view.as_ptr().addr() % ALIGNMENT,
        }
    }
}

/// All that a plan depends on.
#[derive(PartialEq)]
pub(crate) struct Key<Settings> {
    settings: Settings,
    tensors: Vec<Option<Geometry>>,
    device: Device,
    /// A plan tells streams apart by their handles, so threads whose streams share one must not share its workspace.
    thread: Option<ThreadId>,
}

impl<Settings> Key<Settings> {
    pub fn new<'a>(
        stream: &Stream,
        settings: Settings,
        tensors: impl IntoIterator<Item = &'a Option<View<'a>>>,
    ) -> Self {
        Self {
            settings,
            tensors: tensors.into_iter().map(|view| view.as_ref().map(Geometry::of)).collect(),
            device: stream.device().clone(),
            thread: (stream.as_raw().addr() == PER_THREAD_STREAM).then(|| std::thread::current().id()),
        }
    }
}

struct Entry<Settings, Plan> {
    key: Key<Settings>,
    plan: Arc<Plan>,
}

/// The most recent plan is first.
pub(crate) struct Plans<Settings, Plan>(Mutex<Vec<Entry<Settings, Plan>>>);

impl<Settings: PartialEq, Plan> Plans<Settings, Plan> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The plan of `key`, to run on `stream`. `retire` has the last look at a plan that is dropped to make room.
    pub fn get(
        &self,
        stream: &Stream,
        key: Key<Settings>,
        make: impl FnOnce() -> Result<Plan>,
        retire: impl Fn(&Plan) -> Result<()>,
    ) -> Result<Arc<Plan>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match entries.iter().position(|entry| entry.key == key) {
            Some(at) => entries[..=at].rotate_right(1),
            None => entries.insert(0, Entry { key, plan: Arc::new(make()?) }),
        }
        let plan = entries[0].plan.clone();
        if is_capturing(stream) {
            // The graph holds the plan's device memory by address, and may be replayed at any later time.
            std::mem::forget(plan.clone());
        } else {
            let kept = entries.len().min(CAPACITY);
            entries.drain(kept..).try_for_each(|entry| retire(&entry.plan))?;
        }
        Ok(plan)
    }

    pub fn try_for_each(&self, visit: impl Fn(&Plan) -> Result<()>) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().try_for_each(|entry| visit(&entry.plan))
    }
}

fn is_capturing(stream: &Stream) -> bool {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // CUDA cannot capture the legacy default stream, and the CPU's streams are null too.
    !stream.as_raw().is_null()
        // SAFETY: a `Stream` of a GPU holds a live handle, so the driver is loaded; `status` is writable.
        && unsafe { cuStreamIsCapturing(stream.as_raw().cast(), &mut status) } == CUresult::CUDA_SUCCESS
        && status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_keeps_what_is_in_use() {
        let (plans, stream) = (Plans::new(), Device::cpu().default_stream());
        let key = |number| Key::new(&stream, number, &[]);
        plans.get(&stream, key(0), || Ok(0), |_| Ok(())).unwrap();
        for number in 1..3 * CAPACITY {
            assert_eq!(*plans.get(&stream, key(number), || Ok(number), |_| Ok(())).unwrap(), number);
            plans.get(&stream, key(0), || panic!("the plan in use was dropped"), |_| Ok(())).unwrap();
        }
        assert_eq!(plans.0.lock().unwrap().len(), CAPACITY);
    }
}
