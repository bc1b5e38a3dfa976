//! Runs a scenario, and holds the result against the reference.

use fastrand::Rng;
use flashcore_runtime::sample::{normal, stride};
use flashcore_runtime::testing::{Strided, pick, run};
use flashcore_runtime::{Device, Hardware, Operation, Scope, Tensor};
use flashcore_sparse::reference::Accuracy;
use flashcore_sparse::{Call, Options};

pub trait Scenario {
    fn options(&self) -> Options;

    fn upload(&self, device: &Device) -> Vec<Tensor>;

    fn call<'a>(&'a self, device: &Device, memory: &'a [Tensor]) -> Call<'a>;
}

#[derive(Clone, Copy)]
pub enum Kernels {
    /// All of a CPU's defaults, or one of a GPU's.
    Sampled,
    /// Only those with this in their names.
    Named(&'static str),
}

pub fn one_of<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

/// Returns whether any of the kernels served it.
pub fn check(device: &Device, seed: u64, scenario: &dyn Scenario, kernels: Kernels) -> bool {
    let random = &mut Rng::with_seed(!seed);
    let memory = scenario.upload(device);
    let call = scenario.call(device, &memory);
    let is_sampled_on_cpu = matches!(kernels, Kernels::Sampled) && !device.is_cuda();
    let scope = if is_sampled_on_cpu { Scope::Defaults } else { Scope::All };
    let mut candidates = call.problem.candidates(Hardware::of(device), scope).unwrap();
    if let Kernels::Named(name) = kernels {
        candidates.retain(|candidate| candidate.name.contains(name));
    }
    if candidates.is_empty() {
        return false;
    }

    let host_memory = scenario.upload(&Device::cpu());
    let host = scenario.call(&Device::cpu(), &host_memory);
    let shape = call.output_shape();
    // Without beta the old output is NaN, which must never be read.
    let old = normal(seed, if scenario.options().beta == 0.0 { 0 } else { shape.iter().product() }, call.out_dtype());
    let layout = Strided::random(random, call.out_dtype(), &shape, &old);
    let checked_elements = if device.is_cuda() { 8000 } else { 500 };
    for candidate in pick(random, device, candidates) {
        let context = format!("seed {seed}, {} on {device}: {:?}", candidate.name, call.problem);
        let mut out = layout.upload(device);
        let operands = call.with_output(device, layout.view_mut(&mut out)).unwrap();
        // SAFETY: the candidate and the operands are this call's, on this device.
        unsafe { run(candidate, device, &call, &operands) }.expect(&context);
        let out = layout.read(&out);
        let accuracy = Accuracy::of(&host, &out, Some(&old), stride(out.len(), checked_elements)).unwrap();
        assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
        if call.problem.overwrites_all_output() {
            assert!(out.iter().all(|value| !value.is_nan()), "{context}: an output was not written");
        }
    }
    true
}
