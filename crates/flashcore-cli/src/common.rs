//! The options and the report that the operations share.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::ValueEnum;
use flashcore_api::{DType, Device, Stream};
use flashcore_runtime::timing::Percentiles;
use serde_json::json;

const MAX_REPEATS: i64 = 10_000_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Place {
    /// The GPU if there is one, else the CPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(clap::Args)]
pub struct DeviceOptions {
    /// Where to compute
    #[arg(long, value_enum, default_value = "auto")]
    device: Place,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl DeviceOptions {
    pub fn open(&self) -> Result<Device> {
        let cpu = self.threads.map_or(Ok(Device::cpu()), Device::cpu_with_threads)?;
        Ok(match self.device {
            Place::Auto => Some(Device::best()?).filter(Device::is_cuda).unwrap_or(cpu),
            Place::Cpu => cpu,
            Place::Cuda => Device::cuda(0)?,
        })
    }
}

#[derive(clap::Args)]
pub struct RunOptions {
    /// The result: .safetensors, or .npy for the main tensor alone
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    #[command(flatten)]
    pub device: DeviceOptions,
    /// Force one kernel, by the name that --json reports; `portable` is the plain one
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<String>,
    /// After a warm-up, time N runs of the operation alone
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_REPEATS))]
    repeat: Option<u32>,
    /// Report as one JSON object
    #[arg(long)]
    json: bool,
}

impl RunOptions {
    /// Runs the operation once, then as often as `--repeat` says, and returns the report.
    pub fn execute(
        &self,
        device: &Device,
        kernel: &str,
        mut run: impl FnMut(&Stream) -> flashcore_api::Result<()>,
    ) -> Result<String> {
        let (stream, mut seconds) = (device.default_stream(), Vec::new());
        for _ in 0..=self.repeat.unwrap_or(0) {
            let start = Instant::now();
            run(&stream)?;
            stream.synchronize()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        let emulated = device.is_emulated();
        let times = Percentiles::of(&seconds[1..]).filter(|_| !emulated);
        if self.repeat.is_some() && emulated {
            note("note: the emulator gives no times");
        }
        if !self.json {
            let times = times.map(|Percentiles { p50_us, p95_us, p99_us }| {
                format!(": P50 {p50_us:.1} µs, P95 {p95_us:.1} µs, P99 {p99_us:.1} µs")
            });
            return Ok(format!("{kernel} on {device}{}", times.unwrap_or_default()));
        }
        let mut report = json!({"device": if device.is_cuda() { "cuda" } else { "cpu" }, "device_name": device.to_string(), "kernel": kernel});
        if self.repeat.is_some() {
            report["p50_us"] = json!(times.map(|times| times.p50_us));
            report["p95_us"] = json!(times.map(|times| times.p95_us));
            report["p99_us"] = json!(times.map(|times| times.p99_us));
        }
        Ok(report.to_string())
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    F16,
    Bf16,
    F32,
}

impl From<Float> for flashcore_runtime::Float {
    fn from(float: Float) -> Self {
        match float {
            Float::F16 => Self::F16,
            Float::Bf16 => Self::BF16,
            Float::F32 => Self::F32,
        }
    }
}

impl From<Float> for DType {
    fn from(float: Float) -> Self {
        flashcore_runtime::Float::from(float).dtype()
    }
}

/// A line on stderr. One that nobody can read is no reason to lose the result.
pub fn note(text: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "{text}").ok();
}

/// Parses `RxC`.
pub fn block_shape(text: &str) -> Result<[usize; 2]> {
    match text.split_once(['x', 'X', '×']).map(|(rows, columns)| (rows.trim().parse(), columns.trim().parse())) {
        Some((Ok(rows @ 1..), Ok(columns @ 1..))) => Ok([rows, columns]),
        _ => bail!("expected a block shape of at least 1x1, such as 64x64"),
    }
}
