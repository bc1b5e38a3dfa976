//! Runs one case: checks each contender, then times them in turns.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use flashcore_api::{Device, Stream};
use flashcore_baselines::{BASELINES, Gemm};
use flashcore_runtime::compare::values_agree;
use flashcore_runtime::timing::Stopwatch;

use crate::case::{Case, Form, Operation};
use crate::machine::cache_bytes;
use crate::python::Python;
use crate::results::{Contender, Machine, OURS, Race, Times};
use crate::workload::{Workload, sha256};

const ROUNDS: usize = 5;
const LATENCY_TRIALS: usize = 1000;
/// What each contender is given, unless its trials are fixed.
const SECONDS: f64 = 0.4;
/// A peer may compute in a narrower type, so its error is only held to this share of the largest value.
const PEER_TOLERANCE: f64 = 0.03;

/// Takes a number of trials, and returns seconds on the device and for eager calls.
type Timer<'a> = Box<dyn FnMut(usize) -> Result<[Vec<f64>; 2]> + 'a>;

/// Runs races on one device.
pub struct Track {
    device: Device,
    peers: bool,
    python: Option<RefCell<Python>>,
    no_python: String,
}

struct Entrant<'a> {
    detail: String,
    out: Vec<f32>,
    timer: Option<Timer<'a>>,
}

impl Track {
    /// With `peers` it starts Python, and adds its libraries' versions to `machine`.
    pub fn new(device: &Device, peers: bool, machine: &mut Machine) -> Self {
        let mut track =
            Self { device: device.clone(), peers, python: None, no_python: "it does not run on the emulator".into() };
        track.start_python();
        track.python.iter().for_each(|python| machine.versions.extend(python.borrow().versions.clone()));
        track
    }

    fn start_python(&mut self) {
        if self.peers && !self.device.is_emulated() {
            self.python = Python::start(&self.device)
                .map_err(|error| self.no_python = format!("{error:#}"))
                .ok()
                .map(RefCell::new);
        }
    }

    /// Races one case. A failure of FlashCore or of a peer is part of the result.
    pub fn race(&mut self, suite: &str, case: &Case) -> Result<Race> {
        // A peer that took Python down costs only its own race.
        if self.python.as_mut().is_some_and(|python| !python.get_mut().is_running()) {
            self.start_python();
        }
        let (host, stream) = (Workload::generate(case)?, self.device.new_stream()?);
        let (sequences, is_decode) = if let Operation::Attention(case) = case.operation {
            (Some(case.batch), case.queries == 1)
        } else {
            (None, false)
        };
        let rotates = is_decode && !self.device.is_emulated();
        let copies =
            if rotates { ((2 * cache_bytes(&self.device)) as f64 / host.bytes()).ceil().min(64.0) as usize } else { 1 };
        let workloads = (0..copies).map(|_| host.to(&self.device)).collect::<Result<Vec<_>>>()?;
        // A graph holds about a millisecond of work on an H100, and each copy of the inputs as often.
        let launches =
            ((1e-3 / (host.flops() / 6e14).max(host.bytes() / 3e12)) as usize).clamp(2, 32).next_multiple_of(copies);
        let mut race = Race {
            suite: suite.into(),
            case: case.name.clone(),
            useful_flops: host.flops(),
            bytes: host.bytes(),
            sequences,
            density: host.matrices.first().map(|matrix| matrix.pattern().density()),
            inputs_sha256: host.sha256()?,
            ..Race::default()
        };

        let mut timers = Vec::new();
        let mut enter = |name: &str, entrant| {
            let (contender, timer) = admit(&host, name, entrant);
            timers.extend(timer.map(|timer| (race.contenders.len(), timer)));
            race.contenders.push(contender);
        };
        enter(OURS, ours(&workloads, &stream, None, launches, &mut race.workspace_bytes));
        if self.peers {
            let kernels = workloads[0].kernels()?;
            if let Some(kernel) =
                kernels.iter().find(|name| name.starts_with("sm80_")).filter(|_| kernels[0].starts_with("sm90_"))
            {
                enter("FlashCore's sm_80 kernel", ours(&workloads, &stream, Some(kernel), launches, &mut 0));
            }
            if matches!(case.operation, Operation::Product(product) if product.form == Form::Spmm) {
                let gemm = Gemm { stream: &stream, a: &host.matrices[0], b: &workloads[0].tensors["b"] };
                for (name, prepare) in BASELINES {
                    enter(
                        name,
                        prepare(&gemm).and_then(|prepared| {
                            prepared.run()?;
                            let (detail, out) = (prepared.detail.clone(), prepared.c.to_f32()?);
                            Ok(Entrant { detail, out, timer: timer(&stream, launches, move |_| prepared.run())? })
                        }),
                    );
                }
            }
            let names = self.python.as_ref().map(|python| python.borrow_mut().load(&host, copies));
            match self.python.as_ref().zip(names) {
                Some((python, Ok(names))) => {
                    names.into_iter().for_each(|name| enter(&name, python_peer(python, &name, launches)))
                }
                Some((_, Err(error))) => enter("PyTorch", Err(error)),
                None => enter("PyTorch", Err(anyhow::anyhow!("{}", self.no_python))),
            }
        }
        take_turns(
            timers,
            (suite == "latency" && self.device.is_cuda()).then_some(LATENCY_TRIALS),
            &mut race.contenders,
        );
        Ok(race)
    }
}

