//! Lists the CPU's kernels.

use std::sync::atomic::{AtomicBool, Ordering};

use flashcore_runtime::cpu::{Cpu, Packing};
use flashcore_runtime::{Candidate, Kernel, PORTABLE, Rank, Result, Run, Scope, Tier};

use super::dequantize::Scaling;
use super::method::{CACHE_FLOATS, Method, Settings};
use super::scales::BlockScales;
use super::weights::Weights;
use super::work::{Threads, Work};
use super::{blocked, csr, grouped, portable};
use crate::call::{Call, Operands};
use crate::problem::Problem;
use crate::product::Product;
use crate::schedule::Schedule;

/// How many f32 of the right factor should stay in L2, with a part of a kernel's name. The first is the default.
const CACHE_SIZES: [(&str, usize); 4] =
    [("", CACHE_FLOATS), ("_cache128k", 32 << 10), ("_cache256k", 64 << 10), ("_cache1m", 256 << 10)];
/// No method is free. The tuner leaves out those that cost many times the cheapest.
const LEAST_COST: f64 = 0.1;

pub(crate) fn candidates<'a>(problem: &Problem, cpu: &Cpu, scope: Scope) -> Result<Vec<Candidate<'a, Problem>>> {
    if csr::is_scattered_pair(&problem.product) {
        return Ok(scattered_pair_candidates(problem, cpu));
    }
    let schedule = Schedule::on(problem, Some(cpu))?;
    let product = larger_first(problem.product);
    let mut candidates = Vec::new();
    let mut add = |name: String, rank: Rank, settings: Option<Settings>| {
        let kernel = CpuKernel { settings, schedule: schedule.clone(), swapped: product.swapped };
        candidates.push(Candidate::on_cpu(name, rank, |_| Ok(kernel)));
    };
    let operation = if product.groups.is_some() { "grouped" } else { "matmul" };
    for (index, isa) in cpu.isas().into_iter().enumerate() {
        let cache_sizes = if scope == Scope::All && index == 0 { &CACHE_SIZES[..] } else { &CACHE_SIZES[..1] };
        for method in Method::all(&product, isa) {
            // A grouped product turns to the GEMV by itself, for each group that is small enough.
            if product.groups.is_some() && method.is_gemv() {
                continue;
            }
            for &(cache, cache_floats) in cache_sizes {
                let name = format!("{}_{operation}{}{cache}", isa.name(), method.suffix());
                let rank = Rank { tier: Tier::of_isa(index), cost: method.cost(&product, isa) + LEAST_COST };
                add(name, rank, Some(Settings { isa, method, cache_floats }));
            }
        }
    }
    add(PORTABLE.into(), Rank::PORTABLE, None);
    Ok(candidates)
}

/// Only the portable kernel needs their pairs listed, which takes longer than the product.
fn scattered_pair_candidates<'a>(problem: &Problem, cpu: &Cpu) -> Vec<Candidate<'a, Problem>> {
    let mut candidates = Vec::new();
    for (index, isa) in cpu.isas().into_iter().enumerate() {
        let name = format!("{}_matmul{}", isa.name(), Method::Csr.suffix());
        let rank = Rank { tier: Tier::of_isa(index), cost: LEAST_COST };
        let problem = problem.clone();
        candidates.push(Candidate::on_cpu(name, rank, move |cpu| csr::SpGemm::new(&problem, isa, cpu)));
    }
    let problem = problem.clone();
    candidates.push(Candidate::on_cpu(PORTABLE.into(), Rank::PORTABLE, move |cpu| {
        Ok(CpuKernel { settings: None, schedule: Schedule::on(&problem, Some(cpu))?, swapped: false })
    }));
    candidates
}

/// The left factor is read where it lies and the right one is copied, so a quantized, sparse or larger one goes on
/// the left.
fn larger_first(product: Product) -> Product {
    if let Some((side, _)) = product.quantized() {
        return product.oriented(side == 1);
    }
    let [a, b] = product.sides;
    let is_plain = !product.has_steps() && !product.sampled && product.groups.is_none();
    if product.has_row_groups() || (is_plain && a.outer < b.outer) {
        return product.oriented(true);
    }
    product.sparse_first()
}

struct CpuKernel {
    /// The plain kernel has none.
    settings: Option<Settings>,
    schedule: Schedule,
    swapped: bool,
}

