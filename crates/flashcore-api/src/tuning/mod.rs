//! Finds the fastest kernel by measuring, and remembers it.

mod measure;
mod report;
mod search;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flashcore_runtime::check::invalid;
use flashcore_runtime::{Candidate, Device, Hardware, Mistake, PORTABLE, Result, Scope, Tunable};
pub(crate) use measure::compile_all;
pub use report::{Trial, TuningReport};

use self::measure::Measurements;
use self::search::{Budget, Winner, search};
use crate::table::{self, Key};

/// The settings of a search for the fastest kernel: see [`Attention::tune`](crate::Attention::tune) and
/// [`Matmul::tune`](crate::Matmul::tune).
///
/// The cost model ranks all configurations, the top eight are timed, and an evolutionary search goes on from the best.
/// One that disagrees with the portable kernel cannot win, nor one whose lead is within the noise.
///
/// ```
/// use std::time::Duration;
///
/// use flashcore_api::{Attention, DType, Device, Tensor, Tuner};
///
/// let device = Device::cpu();
/// let x = Tensor::zeros(&device, DType::F32, &[1, 3, 24, 40])?;
/// let tuner = Tuner::within(Duration::from_millis(20)).on_trial(|trial| println!("{trial}"));
/// let report = Attention::new().tune(&device, (&x, &x, &x), tuner)?;
/// assert!(report.speedup >= 1.0 && !report.trials.is_empty());
/// # Ok::<(), flashcore_api::Error>(())
/// ```
#[must_use]
pub struct Tuner<'a> {
    budget: Duration,
    progress: Box<dyn FnMut(&Trial) + 'a>,
}

impl<'a> Tuner<'a> {
    /// A search that starts no step which it expects to end after `budget`. The cost model's choice is always tried.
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

    pub(crate) fn tune<O: Tunable>(mut self, device: &Device, call: &O::Call<'_>) -> Result<TuningReport> {
        let start = Instant::now();
        let Some(key) = Key::of(device, O::of(call))? else {
            return Err(invalid(Mistake::Value, "batch_invariant", "off, since a tuning depends on the sizes", "on"));
        };
        if device.is_emulated() {
            return Err(invalid(
                Mistake::Value,
                "device",
                "a real one to tune on",
                "the emulator, which gives no times",
            ));
        }
        let mut candidates = O::of(call).ranked(Hardware::of(device), Scope::All)?;
        let portable = candidates.pop().expect("the portable kernel is always there, and last");
        Candidate::keep_tunable(&mut candidates);
        let names: Vec<String> = candidates.iter().map(|candidate| candidate.name.clone()).collect();
        let mut measurements = Measurements::<O>::new(device, call, candidates, portable)?;

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let budget = Budget { seconds: self.budget.as_secs_f64(), clock: || start.elapsed().as_secs_f64(), cores };
        let mut trials = Vec::new();
        let winner = search(&names, &mut measurements, budget, &mut |trial| {
            tracing::info!(kernel = trial.kernel, outcome = ?trial.outcome, "tried a kernel");
            (self.progress)(&trial);
            trials.push(trial);
        })?;
        let entry = match (winner, trials.first()) {
            (Some(Winner { at, speedup }), _) => table::Entry { kernel: names[at].clone(), speedup },
            (None, None) => table::Entry { kernel: PORTABLE.into(), speedup: 1.0 },
            // Saving the portable kernel would hide the fault, and slow every later run.
            (None, Some(first)) => {
                let got = format!("{} that fail, such as {first}", trials.len());
                return Err(invalid(Mistake::Value, "kernel", "a tuned one that works on these inputs", got));
            }
        };
        let unsaved = table::record(key, entry.clone()).err().map(|error| error.to_string());
        if let Some(error) = &unsaved {
            tracing::warn!(error, "could not save a tuning");
        }
        Ok(TuningReport { kernel: entry.kernel, speedup: entry.speedup, trials, unsaved })
    }
}

impl std::fmt::Debug for Tuner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Tuner(within {:?})", self.budget)
    }
}
