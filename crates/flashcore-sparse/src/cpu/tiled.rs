//! The tuned CPU kernels: how their work is cut into tasks. `methods` computes them.
//!
//! The right factor is widened once, a band of panels at a time. A task then widens a group of the left factor's rows,
//! which stays in cache while it meets each panel.

use std::ops::Range;

use flashcore_runtime::check::try_with_capacity;
use flashcore_runtime::cpu::{Cpu, Isa, Scratch, Simd, WithSimd};
use flashcore_runtime::{Result, Stream, ViewMut};

use super::epilogue::{BUFFERS, Destination, MAX_LINE, store};
use super::methods::{Method, Terms, Upcoming};
use super::pack::{Panels, job_size, output_place, pack_left};
use super::stream::Streamed;
use crate::problem::Product;
use crate::schedule::Schedule;
use crate::{Kernel, Operands};

/// The f32 values of a band of panels, which the last-level cache should hold.
const BAND_FLOATS: usize = 4 << 20;
/// The lines of a panel that one task widens.
const PACKED_LINES: usize = 32;
const TASKS_PER_THREAD: usize = 8;

/// Some rows of one job.
struct Piece {
    job: u32,
    rows: Range<u32>,
}

pub(super) struct Tiled {
    cpu: Cpu,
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

/// The distance between packed rows. Rows a multiple of 4 KiB apart would fight over the same sets of L1.
fn pitch(terms: usize) -> usize {
    if terms.is_multiple_of(256) { terms + 16 } else { terms }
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
        let floats = |job: usize, rows: usize| rows * (schedule.jobs[job].steps().len() * product.depth + 16);
        let rows_of = |job: usize| job_size(product, &schedule.jobs[job])[0];
        let total: usize = (0..schedule.jobs.len()).map(|job| floats(job, rows_of(job))).sum();
        let few_panels =
            product.sides[1].extent <= 2 * method.width(isa.lanes(), product.sides[1].extent) || method == Method::Dots;
        // Rows that are used once or twice should not leave the nearest caches.
        // A tall piece hides the fetching of its lines, so it goes alone and writes its rows of the output in order.
        let alone = !few_panels && method == Method::Tiles && product.sides[0].extent >= 16;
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
            let most = (budget / floats(job, 1)).clamp(32, MAX_LINE) / 8 * 8;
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
        Ok(Self { cpu: cpu.clone(), isa, method, swapped: product.swapped, schedule, pieces, groups, met })
    }
}

impl Kernel for Tiled {
    unsafe fn run(&self, _stream: &Stream, operands: &Operands, _: Option<&ViewMut>) -> Result<()> {
        if operands.out.is_empty() {
            return Ok(());
        }
        let operands = &operands.oriented(self.swapped)?;
        let columns = operands.product.sides[1].extent;
        let panels = Panels::new(operands, self.method.width(self.isa.lanes(), columns));
        let (count, panel_floats) = (columns.div_ceil(panels.width), panels.lines() * panels.width);
        let band_panels = count.div_ceil(count.div_ceil((BAND_FLOATS / panel_floats.max(1)).max(8)));
        let mut scratch = Scratch::try_new(band_panels * panel_floats * size_of::<f32>())?;
        let packed = scratch.arena().take::<f32>(band_panels * panel_floats);
        for batch in 0..operands.product.batches {
            for first in (0..count).step_by(band_panels) {
                let band = Band { operands, panels, batch, range: first..count.min(first + band_panels) };
                let (address, chunk) =
                    (packed.as_mut_ptr() as usize, PACKED_LINES.max(4096 / (band_panels * panels.width)));
                self.cpu.for_each(panels.lines().div_ceil(chunk), |task| {
                    let lines = task * chunk..panels.lines().min((task + 1) * chunk);
                    let steps = lines.start / operands.product.depth..lines.end.div_ceil(operands.product.depth);
                    if self.met.as_ref().filter(|_| panels.strips == 1).is_none_or(|met| met[steps].contains(&true)) {
                        self.isa.run(Pack { band: &band, address, lines });
                    }
                });
                // Each share of the panels widens the rows again, so there are only as many as the threads need.
                let wanted = if self.cpu.threads() > 1 { TASKS_PER_THREAD * self.cpu.threads() } else { 1 };
                let shares = wanted.div_ceil(self.groups.len().max(1)).min(band.range.len().div_ceil(8));
                self.cpu.for_each(self.groups.len() * shares, |task| {
                    let boundary = |share: usize| band.range.len() * share / shares;
                    let (pieces, share) = (&self.pieces[self.groups[task / shares].clone()], task % shares);
                    self.isa.run(Multiply {
                        kernel: self,
                        band: &band,
                        packed,
                        pieces,
                        panels: boundary(share)..boundary(share + 1),
                    });
                });
            }
        }
        Ok(())
    }
}

/// Some panels of one batch of operands in host memory.
struct Band<'a> {
    operands: &'a Operands<'a>,
    panels: Panels,
    batch: usize,
    range: Range<usize>,
}

