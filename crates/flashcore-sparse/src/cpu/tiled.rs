//! The tuned CPU kernels: how their work is cut into tasks. `multiply` and `stream` compute them.
//!
//! The right factor is widened once, a band of panels at a time, and all tasks share it.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use flashcore_runtime::check::try_with_capacity;
use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Simd, WithSimd};
use flashcore_runtime::{Kernel, Result, Run};

use super::epilogue::MAX_LINE;
use super::methods::Method;
use super::multiply::Multiply;
use super::pack::{Panels, job_size};
use super::stream;
use crate::problem::Product;
use crate::schedule::{Job, Schedule};
use crate::{Call, Operands, Problem};

/// The f32 values of a band of panels, which the last-level cache should hold.
const BAND_FLOATS: usize = 4 << 20;
/// The lines of a panel that one task widens.
const PACKED_LINES: usize = 32;
const TASKS_PER_THREAD: usize = 8;

/// Some rows of one job.
pub(super) struct Piece {
    pub job: u32,
    pub rows: Range<u32>,
}

impl Piece {
    /// A run may have fewer rows than its plan.
    #[inline]
    pub fn rows_in(&self, product: &Product, job: &Job) -> Range<usize> {
        self.rows.start as usize..job_size(product, job)[0].min(self.rows.end as usize)
    }
}

pub(super) struct Tiled {
    isa: Isa,
    method: Method,
    swapped: bool,
    schedule: Schedule,
    pieces: Vec<Piece>,
    /// Runs of pieces, the longest first.
    groups: Vec<Range<usize>>,
    /// If the right factor is dense and the left one sparse: whether any job has each step along k.
    met: Option<Vec<bool>>,
}

impl Tiled {
    pub fn new(
        cpu: &Cpu,
        isa: Isa,
        method: Method,
        product: &Product,
        schedule: Schedule,
        group_floats: usize,
    ) -> Result<Self> {
        let floats = |job: usize, rows: usize| {
            rows * (schedule.jobs[job].steps().len() * method.word().count(product.depth) + 16)
        };
        let rows_of = |job: usize| job_size(product, &schedule.jobs[job])[0];
        let total: usize = (0..schedule.jobs.len()).map(|job| floats(job, rows_of(job))).sum();
        let streams = stream::suits(method, product, isa.lanes());
        let few_panels =
            streams || product.sides[1].extent <= 2 * method.width(product, isa.lanes()) || method == Method::Dots;
        // Rows that are used once or twice should not leave the nearest caches.
        // A tall piece hides the fetching of its lines, so it goes alone and writes its rows of the output in order.
        let alone = !few_panels && matches!(method, Method::Tiles(_)) && product.sides[0].extent >= 16;
        let share = if few_panels {
            16
        } else if alone {
            4
        } else {
            1
        };
        let budget = (group_floats / share).min(total.div_ceil(cpu.threads())).max(1);

        let (mut pieces, mut groups) = (try_with_capacity(schedule.jobs.len())?, Vec::<(Range<usize>, usize)>::new());
        for job in 0..schedule.jobs.len() {
            // Streamed rows need no room in a cache, and whole blocks are read in order.
            let most = if streams { total / cpu.threads() } else { budget };
            let most = (most / floats(job, 1)).clamp(32, MAX_LINE) / 8 * 8;
            let rows = rows_of(job).div_ceil(rows_of(job).div_ceil(most).max(1)).max(1).next_multiple_of(8);
            for first in (0..rows_of(job)).step_by(rows) {
                let end = rows_of(job).min(first + rows);
                pieces.push(Piece { job: job as u32, rows: first as u32..end as u32 });
                match groups.last_mut() {
                    Some((group, size)) if !alone && *size < budget => {
                        (group.end, *size) = (pieces.len(), *size + floats(job, end - first))
                    }
                    _ => groups.push((pieces.len() - 1..pieces.len(), floats(job, end - first))),
                }
            }
        }
        groups.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
        let groups = groups.into_iter().map(|(group, _)| group).collect();
        let mut met = None;
        if product.sides[0].blocked && !product.sides[1].blocked {
            let met = met.insert(try_with_capacity(product.inner.div_ceil(product.depth))?);
            met.resize(product.inner.div_ceil(product.depth), false);
            schedule.steps.iter().for_each(|step| met[step[1] as usize] = true);
        }
        Ok(Self { isa, method, swapped: product.swapped, schedule, pieces, groups, met })
    }
}

