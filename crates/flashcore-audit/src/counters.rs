//! What the emulator counts while a kernel runs.

use anyhow::{Context, Result, ensure};
use flashcore_api::{Device, Tensor};
use flashcore_bench::workload::Workload;
use flashcore_emulator::{Conditions, Profile, Sectors, set_conditions, take_outcome};

const SECTOR_BYTES: f64 = 32.0;

/// Runs `work` on an emulated GPU, and returns the profile of each launch. See [`Conditions::strict`].
pub fn profiled(device: &Device, strict: bool, work: impl FnOnce() -> Result<()>) -> Result<Vec<Profile>> {
    let ordinal = device.cuda_ordinal().context("counters need the emulator")?;
    set_conditions(ordinal, Conditions { profiled: true, strict, ..Conditions::default() });
    let worked = work();
    let outcome = take_outcome(ordinal);
    set_conditions(ordinal, Conditions::default());
    // The fault says more than the driver's error that it causes.
    if let Some(fault) = outcome.fault {
        return Err(fault.into());
    }
    worked?;
    Ok(outcome.profiles)
}

/// All that one call asks of device memory.
#[derive(Clone, Copy)]
pub struct Traffic {
    /// Its launches.
    pub launches: usize,
    /// The bytes that they read or write, with each sector once for each launch and direction.
    pub bytes: f64,
}

impl Traffic {
    /// That of these launches.
    pub fn of(profiles: &[Profile]) -> Self {
        let sectors = profiles.iter().flat_map(|profile| profile.sectors.values()).map(|sectors| sectors.distinct);
        Self { launches: profiles.len(), bytes: SECTOR_BYTES * sectors.sum::<u64>() as f64 }
    }
}

/// The figures of one call.
pub struct Counters {
    /// Extra passes through shared memory.
    pub bank_conflicts: u64,
    /// The place in the source that has most of them.
    pub worst_place: String,
    /// The sectors written over the output's own.
    pub output_sectors: f64,
    /// The sectors read over their own, for the operands that should be read once.
    pub input_sectors: Option<f64>,
    /// Tensor-core FLOPs over useful ones.
    pub issued_flops: f64,
    /// The bytes of the operands that should be read once, for each tensor-core FLOP.
    pub bytes_per_flop: f64,
}

fn bytes_of(tensors: &[&Tensor]) -> f64 {
    tensors.iter().map(|tensor| (tensor.shape().iter().product::<usize>() * tensor.dtype().size()) as f64).sum()
}

/// The bytes of the tensors' sectors that were moved.
fn traffic(profiles: &[Profile], tensors: &[&Tensor], count: fn(&Sectors) -> u64) -> f64 {
    let mut sectors = 0;
    for tensor in tensors {
        let address = tensor.view().as_ptr() as u64;
        sectors += profiles.iter().filter_map(|profile| profile.sectors.get(&address)).map(count).sum::<u64>();
    }
    SECTOR_BYTES * sectors as f64
}

/// The operands that should be read once. [`AuditCase`](crate::cases::AuditCase) tells the two kinds apart.
#[derive(Default)]
pub struct ReadOnce<'a> {
    /// Counted for each instruction.
    pub direct: Vec<&'a Tensor>,
    /// Counted for each block.
    pub through_l1: Vec<&'a Tensor>,
}

impl Counters {
    /// Checks `result` against the reference, and sums up the launches that wrote it to `output`.
    pub fn of(
        host: &Workload,
        result: &[f32],
        profiles: &[Profile],
        output: &Tensor,
        read_once: &ReadOnce,
    ) -> Result<Self> {
        let verdict = host.check(result)?;
        ensure!(verdict.is_accurate, "its result is off by {:e}", verdict.error);
        let conflicts = profiles.iter().flat_map(|profile| &profile.bank_conflicts);
        let worst = conflicts.clone().max_by_key(|(_, count)| *count);
        let flops = |profile: &&Profile| profile.flops.iter().sum::<u64>();
        let main = profiles.iter().max_by_key(flops).context("nothing was launched")?;
        let least_input = bytes_of(&read_once.direct) + bytes_of(&read_once.through_l1);
        let input = traffic(profiles, &read_once.direct, |sectors| sectors.read)
            + traffic(profiles, &read_once.through_l1, |sectors| sectors.read_by_clusters);
        Ok(Self {
            bank_conflicts: conflicts.map(|(_, count)| count).sum(),
            worst_place: worst.map(|(place, _)| place.clone()).unwrap_or_default(),
            output_sectors: traffic(profiles, &[output], |sectors| sectors.written) / bytes_of(&[output]),
            input_sectors: (least_input > 0.0).then(|| input / least_input),
            issued_flops: flops(&main) as f64 / host.work().useful_flops,
            bytes_per_flop: least_input / flops(&main).max(1) as f64,
        })
    }
}
