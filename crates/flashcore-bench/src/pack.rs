//! Lists a case's GPU kernels without a GPU, and builds ahead-of-time packs of them.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use flashcore_runtime::compile::{Source, Target, add_to_pack, in_parallel};
use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Hardware, Operation, Scope};

use crate::operation::Call;
use crate::workload::Workload;

/// The list that a pack is built from unless another is given.
pub const DEFAULT_LIST: &str = include_str!("../default-pack.txt");

/// The commonest GPU of a target: the A100, A10, H100 SXM, B200, RTX 5090 or GB10, and else the L4.
pub fn typical_specs(target: Target) -> Specs {
    let (multiprocessors, shared_kib, l2_mib) = match target.0 {
        80 => (108, 163, 40),
        86 => (72, 99, 6),
        90 => (132, 227, 50),
        100 | 103 => (148, 227, 126),
        120 => (170, 99, 96),
        121 => (48, 99, 24),
        _ => (58, 99, 48),
    };
    Specs { target, multiprocessors, shared_bytes: shared_kib << 10, l2_bytes: l2_mib << 20 }
}

/// A configuration's name, and the sources that it compiles with its own first.
pub type Configuration = (String, Vec<Source>);

fn ranked(problem: &impl Operation, specs: Specs, scope: Scope) -> Result<Vec<Configuration>> {
    let mut candidates = problem.ranked(Hardware::Gpu(specs), scope)?;
    Candidate::keep_tunable(&mut candidates);
    Ok(candidates.into_iter().map(|candidate| (candidate.name, candidate.sources)).collect())
}

/// What the tuner may pick for `call` on such a GPU, in the cost model's order.
pub fn configurations(call: &Call, specs: Specs, scope: Scope) -> Result<Vec<Configuration>> {
    match call {
        Call::Attention(call) => ranked(&call.problem, specs, scope),
        Call::Backward(call) => ranked(&call.problem, specs, scope),
        Call::Delta(problem) => ranked(problem, specs, scope),
        Call::DeltaBackward(problem) => ranked(problem, specs, scope),
        Call::Product(call) => ranked(&call.problem, specs, scope),
    }
}

/// What the cost model picks for a problem, and for a range of smaller sizes.
fn default_sources(problem: &impl Operation, specs: Specs) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for smaller in problem.smaller() {
        sources.extend(ranked(&smaller, specs, Scope::Defaults)?.remove(0).1);
    }
    Ok(sources)
}

fn sources_of_case(name: &str, specs: Specs) -> Result<Vec<Source>> {
    let workload = Workload::generate(&name.parse()?)?;
    match workload.call()? {
        Call::Attention(call) => {
            let mut sources = default_sources(&call.problem, specs)?;
            if let Some(append) = flashcore_kernels::Append::into_cache_of(&call.problem) {
                sources.extend(default_sources(&append, specs)?);
            }
            Ok(sources)
        }
        Call::Backward(call) => default_sources(&call.problem, specs),
        Call::Delta(problem) => default_sources(&problem, specs),
        Call::DeltaBackward(problem) => default_sources(&problem, specs),
        Call::Product(call) => default_sources(&call.problem, specs),
    }
}

/// Compiles a list's kernels into `folder`, and returns their number. A line is a case, or a kernel as a miss names it.
pub fn build(list: &str, specs: Specs, folder: &Path) -> Result<usize> {
    let mut sources = HashSet::new();
    for (number, line) in (1..)
        .zip(list.trim_start_matches('\u{feff}').lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    {
        let exact =
            || Source::parse(line, &[flashcore_kernels::FILES, flashcore_sparse::FILES]).map(|source| vec![source]);
        let listed = if line.contains(':') { sources_of_case(line, specs) } else { exact().map_err(Into::into) };
        let runs_here = |source: &Source| specs.target.has_wgmma() || !source.entry().contains("sm90");
        sources.extend(listed.with_context(|| format!("line {number} of the list"))?.into_iter().filter(runs_here));
    }
    in_parallel(sources.iter().cloned(), |source| add_to_pack(folder, source, specs.target))?;
    Ok(sources.len())
}