impl Kernel<Problem> for Tiled {
    unsafe fn run(&self, run: &Run, _: &Call, operands: &Operands) -> Result<()> {
        if operands.out.is_empty() {
            return Ok(());
        }
        let operands = &operands.oriented(self.swapped)?;
        let columns = operands.product.sides[1].extent;
        let streams =
            stream::suits(self.method, &operands.product, self.isa.lanes()) && operands.factors[0].strides()[3] == 1;
        let (lanes, width) = (self.isa.lanes(), self.method.width(&operands.product, self.isa.lanes()));
        let panels = Panels::new(
            operands,
            self.method.word(),
            if streams { width.min(columns.next_multiple_of(lanes)) } else { width },
        );
        let (count, panel_floats) = (columns.div_ceil(panels.width), panels.lines() * panels.width);
        let band_panels = count.div_ceil(count.div_ceil((BAND_FLOATS / panel_floats.max(1)).max(8)));
        // A narrow panel's lines are read as if they were whole.
        let floats = band_panels * panel_floats + width;
        let mut scratch = Scratch::try_new(floats * size_of::<f32>())?;
        let packed = scratch.arena().take::<f32>(floats);
        for batch in 0..operands.product.batches {
            for first in (0..count).step_by(band_panels) {
                let band = Band { operands, panels, batch, range: first..count.min(first + band_panels) };
                let (address, chunk) =
                    (packed.as_mut_ptr() as usize, PACKED_LINES.max(4096 / (band_panels * panels.width)));
                // Positive numbers are in the order of their bits.
                let least_bits = AtomicU32::new(f32::MAX.to_bits());
                run.cpu().for_each(panels.lines().div_ceil(chunk), |task| {
                    let lines = task * chunk..panels.lines().min((task + 1) * chunk);
                    let step_lines = panels.word.count(operands.product.depth);
                    let steps = lines.start / step_lines..lines.end.div_ceil(step_lines);
                    if self.met.as_ref().filter(|_| panels.strips == 1).is_none_or(|met| met[steps].contains(&true)) {
                        let least_term = self.isa.run(Pack { band: &band, address, lines });
                        least_bits.fetch_min(least_term.to_bits(), Ordering::Relaxed);
                    }
                });
                let least_term = f32::from_bits(least_bits.into_inner());
                // Each share of the panels widens the rows again, so there are only as many as the threads need.
                let wanted = if run.cpu().threads() > 1 { TASKS_PER_THREAD * run.cpu().threads() } else { 1 };
                let shares = wanted.div_ceil(self.groups.len().max(1)).min(band.range.len().div_ceil(8));
                run.cpu().for_each(self.groups.len() * shares, |task| {
                    let boundary = |share: usize| band.range.len() * share / shares;
                    let (pieces, share) = (&self.pieces[self.groups[task / shares].clone()], task % shares);
                    let panels = boundary(share)..boundary(share + 1);
                    let task = Task { schedule: &self.schedule, band: &band, packed, least_term, pieces, panels };
                    match streams {
                        true => self.isa.run(stream::Stream(task, self.method)),
                        false => self.isa.run(Multiply(task, self.method)),
                    }
                });
            }
        }
        Ok(())
    }
}

/// Some panels of one batch of operands in host memory.
pub(super) struct Band<'a> {
    pub operands: &'a Operands<'a>,
    pub panels: Panels,
    pub batch: usize,
    pub range: Range<usize>,
}

/// Packs some lines of each of a band's panels into the memory at `address`, and returns their least term.
struct Pack<'a> {
    band: &'a Band<'a>,
    address: usize,
    lines: Range<usize>,
}

impl WithSimd for Pack<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        let (Band { operands, panels, batch, range }, mut least) = (self.band, f32::MAX);
        for (at, panel) in range.clone().enumerate() {
            // SAFETY: the memory holds the band, and no other task has these lines.
            unsafe {
                let first = (self.address as *mut f32).add((at * panels.lines() + self.lines.start) * panels.width);
                let into = std::slice::from_raw_parts_mut(first, self.lines.len() * panels.width);
                panels.pack(simd, operands, *batch, panel, self.lines.clone(), into);
                least = least.min(panels.word.least_term(into));
            }
        }
        least
    }
}

/// A group of pieces, and the panels of a band that it meets.
pub(super) struct Task<'a> {
    pub schedule: &'a Schedule,
    pub band: &'a Band<'a>,
    pub packed: &'a [f32],
    pub least_term: f32,
    pub pieces: &'a [Piece],
    pub panels: Range<usize>,
}