impl Kernel<Problem> for CpuKernel {
    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        let operands = operands.oriented(self.swapped)?;
        let threads = Threads(Some(run.cpu()));
        let work = Work {
            operands,
            schedule: &self.schedule,
            gated: None,
            weights: [Weights::of(&operands), None],
            gather: None,
            streams_output: threads.streams_output(&operands),
        };
        // SAFETY: this kernel's device is the host, and the schedule was made from the operands' patterns.
        unsafe {
            if operands.product.groups.is_none() {
                return multiply(self.settings, &work, threads);
            }
            grouped::for_each_part(&operands, run.cpu(), |part| {
                multiply(self.settings.map(|settings| cheapest_for(settings, part)), part, Threads(None))
            })
        }
    }
}

fn cheapest_for(settings: Settings, part: &Work) -> Settings {
    let cost = |method: Method| method.cost(&part.operands.product, settings.isa);
    let gemv = Method::gemv(&part.operands.product, settings.isa);
    let method = if cost(gemv) < cost(settings.method) { gemv } else { settings.method };
    Settings { method, ..settings }
}

/// The settings for what only a run shows of the left factor. There are none if a quantized weight may be too large for
/// f32, and the tuned kernel would form it. The portable kernel then gives the exact product, which may well be finite.
///
/// # Safety
/// The operands are host memory.
unsafe fn suited_to_operands(mut settings: Settings, work: &Work, threads: Threads) -> Option<Settings> {
    let Some(first) = &work.weights[0] else {
        if matches!(settings.method, Method::Gemv(_)) && work.operands.factors[0].strides()[3] != 1 {
            settings.method = Method::Gemv(Packing::F32);
        }
        return Some(settings);
    };
    let product = &work.operands.product;
    if matches!(settings.method, Method::ScaledGemv(_)) && !first.has_adjacent_terms() {
        settings.method = Method::Gemv(Packing::F32);
    }
    if settings.method.scaling(first.format.codes, first.format.scale) == Scaling::Sums
        || first.scales.blocks.is_empty()
    {
        return Some(settings);
    }
    let products = if work.gated.is_some() { 2 } else { 1 };
    let mut all = work.weights[..products].iter().flatten();
    // SAFETY: the caller's promise, and the weights have the work's rows.
    (!all.any(|weights| unsafe { may_overflow(weights, product.sides[0].extent, threads) })).then_some(settings)
}

/// Whether any weight in the first `rows` may be too large for f32.
///
/// # Safety
/// The weights are host memory, and have these rows.
unsafe fn may_overflow(weights: &Weights, rows: usize, threads: Threads) -> bool {
    let &[batches, planes, _, columns] = weights.scales.blocks.shape() else { unreachable!("scales have four axes") };
    let [first_row, last_row] =
        [0, rows - 1].map(|row| BlockScales::new(weights, 0).index_of(0, weights.first_row + row));
    let rows = last_row + 1 - first_row;
    // The rows of scales of all planes, one after another.
    let lines = batches * planes * rows;
    let tasks = threads.tasks_for(lines * columns.div_ceil(8));
    let found = AtomicBool::new(false);
    threads.for_each(tasks, |task| {
        let [mut line, end] = [task, task + 1].map(|task| lines * task / tasks);
        while line < end {
            let [plane, row] = [line / rows, first_row + line % rows];
            let count = (last_row + 1 - row).min(end - line);
            // SAFETY: the caller's promise, and these are the scales of its rows.
            if unsafe {
                BlockScales::new(weights, plane / planes).may_overflow(plane % planes, row..row + count, columns)
            } {
                found.store(true, Ordering::Relaxed);
            }
            line += count;
        }
    });
    found.into_inner()
}

/// # Safety
/// The operands are host memory, the schedule is theirs, and the settings are one of their candidates'.
unsafe fn multiply(settings: Option<Settings>, work: &Work, threads: Threads) -> Result<()> {
    if work.operands.out.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        match settings.and_then(|settings| suited_to_operands(settings, work, threads)) {
            Some(settings) if settings.method == Method::Csr => csr::multiply(settings, work, threads),
            Some(settings) => blocked::multiply(settings, work, threads),
            None => {
                portable::multiply(work, threads);
                Ok(())
            }
        }
    }
}
