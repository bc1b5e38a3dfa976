//! Who runs, how results are judged, and whose turn it is.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use flashcore_api::Device;
use flashcore_runtime::Backend;
use tempfile::TempDir;

use super::programs;
use super::protocol::{Failure, FailureKind, Ready, Seconds};
use super::worker::Worker;
use crate::device::DeviceChoice;
use crate::operation::Sample;
use crate::results::{Contender, Machine, OURS, Race, Times};
use crate::roofline::{CpuProbe, Roofline};
use crate::suites::Entry;

/// Contenders take turns, so that a drifting clock slows all alike.
const ROUNDS: usize = 5;
/// What the latency grid gets on a GPU, for a P99 that means something, and the most that anything else gets.
const MOST_TRIALS: usize = 1000;
/// A peer may compute in a narrower type, so its error is only held to this share of the largest value.
const PEER_TOLERANCE: f64 = 0.03;
/// Each fault costs a new process. A peer with this many in a row sits the rest of its suite out.
const MOST_FAULTS: usize = 2;

/// Who races, and for how long.
#[derive(Clone, Debug, clap::Args)]
pub struct Rules {
    /// Race cuBLASLt, cuSPARSE, CUTLASS, PyTorch and the others too
    #[arg(long)]
    pub peers: bool,
    /// Leave out the peers whose names hold this text
    #[arg(long, value_name = "TEXT")]
    pub without: Vec<String>,
    /// Milliseconds of trials for each contender in each case
    #[arg(long, default_value = "400")]
    pub milliseconds: u32,
    /// Seconds after which a contender that has not answered counts as hung
    #[arg(long, default_value = "600", value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,
}

/// Runs races on one device.
pub struct Track {
    rules: Rules,
    is_gpu: bool,
    probe: Option<CpuProbe>,
    native: Worker,
    /// Or why there is none.
    python: Result<Worker, Failure>,
    /// The faults in a row, by suite and peer.
    faults: BTreeMap<(String, String), usize>,
    /// For the scripts, and for each case's files.
    folder: TempDir,
}

/// A contender in the current race.
struct Entrant {
    contender: Contender,
    is_timed: bool,
    has_faulted: bool,
    seconds: Seconds,
}

impl Entrant {
    fn new(name: &str, in_python: bool) -> Self {
        let contender = Contender { name: name.into(), in_python, ..Contender::default() };
        Self { contender, is_timed: false, has_faulted: false, seconds: Seconds::default() }
    }

    fn fail(&mut self, failure: Failure) {
        self.is_timed = false;
        self.has_faulted = failure.kind == FailureKind::Fault;
        self.contender.is_unavailable = failure.kind == FailureKind::Unavailable;
        self.contender.failure = Some(failure.reason);
    }

    /// The trials that it should have had after a round. Round 0 is one trial, which shows how many fit in `seconds`.
    fn trials_due(&self, round: usize, seconds: f64, fixed_trials: Option<usize>) -> usize {
        let Some(&first) = self.seconds.device.first() else { return 1 };
        // One that takes longer gets a single trial more, in the last round.
        let least = if first < seconds { ROUNDS } else { 2 };
        let trials = fixed_trials.unwrap_or(((seconds / first) as usize).clamp(least, MOST_TRIALS));
        1 + (trials - 1) * round / ROUNDS
    }
}

/// A result's largest error in the sample, if that is tolerable.
fn judge(sample: &[f32], exact: &Sample) -> Result<f64, Failure> {
    let largest = exact.values.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let errors = sample.iter().zip(&exact.values).map(|(&got, wanted)| (f64::from(got) - wanted).abs());
    let error = errors.fold(0.0, f64::max);
    if sample.len() != exact.values.len() || error > PEER_TOLERANCE * largest {
        return Err(Failure::wrong_result());
    }
    Ok(error)
}

impl Track {
    /// Starts the workers, and adds their libraries' versions to `machine`.
    pub fn new(device: &Device, rules: Rules, machine: &mut Machine) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        programs::write_scripts(folder.path())?;
        let choice = DeviceChoice::exactly(device);
        let worker =
            |command| Worker::new(command, choice.clone(), rules.peers, Duration::from_secs(rules.timeout.into()));

        let needs_libraries = rules.peers && device.is_cuda();
        let mut native = worker(programs::native(if needs_libraries { Some(folder.path()) } else { None })?);
        machine.versions.extend(native.start()?);

