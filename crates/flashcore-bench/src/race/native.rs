//! The worker that runs FlashCore and NVIDIA's libraries.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashcore_api::{Device, Stream};
use flashcore_baselines::{BASELINES, Gemm, Unavailable};
use flashcore_runtime::timing::Stopwatch;
use serde::Serialize;
use serde_json::json;

use super::protocol::{CASE_FILE, Facts, Failure, FailureKind, Loaded, REPLY_MARK, Ready, Request, Seconds};
use crate::inputs::{Periodic, sha256};
use crate::machine::cache_bytes;
use crate::results::OURS;
use crate::workload::Workload;

const OURS_FOR_AMPERE: &str = "FlashCore's sm_80 kernel";
/// The copies of its inputs that a small cold case is given at most.
const MOST_COPIES: usize = 64;
/// An H100's rates, from which the launches in a graph follow. Every contender gets the same number.
const TYPICAL_FLOPS: f64 = 6e14;
const TYPICAL_BANDWIDTH: f64 = 3e12;
/// Long enough for the host to queue the next graph meanwhile.
const GRAPH_SECONDS: f64 = 250e-6;
const MOST_LAUNCHES: usize = 32;
/// A contender that takes this long is launched once in a graph. `entrant.py` has the same rule.
const SLOW: Duration = Duration::from_millis(5);

/// Takes a number of trials.
type Timer<'a> = Box<dyn FnMut(usize) -> Result<Seconds> + 'a>;

/// Answers requests until its stdin ends.
pub fn serve() -> Result<()> {
    let requests = read_requests();
    let Request::Start { device, peers } = requests.recv()? else { bail!("the first request must be start") };
    let device = device.open()?;
    let has_libraries = peers && device.is_cuda() && !device.is_emulated();
    reply(&device, Ok(if has_libraries { flashcore_baselines::versions() } else { BTreeMap::new() }));
    let mut request = requests.recv()?;
    loop {
        let Request::Load { case, folder } = request else { bail!("no case is loaded") };
        request = match Field::load(&device, &case, peers, &folder) {
            Ok(field) => field.serve(&requests)?,
            Err(error) => {
                reply::<()>(&device, Err(error));
                requests.recv()?
            }
        };
    }
}

/// A thread of its own reads them, so that the process ends with its parent even while a kernel hangs.
fn read_requests() -> Receiver<Request> {
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let Ok(request) = serde_json::from_str(&line) else { break };
            sender.send(request).ok();
        }
        std::process::exit(0);
    });
    requests
}

fn reply<T: Serialize>(device: &Device, outcome: Result<T>) {
    let outcome = outcome.map_err(|error| {
        let kind = if error.is::<Failure>() || device.synchronize().is_err() {
            FailureKind::Fault
        } else if error.is::<Unavailable>() {
            FailureKind::Unavailable
        } else {
            FailureKind::Error
        };
        Failure { kind, reason: format!("{error:#}") }
    });
    println!("{REPLY_MARK}{}", json!(outcome));
}

/// One case, with all that its contenders share.
struct Field {
    host: Workload,
    /// Timed calls go round these, so that a cold case's inputs have left the cache when their turn comes again.
    copies: Vec<Workload>,
    stream: Stream,
    launches: usize,
    facts: Facts,
    contenders: Vec<String>,
    ampere_kernel: Option<String>,
}

impl Field {
    fn load(device: &Device, case: &str, peers: bool, folder: &Path) -> Result<Self> {
        let host = Workload::generate(&case.parse()?)?;
        let work = host.work();
        let mut copy_count = 1;
        if work.is_cold && !device.is_emulated() {
            copy_count = (2 * cache_bytes(device)).div_ceil(work.bytes as usize).min(MOST_COPIES);
        }
        let typical_seconds = (work.useful_flops / TYPICAL_FLOPS).max(work.bytes / TYPICAL_BANDWIDTH);
        let launches = ((GRAPH_SECONDS / typical_seconds) as usize).clamp(2, MOST_LAUNCHES);
        let mut field = Self {
            copies: (0..copy_count).map(|_| host.to(device)).collect::<Result<_>>()?,
            stream: device.new_stream()?,
            launches: launches.next_multiple_of(copy_count),
            facts: Facts { work, exact: host.exact_sample(), inputs_sha256: host.inputs.recipe.sha256() },
            contenders: vec![OURS.into()],
            ampere_kernel: None,
            host,
        };
        if peers {
            field.add_peers()?;
            field.write_for_python(folder)?;
        }
        Ok(field)
    }

    fn add_peers(&mut self) -> Result<()> {
        let kernels = self.copies[0].kernels()?;
        if kernels[0].starts_with("sm90_") {
            self.ampere_kernel = kernels.into_iter().find(|name| name.starts_with("sm80_"));
        }
        if self.ampere_kernel.is_some() {
            self.contenders.push(OURS_FOR_AMPERE.into());
        }
        if self.host.case.operation.gemm_output().is_some() {
            self.contenders.extend(BASELINES.map(|(name, _)| name.into()));
        }
        Ok(())
    }

