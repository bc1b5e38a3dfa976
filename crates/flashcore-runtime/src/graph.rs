//! Work that is captured once and replayed at the cost of one launch.

use crate::check::invalid;
use crate::cuda::{Executable, Recording};
use crate::{Device, Error, Mistake, Result, Stream};

/// A CUDA graph of runs and copies. It keeps alive the plans and the [`Tensor`](crate::Tensor)s that they use, so those
/// may be rewritten, read or dropped between launches. Each launch sees their values of that moment.
///
/// ```
/// # use flashcore_runtime::{Device, Graph, Tensor};
/// let device = Device::best()?;
/// let stream = device.new_stream()?;
/// let mut from = Tensor::from_slice(&device, &[1, 2], &[2])?;
/// let mut to = Tensor::from_slice(&device, &[0, 0], &[2])?;
/// if device.is_cuda() {
///     let graph = Graph::capture(&stream, || stream.copy(&from, &mut to))?;
///     from.write(&stream, &[3, 4])?;
///     graph.launch(&stream)?;
///     assert_eq!(to.to_vec::<i32>()?, [3, 4]);
/// }
/// # Ok::<(), flashcore_runtime::Error>(())
/// ```
pub struct Graph {
    device: Device,
    executable: Executable,
}

impl Graph {
    /// Captures what `work` queues on `stream`, and runs none of it. The stream is a GPU's, and not the default one.
    pub fn capture<E: From<Error>>(stream: &Stream, work: impl FnOnce() -> Result<(), E>) -> Result<Self, E> {
        let gpu = stream.expect_gpu()?;
        if stream.as_raw().is_null() {
            return Err(invalid(Mistake::Value, "stream", "one from `new_stream`", "the default stream").into());
        }
        let recording = Recording::begin(gpu, stream.raw())?;
        work()?;
        Ok(Self { device: stream.device().clone(), executable: recording.finish()? })
    }

    /// Queues the captured work on any stream of its GPU.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        stream.expect_device(&self.device)?;
        stream.expect_no_fault()?;
        self.executable.launch(stream.raw())
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Graph(on {})", self.device)
    }
}