/// Widens some lines of each of a band's panels into the memory at `address`.
struct Pack<'a> {
    band: &'a Band<'a>,
    address: usize,
    lines: Range<usize>,
}

impl WithSimd for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Band { operands, panels, batch, range } = self.band;
        for (at, panel) in range.clone().enumerate() {
            // SAFETY: the memory holds the band, and no other task has these lines.
            unsafe {
                let first = (self.address as *mut f32).add((at * panels.lines() + self.lines.start) * panels.width);
                let into = std::slice::from_raw_parts_mut(first, self.lines.len() * panels.width);
                panels.pack(simd, operands, *batch, panel, self.lines.clone(), into);
            }
        }
    }
}

/// Computes a group of pieces against some of a band's panels.
struct Multiply<'a> {
    kernel: &'a Tiled,
    band: &'a Band<'a>,
    packed: &'a [f32],
    pieces: &'a [Piece],
    panels: Range<usize>,
}

impl WithSimd for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Band { operands, panels, batch, range }, Schedule { jobs, steps }) = (self.band, &self.kernel.schedule);
        let product = &operands.product;
        let room = |piece: &Piece| pitch(jobs[piece.job as usize].steps().len() * product.depth);
        let (line_count, floats, longest) = self.pieces.iter().fold((0, 0, 0), |(lines, floats, longest), piece| {
            (lines + room(piece), floats + piece.rows.len() * room(piece), room(piece).max(longest))
        });
        let words = floats + longest + MAX_LINE * (panels.width + BUFFERS) + 2 * (line_count + 2 * self.pieces.len());
        let mut scratch = Scratch::new(words * size_of::<f32>());
        let mut arena = scratch.arena();
        let (values, lines, sizes) =
            (arena.take::<f32>(floats), arena.take::<usize>(line_count), arena.take::<[usize; 2]>(self.pieces.len()));
        let (sums, spare, buffers) =
            (arena.take::<f32>(MAX_LINE * panels.width), arena.take::<f32>(longest), arena.take(BUFFERS));
        buffers.fill([0.0; MAX_LINE]);

        // A run may have fewer rows than its plan.
        let rows_of = |piece: &Piece| {
            piece.rows.start as usize..job_size(product, &jobs[piece.job as usize])[0].min(piece.rows.end as usize)
        };
        let streams = self.kernel.method == Method::Dots && Streamed::serves(operands, S::F32_LANES);
        let (mut value_at, mut line_at) = (0, 0);
        for (piece, size) in self.pieces.iter().zip(&mut *sizes) {
            let (job, rows) = (&jobs[piece.job as usize], rows_of(piece));
            *size = [rows.len(), panels.list_lines(product, job, &steps[job.steps()], &mut lines[line_at..])];
            if !streams {
                // SAFETY: the schedule was made from the patterns that the operands have.
                unsafe {
                    pack_left(operands, *batch, job, &steps[job.steps()], rows, &mut values[value_at..], room(piece))
                };
            }
            (value_at, line_at) = (value_at + size[0] * room(piece), line_at + size[1]);
        }
        for at in self.panels {
            let (panel_floats, first_column) = (panels.lines() * panels.width, (range.start + at) * panels.width);
            let (panel, mut value_at, mut line_at) = (&self.packed[at * panel_floats..][..panel_floats], 0, 0);
            for (index, (piece, &[rows, count])) in self.pieces.iter().zip(&*sizes).enumerate() {
                let (job, pitch) = (&jobs[piece.job as usize], room(piece));
                let next = match sizes.get(index + 1) {
                    Some(size) => Upcoming { panel: panel.as_ptr(), lines: &lines[line_at + count..][..size[1]] },
                    None => Upcoming { panel: panel.as_ptr_range().end, lines: &lines[..sizes[0][1]] },
                };
                let (values, lines) = (&values[value_at..], &lines[line_at..][..count]);
                (value_at, line_at) = (value_at + rows * pitch, line_at + count);
                let columns = job_size(product, job)[1].saturating_sub(first_column).min(panels.width);
                if rows == 0 || columns == 0 {
                    continue;
                }
                let corner = output_place(product, *batch, job, [piece.rows.start as usize, first_column]);
                let out = Destination::new(&operands.out, corner, columns);
                let terms = Terms { rows, values, pitch, lines, next, out };
                // SAFETY: the lines were listed for these panels, and no other task has this part of the output.
                unsafe {
                    if streams {
                        let left =
                            Streamed { operands, batch: *batch, job, steps: &steps[job.steps()], rows: rows_of(piece) };
                        left.dot(simd, panel, lines, sums);
                    } else {
                        self.kernel.method.run(simd, &terms, panel, [panels.width, columns], sums, spare);
                    }
                    store(simd, operands, corner, [rows, columns], sums, panels.width, buffers);
                }
            }
        }
    }
}
