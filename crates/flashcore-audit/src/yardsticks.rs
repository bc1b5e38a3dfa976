//! Other people's kernels, to set FlashCore's figures against. No rule applies to them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashcore_api::DType;
use flashcore_baselines::{Gemm, cutlass};
use flashcore_bench::pack::typical_specs;
use flashcore_bench::workload::Workload;
use flashcore_runtime::compile::Target;

use crate::cases::audit_cases;
use crate::counters::{Counters, ReadOnce, Traffic, profiled};
use crate::finding::Finding;
use crate::kernels::EmulatedGpu;
use crate::sass::{MachineCode, Occupancy};

const CUTLASS_CASE: &str = "spmm:m=512,n=512,k=256,block=128,percent=100";
const CUTLASS_BUILDS: [(&str, Target); 3] =
    [("sm90_tuned", Target::HOPPER), ("sm90_example", Target::HOPPER), ("sm80", Target(80))];
const LINEAR_ATTENTION_ADVICE: &str =
    "Flash Linear Attention has not been compiled: run `cargo xtask audit`, or give --no-yardsticks";

/// CUTLASS is also the emulator's second calibration, so a wrong result or a fault is an error.
pub fn cutlass(gpu: &EmulatedGpu) -> Result<Vec<Finding>> {
    let host = Workload::generate(&CUTLASS_CASE.parse()?)?;
    let inputs = host.to(&gpu.device)?.inputs;
    let stream = gpu.device.default_stream();
    let gemm = Gemm::new(&stream, &inputs.recipe.matrices[0].matrix, &inputs.tensors["b"], DType::F32)?;
    let mut findings = Vec::new();
    for (build, target) in CUTLASS_BUILDS.into_iter().filter(|(_, target)| *target == gpu.specs.target) {
        let kernel = format!("CUTLASS {build}");
        let prepared = cutlass::prepare(&gemm, build).context(kernel.clone())?;
        let profiles = profiled(&gpu.device, false, || prepared.run()).context(kernel.clone())?;
        let counters =
            Counters::of(&host, &prepared.output().to_f32()?, &profiles, prepared.output(), &ReadOnce::default())
                .context(kernel.clone())?;
        let code = MachineCode::of(&cutlass::binary(build)?)?;
        let shared_bytes = profiles[0].shared_bytes as usize;
        let threads = profiles[0].threads as usize;
        let blocks = code.blocks_per_sm(threads, shared_bytes, &gpu.specs);
        findings.push(Finding {
            occupancy: Some(Occupancy { threads, shared_bytes, blocks }),
            counters: Some(counters),
            ..Finding::new(target, CUTLASS_CASE, &kernel, code)
        });
    }
    Ok(findings)
}

/// The machine code that `python/flash_attention_4.py` has left in `FLASHCORE_FLASH_ATTENTION`, for some of the audit's
/// cases. `tests/calibrate_on_flash_attention_4.py` runs it.
pub fn flash_attention_4() -> Result<Vec<Finding>> {
    let advice = "FlashAttention-4 has not been compiled: run `cargo xtask audit`, or give --no-yardsticks";
    let folder = PathBuf::from(std::env::var_os("FLASHCORE_FLASH_ATTENTION").context(advice)?);
    let index = std::fs::read_to_string(folder.join("cases.txt")).context(advice)?;
    let mut findings = Vec::new();
    for (number, line) in index.lines().enumerate() {
        // FlashCore is always deterministic, so one case of its own stands beside both of FlashAttention-4's modes.
        let (case, kernel) = match line.strip_suffix(",deterministic") {
            Some(case) => (case, "FlashAttention-4, deterministic"),
            None => (line, "FlashAttention-4"),
        };
        let is_known = audit_cases().any(|own| own.full == case);
        ensure!(is_known, "FlashAttention-4's case {case} is not one of the audit's");
        let code = MachineCode::of_file(&folder.join(format!("{number}.cubin")), "")?;
        ensure!(code.instructions_per_key(None).is_some(), "FlashAttention-4's main loop was not found for {case}");
        findings.push(Finding::new(Target::HOPPER, case, kernel, code));
    }
    Ok(findings)
}

/// The lines of a file that `python/flash_linear_attention.py` has left: two names and two numbers on each.
fn read_index(file: &Path) -> Result<Vec<(String, String, usize, usize)>> {
    let mut lines = Vec::new();
    for line in std::fs::read_to_string(file).context(LINEAR_ATTENTION_ADVICE)?.lines() {
        let [case, name, first, second] = line.split(' ').collect::<Vec<_>>()[..] else { bail!("a bad line: {line}") };
        lines.push((case.into(), name.into(), first.parse()?, second.parse()?));
    }
    Ok(lines)
}

/// The Triton kernels of Flash Linear Attention for the delta rule's cases that hold `filter`, from the folder
/// `FLASHCORE_FLASH_LINEAR_ATTENTION`. Unlike the other yardsticks it sets a rule: each finding of FlashCore's in `own`
/// must pass [`Finding::judge_traffic`] against it.
pub fn flash_linear_attention(own: &mut [Finding], filter: &str) -> Result<Vec<Finding>> {
    let folder = PathBuf::from(std::env::var_os("FLASHCORE_FLASH_LINEAR_ATTENTION").context(LINEAR_ATTENTION_ADVICE)?);
    let kernels = read_index(&folder.join("kernels.txt"))?;
    let mut findings = Vec::new();
    for (case, small, launches, bytes) in read_index(&folder.join("traffic.txt"))? {
        let is_known = audit_cases().any(|own| own.full == case && own.small == Some(&small));
        ensure!(is_known, "Flash Linear Attention's case {case} is not one of the audit's");
        if !case.contains(filter) {
            continue;
        }
        let theirs = Traffic { launches, bytes: bytes as f64 };
        for finding in own.iter_mut().filter(|finding| finding.case == case) {
            finding.judge_traffic(theirs);
        }
        let mut traffic = Some(theirs);
        for (number, (_, kernel, threads, shared_bytes)) in
            kernels.iter().enumerate().filter(|(_, line)| line.0 == case)
        {
            let code = MachineCode::of_file(&folder.join(format!("{number}.cubin")), "")?;
            let blocks = code.blocks_per_sm(*threads, *shared_bytes, &typical_specs(Target::HOPPER));
            findings.push(Finding {
                occupancy: Some(Occupancy { threads: *threads, shared_bytes: *shared_bytes, blocks }),
                traffic: traffic.take(),
                ..Finding::new(Target::HOPPER, &case, &format!("Flash Linear Attention {kernel}"), code)
            });
        }
    }
    Ok(findings)
}
