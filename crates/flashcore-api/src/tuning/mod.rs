//! Finds the fastest kernel by measuring, and remembers it.

mod search;
pub(crate) mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flashcore_runtime::check::invalid;
use flashcore_runtime::timing::Stopwatch;
use flashcore_runtime::{Candidate, Mistake, Result, Scope, Stream};
pub(crate) use table::Key;

use self::search::{Bench, search};
use crate::dispatch::{Subject, compile_all};

/// Runs in a graph, for a GPU's time.
const LAUNCHES: usize = 4;

/// The settings of a search for the fastest kernel: see [`Attention::tune`](crate::Attention::tune) and
/// [`Matmul::tune`](crate::Matmul::tune).
///
/// The cost model ranks all configurations, the top eight are timed, and an evolutionary search goes on from the best.
/// One that disagrees with the portable kernel cannot win, nor one whose lead is within the noise.
#[must_use]
pub struct Tuner<'a> {
    budget: Duration,
    progress: Box<dyn FnMut(&Trial) + 'a>,
}

/// One configuration that the tuner has tried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// Its name.
    pub kernel: String,
    /// Its median time, or why it is out of the race.
    pub outcome: Result<Duration, String>,
}

/// What a search found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuningReport {
    /// The kernel that plans of this shape class now get.
    pub kernel: String,
    /// Its speed over that of the cost model's choice: 1 if they are the same.
    pub speedup: f64,
    /// All that was tried, in order.
    pub trials: Vec<Trial>,
    /// Why the result could not be saved, if so. It then holds for this process alone.
    pub unsaved: Option<String>,
}

impl std::fmt::Display for Trial {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.outcome {
            Ok(time) => write!(f, "{}: {time:.2?}", self.kernel),
            Err(reason) => write!(f, "{}: {reason}", self.kernel),
        }
    }
}

impl std::fmt::Display for TuningReport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{}, at {:.2} times the speed of the cost model's choice, of {} tried",
            self.kernel,
            self.speedup,
            self.trials.len()
        )?;
        self.unsaved.iter().try_for_each(|cause| write!(f, "; not saved: {cause}"))
    }
}

impl<'a> Tuner<'a> {
    /// A search that starts no new trial after `budget`. A final race between the best two comes on top.
    pub fn within(budget: Duration) -> Self {
        Self { budget, progress: Box::new(|_| {}) }
    }

    /// Calls `progress` after each trial.
    pub fn on_trial(self, progress: impl FnMut(&Trial) + 'a) -> Self {
        Self { progress: Box::new(progress), ..self }
    }

    /// Where this machine's tuning table is, and its number of entries.
    pub fn saved() -> Result<(PathBuf, usize)> {
        table::saved()
    }

    /// Writes this machine's tuning table to a file, for [`Self::import`] on another. Returns its number of entries.
    pub fn export(path: impl AsRef<Path>) -> Result<usize> {
        table::export(path.as_ref())
    }

    /// Adds an exported table's entries to this machine's. Returns their number.
    pub fn import(path: impl AsRef<Path>) -> Result<usize> {
        table::import(path.as_ref())
    }

    pub(crate) fn tune<S: Subject>(mut self, subject: &S) -> Result<TuningReport> {
        let refusal = |argument, expected, got| invalid(Mistake::Value, argument, expected, got);
        let key = subject
            .key()
            .ok_or_else(|| refusal("batch_invariant", "off, since a tuning depends on the sizes", "on"))?;
        if subject.device().is_emulated() {
            return Err(refusal("device", "a real one to tune on", "the emulator, which gives no times"));
        }
        let (start, stream, mut candidates) =
            (Instant::now(), subject.device().new_stream()?, subject.ranked(Scope::All)?);
        let portable = candidates.pop().expect("the portable kernel is always there, and last");
        Candidate::keep_tunable(&mut candidates);
        let names: Vec<String> = candidates.iter().map(|candidate| candidate.name.clone()).collect();
        let mut bench = Measurements {
            subject,
            stream,
            candidates: candidates.into_iter().map(Some).collect(),
            built: BTreeMap::new(),
            portable: None,
        };
        if subject.device().is_cuda() {
            let mut output = subject.new_output()?;
            // SAFETY: the kernel is one of the subject's, and the stream its device's.
            unsafe { subject.run(&*(portable.build)()?, &bench.stream, &mut output) }?;
            bench.portable = Some(output);
        }
        let mut trials = Vec::new();
        let found = search(
            &names,
            &mut bench,
            || start.elapsed() < self.budget,
            |trial| {
                tracing::info!(kernel = trial.kernel, outcome = ?trial.outcome, "tried a kernel");
                (self.progress)(&trial);
                trials.push(trial);
            },
        );
        let (kernel, speedup) =
            found.map_or((portable.name, 1.0), |(winner, speedup)| (names[winner].clone(), speedup));
        let unsaved =
            table::record(key, table::Entry { kernel: kernel.clone(), speedup }).err().map(|error| error.to_string());
        unsaved.iter().for_each(|error| tracing::warn!(error, "could not save a tuning"));
        Ok(TuningReport { kernel, speedup, trials, unsaved })
    }
}

impl std::fmt::Debug for Tuner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Tuner(within {:?})", self.budget)
    }
}

struct Measurements<'a, S: Subject> {
    subject: &'a S,
    stream: Stream,
    candidates: Vec<Option<Candidate<'a, S::Kernel>>>,
    /// Those that gave the right result.
    built: BTreeMap<usize, Box<S::Kernel>>,
    portable: Option<S::Output>,
}

impl<S: Subject> Measurements<'_, S> {
    fn try_admit(&mut self, at: usize) -> Result<bool> {
        let candidate = self.candidates[at].take().expect("the search tries each candidate once");
        let (kernel, mut output) = ((candidate.build)()?, self.subject.new_output()?);
        // SAFETY: the kernel is one of the subject's, and the stream its device's.
        unsafe { self.subject.run(&kernel, &self.stream, &mut output) }?;
        self.built.insert(at, kernel);
        self.subject.is_right(&output, self.portable.as_ref())
    }

    fn try_time(&self, at: usize, samples: usize) -> Result<Vec<f64>> {
        let mut output = self.subject.new_output()?;
        // SAFETY: as above.
        let run = |_| unsafe { self.subject.run(&self.built[&at], &self.stream, &mut output) };
        let mut stopwatch = Stopwatch::new(&self.stream, LAUNCHES, run)?;
        (0..samples).map(|_| stopwatch.device_seconds()).collect()
    }
}

impl<S: Subject> Bench for Measurements<'_, S> {
    fn prepare(&mut self, generation: &[usize]) {
        let sources =
            generation.iter().flat_map(|&at| &self.candidates[at]).flat_map(|candidate| candidate.sources.clone());
        // One that fails is tried again when it is admitted, which reports why.
        compile_all(self.subject.device(), sources).ok();
    }

    fn admit(&mut self, at: usize) -> Result<(), String> {
        let is_right = self.try_admit(at).map_err(|error| error.to_string())?;
        if is_right { Ok(()) } else { Err("it disagrees with the portable kernel".into()) }
    }

    fn time(&mut self, at: usize, samples: usize) -> Result<Vec<f64>, String> {
        self.try_time(at, samples).map_err(|error| error.to_string())
    }
}