        let mut python =
            Err(Failure { kind: FailureKind::Unavailable, reason: "it does not run on the emulator".into() });
        if rules.peers && !device.is_emulated() {
            let mut started = worker(programs::python(folder.path(), &choice));
            python = started.start().map(|versions| {
                machine.versions.extend(versions);
                started
            });
        }
        let probe = match Backend::of(device) {
            Backend::Cpu(cpu) => Some(CpuProbe::new(cpu)),
            Backend::Cuda(_) => None,
        };
        Ok(Self { rules, is_gpu: device.is_cuda(), probe, native, python, faults: BTreeMap::new(), folder })
    }

    /// Races one case. A failure of FlashCore or of a peer is part of the result.
    pub fn race(&mut self, entry: &Entry) -> Race {
        let mut race = Race { suite: entry.suite.clone(), case: entry.case.name.clone(), ..Race::default() };
        let mut entrants = self.check_all(&mut race).unwrap_or_else(|failure| {
            let mut ours = Entrant::new(OURS, false);
            ours.fail(failure);
            vec![ours]
        });
        let has_fixed_trials = self.is_gpu && entry.suite == "latency";
        race.roofline = self.take_turns(&mut entrants, has_fixed_trials.then_some(MOST_TRIALS));
        for Entrant { mut contender, is_timed, has_faulted, seconds } in entrants {
            let faults = self.faults.entry((race.suite.clone(), contender.name.clone())).or_default();
            if has_faulted {
                *faults += 1;
            } else if is_timed {
                *faults = 0;
                contender.device = Times::of(&seconds.device);
                contender.eager = Times::of(&seconds.eager);
            }
            race.contenders.push(contender);
        }
        race
    }

    fn worker(&mut self, in_python: bool) -> Result<&mut Worker, Failure> {
        if in_python { self.python.as_mut().map_err(|failure| failure.clone()) } else { Ok(&mut self.native) }
    }

    /// Hands the case to the workers, and checks each contender's result.
    fn check_all(&mut self, race: &mut Race) -> Result<Vec<Entrant>, Failure> {
        let folder = self.folder.path().to_owned();
        let loaded = self.native.load(race.case.clone(), folder.clone())?;
        let facts = loaded.facts.ok_or_else(|| Failure::fault("the worker did not describe the case"))?;
        race.useful_flops = facts.work.useful_flops;
        race.bytes = facts.work.bytes;
        race.sequences = facts.work.sequences;
        race.density = facts.work.density;
        race.inputs_sha256 = facts.inputs_sha256;

        let mut entrants: Vec<_> = loaded.contenders.iter().map(|name| Entrant::new(name, false)).collect();
        if self.rules.peers {
            match self.worker(true).and_then(|python| python.load(race.case.clone(), folder)) {
                Ok(loaded) => entrants.extend(loaded.contenders.iter().map(|name| Entrant::new(name, true))),
                Err(failure) => {
                    let mut all_of_python = Entrant::new("PyTorch", true);
                    all_of_python.fail(failure);
                    entrants.push(all_of_python);
                }
            }
        }
        for entrant in entrants.iter_mut().filter(|entrant| entrant.contender.failure.is_none()) {
            match self.check(&race.suite, &entrant.contender, &facts.exact) {
                Ok(ready) => {
                    if entrant.contender.name == OURS {
                        race.workspace_bytes = ready.workspace_bytes;
                    }
                    entrant.is_timed = !ready.is_untimed;
                    entrant.contender.detail = ready.detail;
                    entrant.contender.error = ready.error;
                    entrant.contender.output_sha256 = ready.output_sha256;
                }
                Err(failure) => entrant.fail(failure),
            }
        }
        Ok(entrants)
    }

    fn check(&mut self, suite: &str, contender: &Contender, exact: &Sample) -> Result<Ready, Failure> {
        let name = &contender.name;
        let absent = |reason: &str| Err(Failure { kind: FailureKind::Unavailable, reason: reason.into() });
        if name != OURS && self.rules.without.iter().any(|text| name.contains(text)) {
            return absent("it was left out");
        }
        let faults = self.faults.get(&(suite.into(), name.clone())).copied().unwrap_or(0);
        if !contender.is_ours() && faults >= MOST_FAULTS {
            return absent("it faulted in the cases before");
        }
        let worker = self.worker(contender.in_python)?;
        let mut ready = worker.prepare(name)?;
        // A wrong result may come with writes into the inputs that the others share.
        let error = judge(&ready.sample, exact).inspect_err(|_| worker.stop())?;
        ready.error = Some(error.max(ready.error.unwrap_or(0.0)));
        Ok(ready)
    }

    /// Returns a CPU's roofline during these rounds.
    fn take_turns(&mut self, entrants: &mut [Entrant], fixed_trials: Option<usize>) -> Option<Roofline> {
        let seconds = f64::from(self.rules.milliseconds) / 1e3;
        let mut rooflines = Vec::new();
        for round in 0..=ROUNDS {
            rooflines.extend(self.probe.as_ref().map(CpuProbe::measure));
            for entrant in entrants.iter_mut().filter(|entrant| entrant.is_timed) {
                let trials = entrant.trials_due(round, seconds, fixed_trials) - entrant.seconds.device.len();
                if trials == 0 {
                    continue;
                }
                let Contender { name, in_python, .. } = &entrant.contender;
                match self.worker(*in_python).and_then(|worker| worker.time(name, trials)) {
                    Ok(more) => {
                        entrant.seconds.device.extend(more.device);
                        entrant.seconds.eager.extend(more.eager);
                    }
                    Err(failure) => entrant.fail(failure),
                }
            }
        }
        Roofline::median(&rooflines)
    }
}
