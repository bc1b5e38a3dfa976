//! What a run stores. Format 1 is this module's types as JSON; later versions may add fields.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::replace_file;
use flashcore_runtime::timing::Percentiles;
use serde::{Deserialize, Serialize};

use crate::roofline::Roofline;
use crate::suites::{Scale, sort_as_listed};

const FORMAT: u32 = 1;
/// The contender that is FlashCore with the kernel that dispatch picks. Its other contenders' names start the same.
pub const OURS: &str = "FlashCore";

/// A whole run.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Results {
    format: u32,
    pub machine: Machine,
    pub races: Vec<Race>,
}

/// What kind of device a run was on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Kind {
    #[default]
    Cpu,
    Gpu,
    Emulator,
}

/// Where it ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The device's name.
    pub device: String,
    /// What it is.
    pub kind: Kind,
    /// The commit that was built, or those of several runs with ` and ` between them.
    pub commit: String,
    /// Of the driver and each library.
    pub versions: BTreeMap<String, String>,
    /// As it was when the run began.
    #[serde(flatten)]
    pub roofline: Roofline,
}

/// One case, with all its contenders.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Race {
    pub suite: String,
    pub case: String,
    pub useful_flops: f64,
    pub bytes: f64,
    /// The sequences in one call of attention.
    pub sequences: Option<usize>,
    /// The stored share of a sparse matrix.
    pub density: Option<f64>,
    pub workspace_bytes: usize,
    pub inputs_sha256: String,
    pub contenders: Vec<Contender>,
    /// A CPU's, measured in turns with the contenders.
    pub roofline: Option<Roofline>,
}

/// One implementation's result in one race.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contender {
    /// Who it is.
    pub name: String,
    /// Whether Python calls it.
    #[serde(default)]
    pub in_python: bool,
    /// The kernel, algorithm or type that it used.
    pub detail: String,
    /// Why it has no time: it cannot run, or it went wrong.
    pub failure: Option<String>,
    /// Whether the failure is only that it does not serve the case, or is not installed.
    #[serde(default)]
    pub is_unavailable: bool,
    /// Its largest error against f64, in a sample.
    pub error: Option<f64>,
    /// Of FlashCore's output, widened to f32.
    pub output_sha256: Option<String>,
    /// The device's time for a call. On a CPU it is all there is.
    pub device: Option<Times>,
    /// What a caller waits for one call on a GPU.
    pub eager: Option<Times>,
}

/// Microseconds for one call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Times {
    pub p50_us: f64,
    pub p95_us: f64,
    pub p99_us: f64,
    pub trials: usize,
}

impl Times {
    /// `None` if there are no times.
    pub fn of(seconds: &[f64]) -> Option<Self> {
        let Percentiles { p50_us, p95_us, p99_us } = Percentiles::of(seconds)?;
        Some(Self { p50_us, p95_us, p99_us, trials: seconds.len() })
    }
}

impl Contender {
    /// Whether it is FlashCore in any form, and so no peer.
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(OURS)
    }

    /// Whether it should have run and did not.
    pub fn went_wrong(&self) -> bool {
        self.failure.is_some() && !self.is_unavailable
    }
}

/// FlashCore's median beside the fastest peer's, by one measure.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Comparison<'a> {
    pub our_us: f64,
    pub peer: &'a Contender,
    pub peer_us: f64,
}

impl Comparison<'_> {
    /// FlashCore's speed over the peer's.
    pub fn ratio(&self) -> f64 {
        self.peer_us / self.our_us
    }
}

impl Race {
    /// FlashCore's entry.
    pub fn ours(&self) -> Option<&Contender> {
        self.contenders.iter().find(|contender| contender.name == OURS)
    }

    fn compare(&self, ours: Times, measure: impl Fn(&Contender) -> Option<Times>) -> Option<Comparison<'_>> {
        let peers = self.contenders.iter().filter(|contender| !contender.is_ours());
        let timed =
            peers.filter_map(|peer| Some(Comparison { our_us: ours.p50_us, peer, peer_us: measure(peer)?.p50_us }));
        timed.min_by(|a, b| a.peer_us.total_cmp(&b.peer_us))
    }

    /// By the device's time, against all peers.
    pub fn on_device(&self) -> Option<Comparison<'_>> {
        self.compare(self.ours()?.device?, |peer| peer.device)
    }

    /// By an eager call, against the peers that are called from the same language.
    pub fn eagerly(&self, in_python: bool) -> Option<Comparison<'_>> {
        let ours = self.contenders.iter().find(|contender| contender.is_ours() && contender.in_python == in_python)?;
        self.compare(ours.eager?, |peer| peer.eager.filter(|_| peer.in_python == in_python))
    }
}

impl Results {
    /// With no races yet.
    pub fn new(machine: Machine) -> Self {
        Self { format: FORMAT, machine, races: Vec::new() }
    }

    /// Reads JSON of this format or an earlier one.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let value: serde_json::Value = serde_json::from_slice(text).context("not JSON")?;
        let format = value["format"].as_u64().context("not a file of results: it has no format version")?;
        ensure!(format <= FORMAT.into(), "its format version is {format}, and this release reads up to {FORMAT}");
        Ok(serde_json::from_value(value)?)
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        let name = || path.display().to_string();
        Self::parse(&std::fs::read(path).with_context(name)?).with_context(name)
    }

    /// Writes a file, whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        replace_file(path, &serde_json::to_vec_pretty(self)?).with_context(|| path.display().to_string())
    }

    /// Adds a later run on the same kind of device. Where both raced a case, the later race stands.
    pub fn merge(&mut self, later: Self) -> Result<()> {
        let [earlier_device, later_device] = [&self.machine.device, &later.machine.device];
        ensure!(earlier_device == later_device, "one run was on {earlier_device} and another on {later_device}");
        self.races.retain(|race| !later.races.iter().any(|again| again.suite == race.suite && again.case == race.case));

        let mut commits = Vec::new();
        for run in [&*self, &later].into_iter().filter(|run| !run.races.is_empty()) {
            for commit in run.machine.commit.split(" and ") {
                if !commits.contains(&commit) {
                    commits.push(commit);
                }
            }
        }
        let commit = commits.join(" and ");
        let mut versions = std::mem::take(&mut self.machine.versions);
        versions.extend(later.machine.versions);
        self.machine = Machine { commit, versions, ..later.machine };
        self.races.extend(later.races);
        self.sort()
    }

    /// Puts its races into the order of the suites.
    pub fn sort(&mut self) -> Result<()> {
        let scale = match self.machine.kind {
            Kind::Cpu => Scale::Cpu,
            Kind::Gpu => Scale::Gpu,
            Kind::Emulator => Scale::Emulator,
        };
        sort_as_listed(&mut self.races, scale, |race| (&race.suite, &race.case))
    }

    /// Its races, suite by suite.
    pub fn suites(&self) -> impl Iterator<Item = &[Race]> {
        self.races.chunk_by(|a, b| a.suite == b.suite)
    }
}
