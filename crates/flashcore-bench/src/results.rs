//! What a run stores. Format 1 is this module's types as JSON; later versions may add fields.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashcore_runtime::compile::replace_file;
use flashcore_runtime::timing::Percentiles;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// The contender that is FlashCore with the kernel that dispatch picks.
pub const OURS: &str = "FlashCore";

/// A whole run.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Results {
    format: u32,
    pub machine: Machine,
    pub races: Vec<Race>,
}

/// Where it ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The device's name.
    pub device: String,
    /// `cpu`, `gpu` or `emulator`.
    pub kind: String,
    /// The commit that was built.
    pub commit: String,
    /// Of the driver and each library.
    pub versions: BTreeMap<String, String>,
    /// FLOP/s: measured on a CPU, and from the SMs and their highest clock on a GPU.
    pub peak_flops: Option<f64>,
    /// The same of a CPU's bf16 dot product, if it has one.
    pub bf16_peak_flops: Option<f64>,
    /// Measured, in bytes a second.
    pub bandwidth: Option<f64>,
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
}

/// One implementation's result in one race.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contender {
    /// Who it is.
    pub name: String,
    /// The kernel, algorithm or type that it used.
    pub detail: String,
    /// Why it has no time: it cannot run, or its result is wrong.
    pub failure: Option<String>,
    /// Its largest error against f64, in a sample.
    pub error: Option<f64>,
    /// Of its output, widened to f32.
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
        Percentiles::of(seconds).map(|Percentiles { p50_us, p95_us, p99_us }| Self {
            p50_us,
            p95_us,
            p99_us,
            trials: seconds.len(),
        })
    }
}

impl Race {
    /// FlashCore's entry.
    pub fn ours(&self) -> Option<&Contender> {
        self.contenders.iter().find(|contender| contender.name == OURS)
    }

    /// The peer that is fastest by one measure, and FlashCore's speed over that peer's by the same measure.
    pub fn against_best(&self, measure: fn(&Contender) -> Option<Times>) -> Option<(&Contender, f64)> {
        let peers = self.contenders.iter().filter(|contender| !contender.name.starts_with(OURS));
        let (best, time) =
            peers.filter_map(|peer| Some((peer, measure(peer)?.p50_us))).min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((best, time / measure(self.ours()?)?.p50_us))
    }
}

impl Results {
    /// With no races yet.
    pub fn new(machine: Machine) -> Self {
        Self { format: FORMAT, machine, races: Vec::new() }
    }

    /// Reads JSON of this format or an earlier one.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(text).context("not JSON")?;
        let format = value["format"].as_u64().context("not a file of results: it has no format version")?;
        ensure!(format <= FORMAT.into(), "its format version is {format}, and this release reads up to {FORMAT}");
        Ok(serde_json::from_value(value)?)
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        std::fs::read(path)
            .map_err(Into::into)
            .and_then(|text| Self::parse(&text))
            .with_context(|| path.display().to_string())
    }

    /// Writes a file, whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        replace_file(path, &serde_json::to_vec_pretty(self)?).with_context(|| path.display().to_string())
    }

    /// Its races, suite by suite.
    pub fn suites(&self) -> impl Iterator<Item = &[Race]> {
        self.races.chunk_by(|a, b| a.suite == b.suite)
    }
}
