//! Builds, checks and times the candidates of one call.

use std::collections::BTreeMap;

use flashcore_runtime::compare::tensors_agree;
use flashcore_runtime::compile::{Source, in_parallel};
use flashcore_runtime::timing::Stopwatch;
use flashcore_runtime::{Backend, Candidate, Device, Error, Kernel, Place, Result, Runner, Stream, Tensor, Tunable};

use super::search::{Bench, Failure};

/// Runs in a graph, for a GPU's time.
const LAUNCHES: usize = 4;

/// Compiles and loads kernels on all cores. Returns the first failure, once all have been tried.
pub(crate) fn compile_all(device: &Device, sources: impl IntoIterator<Item = Source>) -> Result<()> {
    let Backend::Cuda(gpu) = Backend::of(device) else { return Ok(()) };
    in_parallel(sources, |source| gpu.function(source).map(drop))
}

/// A call with outputs of the tuner's own, which all candidates take turns to write.
struct Rig<'a, 'call, O: Tunable> {
    call: &'a O::Call<'call>,
    stream: Stream,
    runner: Runner,
    outputs: Vec<Tensor>,
}

impl<O: Tunable> Rig<'_, '_, O> {
    /// Runs one of the call's kernels on cleared outputs, and waits for it.
    fn run_once(&mut self, kernel: &dyn Kernel<O>) -> Result<()> {
        for output in &mut self.outputs {
            output.clear(&self.stream)?;
        }
        let outputs = O::outputs_in(self.call, self.stream.device(), &mut self.outputs)?;
        // SAFETY: the kernel and the outputs are this call's, on the stream's device.
        unsafe { self.runner.run(kernel, &Place::on(&self.stream), self.call, &outputs) }?;
        self.stream.synchronize()?;
        self.runner.check::<O>()
    }

    fn time(&mut self, kernel: &dyn Kernel<O>, samples: usize) -> Result<Vec<f64>> {
        let outputs = O::outputs_in(self.call, self.stream.device(), &mut self.outputs)?;
        // SAFETY: as in `run_once`.
        let run = |_| unsafe { self.runner.run(kernel, &Place::on(&self.stream), self.call, &outputs) };
        let mut stopwatch = Stopwatch::new(&self.stream, LAUNCHES, run)?;
        (0..samples).map(|_| stopwatch.device_seconds()).collect()
    }
}

pub(super) struct Measurements<'a, 'call, O: Tunable> {
    rig: Rig<'a, 'call, O>,
    /// Each is taken when it is built.
    candidates: Vec<Option<Candidate<'a, O>>>,
    built: BTreeMap<usize, Box<dyn Kernel<O>>>,
    /// The portable kernel's outputs, on a GPU. The CPU's portable kernel is the reference, and too slow.
    wanted: Option<Vec<Tensor>>,
}

impl<'a, 'call, O: Tunable> Measurements<'a, 'call, O> {
    pub fn new(
        device: &Device,
        call: &'a O::Call<'call>,
        candidates: Vec<Candidate<'a, O>>,
        portable: Candidate<O>,
    ) -> Result<Self> {
        // The caller may still be writing the inputs, on any stream.
        device.synchronize()?;
        let outputs = O::zeroed_outputs(call, device)?;
        let mut rig = Rig { call, stream: device.new_stream()?, runner: Runner::default(), outputs };
        let mut wanted = None;
        if device.is_cuda() {
            let first = candidates.first().map(|first| first.sources.clone()).unwrap_or_default();
            // A candidate that does not compile says so when its turn comes.
            compile_all(device, [portable.sources.clone(), first].concat()).ok();
            rig.run_once(&*portable.build(device)?)?;
            wanted = Some(std::mem::replace(&mut rig.outputs, O::zeroed_outputs(call, device)?));
        }
        Ok(Self { rig, candidates: candidates.into_iter().map(Some).collect(), built: BTreeMap::new(), wanted })
    }

    fn gives_right_result(&mut self, at: usize) -> Result<bool> {
        let candidate = self.candidates[at].take().expect("the search tries each candidate once");
        let kernel = candidate.build(self.rig.stream.device())?;
        self.rig.run_once(&*kernel)?;
        self.built.insert(at, kernel);
        let Some(wanted) = &self.wanted else { return O::is_accurate(self.rig.call, &self.rig.outputs) };
        for (got, wanted) in self.rig.outputs.iter().zip(wanted) {
            if !tensors_agree(&self.rig.stream, got, wanted)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// After a kernel's fault a GPU refuses every call, and then nothing more can be learnt about the others.
    fn failure(&self, error: Error) -> Failure {
        match self.rig.stream.synchronize() {
            Ok(()) => Failure::Candidate(error.to_string()),
            Err(_) => Failure::Device(error),
        }
    }
}

impl<O: Tunable> Bench for Measurements<'_, '_, O> {
    fn compile(&mut self, batch: &[usize]) {
        let candidates = batch.iter().flat_map(|&at| &self.candidates[at]);
        let sources = candidates.flat_map(|candidate| candidate.sources.clone());
        // One that fails is tried again when it is admitted, which reports why.
        compile_all(self.rig.stream.device(), sources).ok();
    }

    fn admit(&mut self, at: usize) -> Result<(), Failure> {
        match self.gives_right_result(at) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Failure::Candidate("it disagrees with the portable kernel".into())),
            Err(error) => Err(self.failure(error)),
        }
    }

    fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, Failure> {
        let times = self.rig.time(&*self.built[&at], samples);
        times.map_err(|error| self.failure(error))
    }
}
