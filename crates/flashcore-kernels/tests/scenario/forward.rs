//! The check of the forward pass.

use fastrand::Rng;
use flashcore_kernels::reference::Accuracy;
use flashcore_kernels::{Call, Problem};
use flashcore_runtime::sample::stride;
use flashcore_runtime::testing::{Strided, pick, run};
use flashcore_runtime::{Candidate, DType, Device, Hardware, Operation, Result, Scope};

use super::faults::{Fault, faults};
use super::prepared::{Memory, Prepared};

/// A result of up to so many values is held against the reference whole.
const CHECKED_VALUES: usize = 20_000;
/// Of a larger one, at least so many rows are, and at least one row in so many.
const CHECKED_ROWS: usize = 150;
const LONGEST_STEP: usize = 7;
/// What the results hold before a run.
const UNWRITTEN: f32 = 1024.0;

/// Row-major results.
#[derive(Clone)]
pub struct Outcome {
    pub out: Vec<f32>,
    pub lse: Vec<f32>,
}

fn candidates<'a>(call: &'a Call, device: &Device) -> Vec<Candidate<'a, Problem>> {
    let scope = if device.is_cuda() { Scope::All } else { Scope::Defaults };
    call.problem.ranked(Hardware::of(device), scope).unwrap()
}

impl Prepared<'_> {
    /// Runs the kernel of this name, or the best one, into results of random layouts.
    pub(super) fn run_forward(
        &self,
        random: &mut Rng,
        device: &Device,
        memory: &Memory,
        name: Option<&str>,
    ) -> (Result<()>, Outcome) {
        self.with_call(device, memory, |call| {
            let is_wanted = |candidate: &Candidate<Problem>| name.is_none_or(|name| candidate.name == name);
            let candidate = candidates(call, device).into_iter().find(is_wanted).unwrap();
            let shape = call.output_shape();
            let layouts = [(call.dtype(), &shape[..]), (DType::F32, &shape[..shape.len() - 1])]
                .map(|(dtype, shape)| Strided::random(random, dtype, shape, &vec![UNWRITTEN; shape.iter().product()]));
            let [mut out, mut lse] = layouts.each_ref().map(|layout| layout.upload(device));
            let results =
                call.results(device, layouts[0].view_mut(&mut out), Some(layouts[1].view_mut(&mut lse))).unwrap();
            // SAFETY: the candidate and the results are this call's, on this device.
            let status = unsafe { run(candidate, device, call, &results) };
            (status, Outcome { out: layouts[0].read(&out), lse: layouts[1].read(&lse) })
        })
    }

    /// Holds some of the kernels whose names hold `wanted` against the reference, and returns the name and the results
    /// of each.
    pub fn check_forward(
        &self,
        random: &mut Rng,
        device: &Device,
        wanted: &str,
        label: &str,
    ) -> Vec<(String, Outcome)> {
        let memory = self.upload(device);
        let (names, problem) = self.with_call(device, &memory, |call| {
            let mut candidates = candidates(call, device);
            candidates.retain(|candidate| candidate.name.contains(wanted));
            let picked = if candidates.is_empty() { candidates } else { pick(random, device, candidates) };
            (Vec::from_iter(picked.into_iter().map(|candidate| candidate.name)), call.problem)
        });
        let mut outcomes = Vec::new();
        for name in names {
            let context = format!("{label}, {name} on {device}: {problem:?}");
            let (status, outcome) = self.run_forward(random, device, &memory, Some(&name));
            status.expect(&context);
            self.assert_near_reference(&outcome, &context);
            self.assert_padding(&outcome, &context);
            outcomes.push((name, outcome));
        }
        outcomes
    }

    /// Runs a kernel that gave `good` again, with one value of each table out of range.
    pub fn check_faults(&self, random: &mut Rng, device: &Device, (name, good): &(String, Outcome), label: &str) {
        for fault in faults(random, self.batch) {
            let context = format!("{label}, bad {}, {name} on {device}", fault.name);
            let mut memory = self.upload(device);
            memory.insert(fault.name, fault.table.upload(device));
            let (status, bad) = self.run_forward(random, device, &memory, Some(name));
            let error = status.expect_err(&context).to_string();
            assert!(error.starts_with(fault.name), "{context}: {error}");
            if device.is_cuda() {
                self.assert_spoiled(&fault, bad, good, &context);
            }
        }
    }

    fn assert_near_reference(&self, Outcome { out, lse }: &Outcome, context: &str) {
        let cpu = Device::cpu();
        let step = if out.len() <= CHECKED_VALUES { 1 } else { stride(lse.len(), CHECKED_ROWS).min(LONGEST_STEP) };
        let accuracy =
            self.with_call(&cpu, &self.upload(&cpu), |call| Accuracy::of(call, out, Some(lse), step).unwrap());
        assert!(accuracy.is_within_bounds(), "{context}: {accuracy:?}");
    }

    fn assert_padding(&self, outcome: &Outcome, context: &str) {
        let columns = self.batch.head_dims[1];
        let [out, lse] = if self.batch.fills_padding { [0.0, f32::NEG_INFINITY] } else { [UNWRITTEN; 2] };
        for (row, is_valid) in self.batch.valid_queries().into_iter().enumerate() {
            let is_padding =
                outcome.lse[row] == lse && outcome.out[row * columns..][..columns].iter().all(|&x| x == out);
            assert!(is_valid || is_padding, "row {row}, {context}");
        }
    }

    /// The fault's own rows are NaN, and all others are right.
    fn assert_spoiled(&self, fault: &Fault, mut bad: Outcome, good: &Outcome, context: &str) {
        for (bad, good, columns) in [(&mut bad.out, &good.out, self.batch.head_dims[1]), (&mut bad.lse, &good.lse, 1)] {
            for &row in &fault.spoiled {
                assert!(bad[row * columns..][..columns].iter().all(|value| value.is_nan()), "row {row}, {context}");
            }
            for at in fault.at_risk.iter().flat_map(|row| row * columns..(row + 1) * columns) {
                if bad[at].is_nan() {
                    bad[at] = good[at];
                }
            }
        }
        self.assert_near_reference(&bad, context);
    }
}