/// The emulator has no timer.
fn timer<'a>(
    stream: &'a Stream,
    launches: usize,
    work: impl FnMut(usize) -> Result<()> + 'a,
) -> Result<Option<Timer<'a>>> {
    if stream.device().is_emulated() {
        return Ok(None);
    }
    let mut stopwatch = Stopwatch::new(stream, launches, work)?;
    Ok(Some(Box::new(move |trials| {
        let on_device = (0..trials).map(|_| stopwatch.device_seconds()).collect::<Result<_>>()?;
        Ok([
            on_device,
            (0..trials)
                .filter(|_| stream.device().is_cuda())
                .map(|_| stopwatch.call_seconds())
                .collect::<Result<_>>()?,
        ])
    })))
}

fn ours<'a>(
    workloads: &'a [Workload],
    stream: &'a Stream,
    kernel: Option<&str>,
    launches: usize,
    workspace_bytes: &mut usize,
) -> Result<Entrant<'a>> {
    let (mut planned, runners) =
        (workloads[0].plan(kernel)?, workloads.iter().map(Workload::runner).collect::<Vec<_>>());
    runners[0](&mut planned, stream)?;
    *workspace_bytes = planned.workspace_bytes();
    let (detail, out) = (planned.kernel().to_owned(), planned.output().to_f32()?);
    let timer = if detail == "portable" {
        None
    } else {
        timer(stream, launches, move |run| runners[run % runners.len()](&mut planned, stream))?
    };
    Ok(Entrant { detail, out, timer })
}

fn python_peer<'a>(python: &'a RefCell<Python>, name: &str, launches: usize) -> Result<Entrant<'a>> {
    let ((detail, out), name) = (python.borrow_mut().prepare(name, launches)?, name.to_owned());
    Ok(Entrant { detail, out, timer: Some(Box::new(move |trials| python.borrow_mut().time(&name, trials))) })
}

/// Checks an entrant's result. Only a right one is timed.
fn admit<'a>(host: &Workload, name: &str, entrant: Result<Entrant<'a>>) -> (Contender, Option<Timer<'a>>) {
    let mut contender = Contender { name: name.into(), ..Contender::default() };
    let timer = entrant.and_then(|Entrant { detail, out, timer }| {
        contender.detail = detail;
        contender.output_sha256 = Some(sha256(
            out.chunks(1 << 20).map(|chunk| Ok(chunk.iter().flat_map(|value| value.to_le_bytes()).collect())),
        )?);
        let (verdict, largest) = (host.check(&out)?, out.iter().fold(0.0, |largest, value| value.abs().max(largest)));
        contender.error = Some(verdict.error).filter(|error| error.is_finite());
        let near = !name.starts_with(OURS) && verdict.error <= PEER_TOLERANCE * f64::from(largest);
        ensure!((verdict.is_accurate || near) && out.iter().all(|value| value.is_finite()), "its result is wrong");
        Ok(timer)
    });
    contender.failure = timer.as_ref().err().map(|error| format!("{error:#}"));
    (contender, timer.ok().flatten())
}

fn take_turns(mut timers: Vec<(usize, Timer)>, fixed_trials: Option<usize>, contenders: &mut [Contender]) {
    let mut seconds = vec![[Vec::new(), Vec::new()]; timers.len()];
    for round in 0..=ROUNDS {
        for ((at, timer), [on_device, eager]) in timers.iter_mut().zip(&mut seconds) {
            // The first trial shows how many fit. A peer that takes seconds gets one more, in the last round.
            let fitting = |first: &f64| {
                ((SECONDS / first) as usize).clamp(if *first < SECONDS { ROUNDS } else { 2 }, LATENCY_TRIALS)
            };
            let wanted =
                on_device.first().map_or(1, |first| 1 + (fixed_trials.unwrap_or(fitting(first)) - 1) * round / ROUNDS);
            if contenders[*at].failure.is_some() || wanted == on_device.len() {
                continue;
            }
            match timer(wanted - on_device.len()) {
                Ok([more_on_device, more_eager]) => (on_device.extend(more_on_device), eager.extend(more_eager)).0,
                Err(error) => contenders[*at].failure = Some(format!("{error:#}")),
            }
        }
    }
    for ((at, _), [on_device, eager]) in timers.iter().zip(seconds) {
        if contenders[*at].failure.is_none() {
            (contenders[*at].device, contenders[*at].eager) = (Times::of(&on_device), Times::of(&eager));
        }
    }
}

/// Runs one kernel on a case, and compares it with the portable kernel and with the f64 reference.
pub fn check_kernel(device: &Device, case: &Case, kernel: &str) -> Result<()> {
    let host = Workload::generate(case)?;
    let workload = host.to(device)?;
    let result_of = |kernel| {
        let mut planned = workload.plan(Some(kernel))?;
        workload.runner()(&mut planned, &device.default_stream())?;
        anyhow::Ok(planned.output().to_f32()?)
    };
    let out = result_of(kernel)?;
    ensure!(
        values_agree(&out, &result_of("portable")?, flashcore_runtime::Float::expect("out", host.out_dtype())?),
        "{kernel} disagrees with the portable kernel"
    );
    let verdict = host.check(&out)?;
    ensure!(verdict.is_accurate, "{kernel} is off by {:e}, which is beyond its bound", verdict.error);
    Ok(())
}
