//! Audits FlashCore's own kernels for one case.

use std::collections::HashSet;

use anyhow::Result;
use flashcore_api::Device;
use flashcore_bench::pack::{configurations, typical_specs};
use flashcore_bench::workload::Workload;
use flashcore_runtime::compile::{Source, compile, in_parallel};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Backend, Scope};

use crate::cases::AuditCase;
use crate::counters::{Counters, profiled};
use crate::finding::{Finding, Occupancy};
use crate::sass::MachineCode;

/// An emulated GPU, and the real one that it stands for.
pub struct EmulatedGpu {
    /// It runs the small cases.
    pub device: Device,
    /// Kernels are chosen for these.
    pub specs: Specs,
}

impl EmulatedGpu {
    /// All that the emulator presents.
    pub fn all() -> Vec<Self> {
        let mut gpus = Vec::new();
        for device in Device::all().into_iter().filter(Device::is_emulated) {
            if let Backend::Cuda(gpu) = Backend::of(&device) {
                gpus.push(Self { specs: typical_specs(gpu.specs.target), device });
            }
        }
        gpus
    }
}

/// A case's two workloads, on the host.
pub struct Subject<'a> {
    case: &'a AuditCase,
    full: Workload,
    small: Workload,
}

impl<'a> Subject<'a> {
    /// Generates its inputs.
    pub fn new(case: &'a AuditCase) -> Result<Self> {
        let full = Workload::generate(&case.full.parse()?)?;
        let small = Workload::generate(&case.small.parse()?)?;
        Ok(Self { case, full, small })
    }

    /// Audits the cost model's choice, or with `all` every configuration that the tuner may pick. Unless `for_speed`,
    /// nothing is run, and only machine code that would give wrong results breaks a rule.
    pub fn audit(&self, gpu: &EmulatedGpu, all: bool, for_speed: bool) -> Result<Vec<Finding>> {
        let mut listed = configurations(&self.full.call()?, gpu.specs, if all { Scope::All } else { Scope::Defaults })?;
        if !all {
            listed.truncate(1);
        }
        let sources = listed.iter().flat_map(|(_, sources)| sources.clone());
        in_parallel(sources, |source| compile(source, gpu.specs.target).map(drop))?;

        let workload = self.small.to(&gpu.device)?;
        let served = workload.kernels()?;
        let mut seen = HashSet::new();
        let mut findings = Vec::new();
        for (name, sources) in listed {
            for (number, source) in sources.iter().enumerate() {
                if !seen.insert(source.clone()) {
                    continue;
                }
                // The sources after a configuration's own are its helpers, such as the merge.
                let is_own = number == 0;
                let mut finding = self.read(source, if is_own { &name } else { source.entry() }, &gpu.specs)?;
                finding.judge_soundness(source);
                if !for_speed {
                    findings.push(finding);
                    continue;
                }
                if is_own && served.contains(&name) {
                    match self.count(&workload, &name) {
                        Ok(counters) => finding.counters = Some(counters),
                        Err(error) => finding.broken.push(format!("{error:#}")),
                    }
                } else if is_own && !all {
                    // A tuning may change nothing in the small case, and so not be offered for it. A default must be.
                    finding.broken.push("the small case does not reach it".into());
                }
                finding.judge_speed(self.case, source.setting("blocks_per_sm").map_or(Ok(1), str::parse)?);
                findings.push(finding);
            }
        }
        Ok(findings)
    }

    fn read(&self, source: &Source, kernel: &str, specs: &Specs) -> Result<Finding> {
        let code = MachineCode::of(&compile(source, specs.target)?)?;
        let shared_bytes = source.shared_bytes as usize;
        let blocks = code.blocks_per_sm(source.threads as usize, shared_bytes, specs);
        Ok(Finding {
            target: specs.target,
            case: self.case.full.into(),
            kernel: kernel.into(),
            code,
            occupancy: Some(Occupancy { shared_bytes, blocks }),
            counters: None,
            broken: Vec::new(),
        })
    }

    fn count(&self, workload: &Workload, kernel: &str) -> Result<Counters> {
        let device = &workload.inputs.device;
        let mut planned = workload.plan(Some(kernel))?;
        let profiles = profiled(device, true, || workload.runner()(&mut planned, &device.default_stream()))?;
        let read_once: Vec<_> = self.case.read_once.iter().map(|name| &workload.inputs.tensors[name]).collect();
        let result = workload.case.operation.read(&planned)?;
        Counters::of(&self.small, &result, &profiles, &planned.output, &read_once)
    }
}