    /// Of each tensor only its period travels. A matrix is `values0`, `crow_indices0` and `col_indices0`, and so on.
    fn write_for_python(&self, folder: &Path) -> Result<()> {
        let mut tensors = BTreeMap::new();
        let mut write = |name: String, tensor: &Periodic| {
            let written = std::fs::write(folder.join(&name), &tensor.bytes);
            tensors.insert(name, json!({"dtype": tensor.dtype.to_string(), "shape": tensor.shape}));
            written
        };
        let list = |items: &[u32]| Periodic::integers(items.iter().map(|&item| item as usize), &[items.len()]);
        let recipe = &self.host.inputs.recipe;
        for (&name, tensor) in &recipe.tensors {
            write(name.into(), tensor)?;
        }
        for (number, matrix) in recipe.matrices.iter().enumerate() {
            write(format!("values{number}"), &matrix.values)?;
            write(format!("crow_indices{number}"), &list(matrix.pattern().row_starts()))?;
            write(format!("col_indices{number}"), &list(matrix.pattern().columns()))?;
        }
        let (module, settings) = self.host.case.operation.python_peers();
        let description = json!({
            "module": module,
            "settings": settings,
            "tensors": tensors,
            "places": self.facts.exact.places,
            "copies": self.copies.len(),
            "launches": self.launches,
            "is_cold": self.facts.work.is_cold,
        });
        Ok(std::fs::write(folder.join(CASE_FILE), description.to_string())?)
    }

    /// Answers requests about this case, and returns the first that is about something else.
    fn serve(&self, requests: &Receiver<Request>) -> Result<Request> {
        let device = self.stream.device();
        let mut gemms = Vec::new();
        if let Some(out_dtype) = self.host.case.operation.gemm_output() {
            for Workload { inputs, .. } in &self.copies {
                gemms.push(Gemm::new(
                    &self.stream,
                    &inputs.recipe.matrices[0].matrix,
                    &inputs.tensors["b"],
                    out_dtype,
                )?);
            }
        }
        let mut timers = BTreeMap::new();
        reply(device, Ok(Loaded { contenders: self.contenders.clone(), facts: Some(self.facts.clone()) }));
        loop {
            match requests.recv()? {
                Request::Prepare { name } => {
                    let ready = self.prepare(&name, &gemms).map(|(ready, timer)| {
                        let is_untimed = timer.is_none();
                        timers.extend(timer.map(|timer| (name, timer)));
                        Ready { is_untimed, ..ready }
                    });
                    reply(device, ready);
                }
                Request::Time { name, trials } => {
                    let timer = timers.get_mut(&name).context("it has no timer");
                    reply(device, timer.and_then(|timer| timer(trials)));
                }
                other => return Ok(other),
            }
        }
    }

    fn prepare<'a>(&'a self, name: &str, gemms: &'a [Gemm<'a>]) -> Result<(Ready, Option<Timer<'a>>)> {
        if name == OURS {
            return self.prepare_ours(None);
        }
        if name == OURS_FOR_AMPERE {
            return self.prepare_ours(self.ampere_kernel.as_deref());
        }
        let (_, prepare) = BASELINES.into_iter().find(|baseline| baseline.0 == name).context("no such contender")?;
        let copies: Vec<_> = gemms.iter().map(prepare).collect::<Result<_>>()?;
        let prepared = copies.first().context("the case is no product")?;
        prepared.run()?;
        let sample = prepared.sample(&self.facts.exact.places)?;
        if sample.iter().any(|value| !value.is_finite()) {
            bail!(Failure::wrong_result());
        }
        let ready = Ready { detail: prepared.detail().into(), sample, ..Ready::default() };
        Ok((ready, self.timer(move |run| copies[run % copies.len()].run())?))
    }

    fn prepare_ours(&self, kernel: Option<&str>) -> Result<(Ready, Option<Timer<'_>>)> {
        let mut planned = self.copies[0].plan(kernel)?;
        let out = self.copies[0].result_of(&mut planned)?;
        let verdict = self.host.check(&out)?;
        if !verdict.is_accurate || out.iter().any(|value| !value.is_finite()) {
            bail!(Failure::fault(format!("{}, with {}", Failure::wrong_result(), planned.kernel)));
        }
        let ready = Ready {
            detail: planned.kernel.clone(),
            sample: self.facts.exact.places.iter().map(|&place| out[place]).collect(),
            error: Some(verdict.error),
            output_sha256: Some(sha256(&[bytemuck::cast_slice(&out)])),
            workspace_bytes: planned.workspace_bytes,
            ..Ready::default()
        };
        if planned.kernel == "portable" {
            return Ok((ready, None));
        }
        let runners: Vec<_> = self.copies.iter().map(Workload::runner).collect();
        let timer = self.timer(move |run| runners[run % runners.len()](&mut planned, &self.stream))?;
        Ok((ready, timer))
    }

    /// `work` is given a count of its runs. The emulator has no timer.
    fn timer<'a>(&'a self, mut work: impl FnMut(usize) -> Result<()> + 'a) -> Result<Option<Timer<'a>>> {
        let device = self.stream.device();
        if device.is_emulated() {
            return Ok(None);
        }
        let mut launches = self.launches;
        if device.is_cuda() {
            let start = Instant::now();
            work(0)?;
            self.stream.synchronize()?;
            if start.elapsed() > SLOW {
                launches = 1;
            }
        }
        let mut stopwatch = Stopwatch::new(&self.stream, launches, work)?;
        Ok(Some(Box::new(move |trials| {
            let mut seconds = Seconds::default();
            for _ in 0..trials {
                seconds.device.push(stopwatch.device_seconds()?);
            }
            if device.is_cuda() {
                for _ in 0..trials {
                    seconds.eager.push(stopwatch.call_seconds()?);
                }
            }
            Ok(seconds)
        })))
    }
}
