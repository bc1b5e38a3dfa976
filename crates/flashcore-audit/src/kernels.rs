//! Audits FlashCore's own kernels for one case.

use std::collections::HashSet;

use anyhow::{Context, Result};
use flashcore_api::Device;
use flashcore_bench::pack::{configurations, typical_specs};
use flashcore_bench::workload::Workload;
use flashcore_runtime::compile::{Source, compile};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Backend, Scope};

use crate::cases::AuditCase;
use crate::compiler::Compiler;
use crate::counters::{Counters, ReadOnce, Traffic, profiled};
use crate::finding::Finding;
use crate::sass::{MachineCode, Occupancy};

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

/// Which of a case's configurations are audited.
#[derive(Clone, Copy, PartialEq)]
pub enum Configurations<'a> {
    /// The cost model's choice.
    Default,
    /// Every one that the tuner may pick.
    Tunable,
    /// Those of them whose names hold this text.
    Named(&'a str),
}

/// Which rules they are held to.
#[derive(Clone, Copy, PartialEq)]
pub enum Rules {
    /// Those on which results depend. Nothing is run.
    Soundness,
    /// Also those on speed.
    Speed,
}

/// A case's two workloads, on the host.
pub struct Subject<'a> {
    case: AuditCase<'a>,
    full: Workload,
    small: Option<Workload>,
    compiler: &'a Compiler,
}

impl<'a> Subject<'a> {
    /// Generates its inputs.
    pub fn new(case: AuditCase<'a>, compiler: &'a Compiler) -> Result<Self> {
        let generate = |name: &str| Workload::generate(&name.parse()?);
        Ok(Self { case, full: generate(case.full)?, small: case.small.map(generate).transpose()?, compiler })
    }

    /// A finding for each kernel that the configurations launch.
    pub fn audit(&self, gpu: &EmulatedGpu, chosen: Configurations, rules: Rules) -> Result<Vec<Finding>> {
        let scope = if chosen == Configurations::Default { Scope::Defaults } else { Scope::All };
        let mut listed = configurations(&self.full.call()?, gpu.specs, scope)?;
        match chosen {
            Configurations::Default => listed.truncate(1),
            Configurations::Tunable => {}
            Configurations::Named(text) => listed.retain(|(name, _)| name.contains(text)),
        }
        self.compiler.compile_all(listed.iter().flat_map(|(_, sources)| sources.clone()), gpu.specs.target)?;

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
                if rules == Rules::Speed {
                    if is_own {
                        self.add_counters(&mut finding, gpu, chosen)?;
                    }
                    finding.judge_speed(&self.case, source.setting("blocks_per_sm").map_or(Ok(1), str::parse)?);
                }
                findings.push(finding);
            }
        }
        Ok(findings)
    }

    fn read(&self, source: &Source, kernel: &str, specs: &Specs) -> Result<Finding> {
        let code = MachineCode::of(&compile(source, specs.target)?)?;
        let threads = source.threads as usize;
        let shared_bytes = source.shared_bytes as usize;
        let blocks = code.blocks_per_sm(threads, shared_bytes, specs);
        Ok(Finding {
            occupancy: Some(Occupancy { threads, shared_bytes, blocks }),
            is_streaming: self.case.is_streaming,
            // A step of the backward pass walks the queries.
            tile_keys: source
                .setting("tile_keys")
                .filter(|_| !kernel.contains("backward"))
                .map(str::parse)
                .transpose()?,
            compile_seconds: self.compiler.seconds(source, specs.target),
            ..Finding::new(specs.target, self.case.full, kernel, code)
        })
    }

    /// Runs the finding's kernel on the small case, if there is one.
    fn add_counters(&self, finding: &mut Finding, gpu: &EmulatedGpu, chosen: Configurations) -> Result<()> {
        let Some(host) = &self.small else { return Ok(()) };
        let workload = host.to(&gpu.device)?;
        if workload.kernels()?.contains(&finding.kernel) {
            match self.count(host, &workload, &finding.kernel) {
                Ok((counters, traffic)) => (finding.counters, finding.traffic) = (Some(counters), Some(traffic)),
                Err(error) => finding.broken.push(format!("{error:#}")),
            }
        } else if chosen == Configurations::Default {
            // A tuning may change nothing in the small case, and so not be offered for it. A default must be.
            finding.broken.push("the small case does not reach it".into());
        }
        Ok(())
    }

    fn count(&self, host: &Workload, workload: &Workload, kernel: &str) -> Result<(Counters, Traffic)> {
        let device = &workload.inputs.device;
        let mut planned = workload.plan(Some(kernel))?;
        let profiles = profiled(device, true, || workload.runner()(&mut planned, &device.default_stream()))?;
        let tensor =
            |name: &&str| workload.inputs.tensors.get(*name).with_context(|| format!("it has no input {name}"));
        let tensors = |names: &[&str]| names.iter().map(tensor).collect::<Result<_>>();
        let read_once =
            ReadOnce { direct: tensors(self.case.read_once)?, through_l1: tensors(self.case.read_through_l1)? };
        let result = workload.case.operation.read(&planned)?;
        Ok((Counters::of(host, &result, &profiles, &planned.output, &read_once)?, Traffic::of(&profiles)))
    }
}
