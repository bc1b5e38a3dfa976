//! Lists the GPU's kernels, in the cost model's order.

use std::collections::HashMap;

use flashcore_runtime::cuda::Specs;
use flashcore_runtime::{Candidate, Result, Scope, Tier};

use super::cost::MEMORY_BYTES_PER_CYCLE;
use super::job_lengths::JobLengths;
use super::launcher::{self, Launcher};
use super::tiling::STAGE_DEPTH;
use super::variant::{Request, Variant};
use super::{csr, gemv, portable, sm80, sm90, sm90_row_window};
use crate::problem::Problem;
use crate::schedule::Schedule;

/// The model's last choices would only lengthen the list.
const DEFAULTS_PER_KERNEL: usize = 3;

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
            candidates.push(Candidate::on_gpu(variant.name.clone(), variant.rank(), sources, move |gpu| {
                Launcher::new(gpu, &schedule, &variant)
            }));
        }
    }
    Ok(candidates)
}

pub(super) fn ranked(problem: &Problem, schedule: &Schedule, specs: Specs) -> Result<Vec<Variant>> {
    let lengths = JobLengths::of(schedule.jobs().map(|job| job.steps.len()));
    let request = &Request { product: problem.product, schedule, lengths, specs };
    let mut variants = sm90::variants(request);
    variants.extend(sm90_row_window::variants(request)?);
    let tier = if variants.is_empty() { Tier::Preferred } else { Tier::Fallback };
    for variant in sm80::variants(request).into_iter().chain([csr::variant(request)]) {
        variants.push(Variant { tier, ..variant });
    }
    let best = variants.iter().map(Variant::rank).min().expect("the CSR kernel serves every product");
    variants.retain(|variant| variant.rank() == best || !variant.estimate.tiling.is_wasteful());
    // Memory alone bounds a product with a few tokens, and the GEMV kernel keeps the most of it busy.
    if let Some(gemv_variants) = gemv::variants(request) {
        for variant in &mut variants {
            variant.tier = variant.tier.max(Tier::Alternative);
        }
        variants.extend(gemv_variants);
    }
    demote_tiles_bound_by_widening(&mut variants);
    variants.push(Variant { tier: Tier::Portable, ..portable::variant(request) });
    variants.sort_by_key(Variant::rank);
    Ok(variants)
}

/// Spares the tuner the tiles, but for the cost model's own, that would spend their time widening quantized weights.
/// They can still be forced by name.
fn demote_tiles_bound_by_widening(variants: &mut [Variant]) {
    let Some(chosen) = variants.iter().min_by_key(|variant| variant.rank()) else { return };
    let chosen = chosen.estimate.tiling.tile;
    for variant in variants {
        let Some(widening) = variant.exposed_widening else { continue };
        let tiling = &variant.estimate.tiling;
        // A tile with fewer tokens meets the same weights again, and then does not wait for memory.
        let streams_weights = tiling.tile[1] >= chosen[1];
        let streaming = tiling.loaded_bytes(0, STAGE_DEPTH) as f64 / MEMORY_BYTES_PER_CYCLE;
        if tiling.tile != chosen && !(streams_weights && streaming >= widening as f64) {
            variant.tier = variant.tier.max(Tier::Fallback);
        }
    }
}
