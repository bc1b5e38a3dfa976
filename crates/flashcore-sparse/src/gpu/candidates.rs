//! Lists the GPU's kernels, in the cost model's order.

use std::collections::HashMap;

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Result, Scope};

use super::launcher::{self, Launcher};
use super::load::Load;
use super::variant::{Request, Variant};
use super::{csr, portable, sm80, sm90, sm90_bands, stream};
use crate::problem::Problem;
use crate::schedule::Schedule;

/// The model's last choices would only lengthen the list.
const DEFAULTS_PER_KERNEL: usize = 3;
/// Until both are measured, Hopper prefers its own kernels wherever they serve.
const OLDER_KERNEL_ON_HOPPER: f64 = 1e3;

pub(crate) fn candidates(problem: &Problem, specs: Specs, scope: Scope) -> Result<Vec<Candidate<'_, Problem>>> {
    let schedule = Schedule::new(problem)?;
    let mut kept = HashMap::<&str, usize>::new();
    let mut candidates = Vec::new();
    for variant in ranked(problem, &schedule, specs)? {
        let count = kept.entry(variant.source.entry()).or_default();
        *count += 1;
        if scope == Scope::All || *count <= DEFAULTS_PER_KERNEL {
            let schedule = schedule.clone();
            let sources = launcher::sources(&variant, &specs);
            candidates.push(Candidate::on_gpu(variant.name.clone(), variant.fit.cost, sources, move |gpu| {
                Launcher::new(gpu, &schedule, &variant)
            }));
        }
    }
    Ok(candidates)
}

pub(super) fn ranked(problem: &Problem, schedule: &Schedule, specs: Specs) -> Result<Vec<Variant>> {
    let load = Load::of(schedule.jobs().map(|job| job.steps.len()));
    let request = &Request { product: problem.product, schedule, load, specs };
    let mut variants = sm90::variants(request);
    variants.extend(sm90_bands::variants(request)?);
    let handicap = if variants.is_empty() { 1.0 } else { OLDER_KERNEL_ON_HOPPER };
    for mut variant in sm80::variants(request).into_iter().chain([csr::variant(request)]) {
        variant.fit.cost *= handicap;
        variants.push(variant);
    }
    let least = variants.iter().map(|variant| variant.fit.cost).fold(f64::INFINITY, f64::min);
    variants.retain(|variant| variant.fit.cost == least || !variant.fit.tiling.is_wasteful());
    variants.extend(stream::variants(request, least));
    variants.push(portable::variant(request));
    variants.sort_by(|a, b| a.fit.cost.total_cmp(&b.fit.cost));
    Ok(variants)
}
