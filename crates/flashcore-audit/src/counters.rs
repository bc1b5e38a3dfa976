//! What the emulator counts while a kernel runs.

use anyhow::{Context, Result, ensure};
use flashcore_api::{Device, Tensor};
use flashcore_bench::workload::Workload;
use flashcore_emulator::{Conditions, Profile, set_conditions, take_outcome};

/// Runs `work` on an emulated GPU, and returns the profile of each launch. See [`Conditions::strict`].
pub fn profiled(device: &Device, strict: bool, work: impl FnOnce() -> Result<()>) -> Result<Vec<Profile>> {
    let ordinal = device.cuda_ordinal().context("counters need the emulator")?;
    set_conditions(ordinal, Conditions { profiled: true, strict, ..Conditions::default() });
    let (worked, outcome) = (work(), take_outcome(ordinal));
    set_conditions(ordinal, Conditions::default());
    outcome.fault.map_or(worked, |fault| Err(fault.into())).map(|()| outcome.profiles)
}

/// The figures of one call.
pub struct Counters {
    /// Extra passes through shared memory, with the place that has most.
    pub bank_conflicts: (u64, String),
    /// The sectors written over the output's own.
    pub output_sectors: f64,
    /// The sectors read over their own, for the operands that should be read once.
    pub input_sectors: Option<f64>,
    /// Tensor-core FLOPs over useful ones.
    pub issued_flops: f64,
    /// The mean SM's work over the busiest one's.
    pub balance: f64,
}

impl Counters {
    /// Checks `output` against the reference, and sums up the launches that made it.
    pub fn of(host: &Workload, profiles: &[Profile], output: &Tensor, read_once: &[&Tensor]) -> Result<Self> {
        let verdict = host.check(&output.to_f32()?)?;
        ensure!(verdict.is_accurate, "its result is off by {:e}", verdict.error);
        let ratio = |tensors: &[&Tensor], count: fn(&flashcore_emulator::Sectors) -> u64| {
            let moved = tensors.iter().flat_map(|tensor| {
                profiles.iter().filter_map(|profile| profile.sectors.get(&(tensor.view().as_ptr() as u64)))
            });
            let bytes: usize =
                tensors.iter().map(|tensor| tensor.shape().iter().product::<usize>() * tensor.dtype().size()).sum();
            32.0 * moved.map(count).sum::<u64>() as f64 / bytes as f64
        };
        let conflicts = || profiles.iter().flat_map(|profile| &profile.bank_conflicts);
        let main =
            profiles.iter().max_by_key(|profile| profile.flops.iter().sum::<u64>()).context("nothing was launched")?;
        Ok(Self {
            bank_conflicts: (
                conflicts().map(|(_, count)| count).sum(),
                conflicts().max_by_key(|(_, count)| *count).map(|(place, _)| place.clone()).unwrap_or_default(),
            ),
            output_sectors: ratio(&[output], |sectors| sectors.written),
            input_sectors: (!read_once.is_empty()).then(|| ratio(read_once, |sectors| sectors.read)),
            issued_flops: main.flops.iter().sum::<u64>() as f64 / host.flops(),
            balance: main.balance(),
        })
    }
}
